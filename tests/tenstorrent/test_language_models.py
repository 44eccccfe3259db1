"""An emitted folder's own `generate.py`, against transformers."""

import json

import pytest
from cases import ATTENDED
from stack.session import run_on_stack

import meshfold as mf

PROMPTS = [[7, 250, 3], list(range(100, 111))]


@pytest.mark.parametrize(
    ("name", "chip", "storage"),
    [("llama", "wormhole", None), ("mixtral", "wormhole", None), ("llama", "blackhole", {"state": "bfp8"})],
)
def test_two_prompts_of_different_lengths(name, chip, storage, tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from support.hugging_face import greedy, saved_decoder

    model = saved_decoder(name, tmp_path / name)
    sizes = {"batch": 2, "prompt": 16, "context": 32, "set": {"chip.array.shape": "2x2"}, "tune": False}
    mf.compile(f"hf:{tmp_path / name}", target=chip, storage=storage, **sizes).emit("metalium", tmp_path / "out")
    flags = [word for ids in PROMPTS for word in ("--ids", ",".join(map(str, ids)))]
    finished = run_on_stack(chip, tmp_path / "out/generate.py", *flags, "--tokens", 8, "--json", seconds=2400)
    assert finished.status == 0, finished.output
    answers = [json.loads(line)["tokens"] for line in finished.output.splitlines() if line.startswith('{"text"')]
    for ids, answer in zip(PROMPTS, answers, strict=True):
        print(answer, greedy(model, ids, 8))
        # Each is the likeliest after those before it, or as likely as bf16 can tell in two layers.
        logits = model(torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1]
        assert (logits.amax(1) - logits[range(8), answer] <= 2 * ATTENDED * logits.std(1)).all()
