"""Whole models, emitted with one runner, against PyTorch."""

import warnings

import numpy as np
import pytest
from cases import ATTENDED
from stack.install import CHIPS, HERE
from stack.session import run_on_stack

import meshfold as mf

SMALL = {"set": {"chip.array.shape": "2x2"}}
MODELS = ["llama", "bert", "vit", "resnet", "whisper"]


def executed(chip, folder):
    arguments = ("--repeats", 0, "--save", folder / "run.npz")
    finished = run_on_stack(chip, folder / "op.py", *arguments, seconds=2400)
    assert finished.status == 0, finished.output
    print(finished.output.splitlines()[-1])
    return np.load(folder / "run.npz")


@pytest.mark.parametrize("chip", CHIPS)
def test_a_transformer_block(chip, tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnx")
    from support.modules import Block

    torch.manual_seed(0)
    block, path = Block(width=64, heads=2).eval().requires_grad_(False), tmp_path / "block.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(block, (torch.zeros(1, 32, 64),), path, dynamo=False, opset_version=20, input_names=["x"])
    mf.compile(path, target=chip, **SMALL).emit("metalium", tmp_path)
    assert "Resident(arena" in (tmp_path / "op.py").read_text()
    saved = executed(chip, tmp_path)
    # The block adds to its input, which would hide errors in what it adds.
    added = block.double()(torch.from_numpy(saved["x"])).numpy() - saved["x"]
    assert np.linalg.norm(saved["out0"] - saved["x"] - added) < ATTENDED * np.linalg.norm(added)


def test_a_transformer_block_from_jax(tmp_path):
    jax = pytest.importorskip("jax")
    from support.jax_block import block_for

    block = jax.jit(block_for(64, 2, 2))
    mf.compile(block, mf.Tensor((1, 32, 64), "f32"), target="wormhole", **SMALL).emit("metalium", tmp_path)
    x, result = (array for array in executed("wormhole", tmp_path).values() if array.shape == (1, 32, 64))
    added = np.asarray(block(x.astype(np.float32))) - x
    assert np.linalg.norm(result - x - added) < ATTENDED * np.linalg.norm(added)


ACROSS = "ragged-sequences-in-shards", "gated-chain", "convolutions", "side-by-side", "in-parts", "weights-laid-out"


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "name", [*ACROSS, "images-in-sets", "woken-by-others", pytest.param("a-tile-to-a-core", marks=pytest.mark.quick)]
)
def test_decisions_across_launches(name, chip, tmp_path):
    pytest.importorskip("torch")
    from support.across import EXAMPLES

    files = EXAMPLES[name].compile(chip).emit("metalium", tmp_path)
    code = "".join(path.read_text() for path in files if path.suffix == ".cpp" or path.name == "op.py")
    assert [text for text in EXAMPLES[name].spelled if text not in code] == []
    saved = executed(chip, tmp_path)
    expected = EXAMPLES[name].exact(saved[next(key for key in ("x", "input") if key in saved)])
    error = np.linalg.norm(saved["out0"] - expected) / np.linalg.norm(expected)
    print(f"error {error:.4f}")
    assert error < ATTENDED


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", MODELS)
def test_hugging_faces_own_models(name, chip, tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from support.hugging_face import exact_logits, small

    model, inputs = small(name)
    mf.compile(model, target=chip, **SMALL, **inputs).emit("metalium", tmp_path)
    saved = executed(chip, tmp_path)
    expected = exact_logits(model, {key: torch.from_numpy(saved[key]) for key in inputs})
    error = np.linalg.norm(saved["out0"] - expected) / np.linalg.norm(expected)
    print(f"error {error:.4f}")
    assert error < 2 * ATTENDED  # It has two layers.


@pytest.mark.parametrize("chip", ["wormhole", "blackhole-120"])
@pytest.mark.parametrize("name", MODELS)
def test_full_size_models_launch_on_a_mock_card(name, chip, tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("transformers")
    from support.hugging_face import full_size

    model, inputs = full_size(name)
    mf.compile(model, target=chip, tune=False, **inputs).emit("metalium", tmp_path)
    finished = run_on_stack(chip, HERE / "launch.py", tmp_path, mock=True, seconds=1200)
    assert finished.status == 0, finished.output


@pytest.mark.parametrize("additive", [False, True])
def test_rows_that_are_wholly_masked(additive, tmp_path):
    torch = pytest.importorskip("torch")

    class Padded(torch.nn.Module):
        def forward(self, q, k, v, kept):
            seen = torch.ones(9, 9, dtype=torch.bool).tril() & kept.bool()
            if additive:
                return (q @ k.mT + torch.where(seen, 0.0, torch.finfo(torch.float32).min)).softmax(-1) @ v
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen)

    tensors, kept = [torch.zeros(1, 2, 9, 12) for _ in "qkv"], (torch.arange(9) > 1).long()
    mf.compile(Padded(), *tensors, kept, target="wormhole", tune=False, **SMALL).emit("metalium", tmp_path)
    saved = executed("wormhole", tmp_path)
    expected = Padded()(*(torch.from_numpy(saved[name]).float() for name in "qkv"), kept).numpy()
    assert np.linalg.norm(saved["out0"] - expected) < ATTENDED * np.linalg.norm(expected)
