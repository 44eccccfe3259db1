"""The lessons' commands run, and what they quote is what the product prints and writes."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
from support.runs import meshfold

import meshfold as mf

EXAMPLES = Path("examples").resolve()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", Path("docs/lessons", page).read_text(), re.DOTALL | re.MULTILINE)


def output_of(commands, folder):
    ran = [meshfold(*shlex.split(line)[1:], cwd=folder) for line in commands.replace("\\\n", "").splitlines()]
    assert [each.stderr for each in ran if each.returncode] == []
    return "".join(each.stdout for each in ran)


def quotes(excerpt, text):
    """Whether the text has the excerpt's lines in that order. Three dots stand for anything."""
    pieces = (re.escape(piece.strip()) for piece in re.split(r"\n|\.\.\.", excerpt))
    # An atomic group takes a piece's first place for good, so a mismatch is found at once.
    return re.match("".join(f"(?>.*?{piece})" for piece in pieces), text, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["matmul.md", "slow-kernel.md"])
def test_a_lesson_quotes_truly(page, tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    printed = ""
    for language, block in blocks(page):
        if language == "sh":
            printed = output_of(block, tmp_path)
            continue
        suffix = {"python": "py"}.get(language, language)
        files = [*EXAMPLES.glob(f"lessons/*.{suffix}"), *tmp_path.glob(f"out/kernels/*.{suffix}")]
        texts = [printed] if language in ("text", "mlir") else map(Path.read_text, files)
        assert any(quotes(block, text) for text in texts), (block, printed)


def test_the_mended_kernel_computes_the_same():
    kernels, rng = runpy.run_path(str(EXAMPLES / "lessons/gate.py")), np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((5, 7), (7, 12)))
    for name, weights in (("interleaved", w), ("halves", np.hstack([w[:, 0::2], w[:, 1::2]]))):
        found = mf.compile(kernels[name], x, weights, target="cpu", tune=False)(x, weights)
        np.testing.assert_array_equal(found, np.maximum(x @ w[:, 0::2], 0) * (x @ w[:, 1::2]))


@pytest.mark.slow
def test_the_commands_for_a_model(tmp_path):
    """A tiny model of the same kind stands in, so the figures are not checked."""
    pytest.importorskip("transformers")
    from support.hugging_face import saved_decoder

    saved_decoder("llama", tmp_path / "tiny")
    for language, block in blocks("model.md"):
        if language == "sh":
            quick = " --no-tune --set chip.array.shape=2x1 -i prompt=16 -i context=64" * ("wormhole" in block)
            output_of(block.replace(MODEL, "tiny").rstrip() + quick, tmp_path)
    assert {"generate.py", "op.py", "weights.safetensors"} <= {path.name for path in (tmp_path / "smollm").iterdir()}
