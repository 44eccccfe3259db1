"""Code for a mesh. wolfpine runs each chip's share, with collectives on the host. A mock mesh launches ttnn's."""

import json

import numpy as np
import pytest
from cases import ATTENDED
from stack.install import HERE
from stack.session import run_on_each_chip, run_on_stack

import meshfold as mf

torch = pytest.importorskip("torch")

from support.meshes import TENSOR_PARALLEL, Logits, on_chips, tiny_llama  # noqa: E402

ALL_KINDS = {"mesh.tensors.input": "-", "mesh.splits.0": "m", "mesh.splits.1": "k>m", "mesh.splits.2": "n"}


def three_layers(width):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(3))).bfloat16()


@pytest.mark.quick
def test_a_tensor_parallel_llama_on_two_chips(tmp_path):
    pytest.importorskip("transformers")
    model, ids = Logits(tiny_llama(tmp_path / "llama").bfloat16()), torch.randint(256, (1, 32))
    compiled = mf.compile(model, ids, pin=TENSOR_PARALLEL, **on_chips("2x1", "blackhole-quietbox"))
    assert {each.kind for each in compiled._planned.module.collectives} >= {"reduce-scatter", "all-gather"}
    compiled.emit("metalium", tmp_path / "out")
    flags = "--repeats", 0, "--save", tmp_path / "run.npz"
    for finished in run_on_each_chip("blackhole", 2, tmp_path / "out/op.py", *flags):
        assert finished.status == 0, finished.output
    computed, expected = np.load(tmp_path / "run.npz")["out0"], model.double()(ids).detach().numpy()
    assert np.linalg.norm(computed - expected) < 2 * ATTENDED * np.linalg.norm(expected)


def test_two_chips_generate_text(tmp_path):
    pytest.importorskip("transformers")
    model, ids = tiny_llama(tmp_path / "llama"), [7, 250, 3, 19]
    sizes = {"batch": 1, "prompt": 16, "context": 32, "pin": TENSOR_PARALLEL | {"mesh.tensors.cache.*": "0"}}
    compiled = mf.compile(f"hf:{tmp_path / 'llama'}", **sizes, **on_chips("2x1", "blackhole-quietbox"))
    compiled.emit("metalium", tmp_path / "out")
    flags = "--ids", ",".join(map(str, ids)), "--tokens", 3, "--json"
    for finished in run_on_each_chip("blackhole", 2, tmp_path / "out/generate.py", *flags, seconds=1200):
        assert finished.status == 0, finished.output
        (answer,) = (json.loads(line)["tokens"] for line in finished.output.splitlines() if line.startswith('{"text"'))
        # Each is the likeliest after those before it, or as likely as bf16 can tell.
        logits = model(torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1]
        assert (logits.amax(1) - logits[range(3), answer] <= 2 * ATTENDED * logits.std(1)).all()


def test_every_collective_passes_the_emitted_check(tmp_path):
    model = three_layers(64)
    compiled = mf.compile(model, mf.Tensor((64, 64), "bf16"), pin=ALL_KINDS, **on_chips("2x1", "wormhole-n300"))
    assert len({each.kind for each in compiled._planned.module.collectives}) == 4
    compiled.emit("metalium", tmp_path)
    for finished in run_on_each_chip("wormhole", 2, tmp_path / "op.py", "--repeats", 0, "--save", tmp_path / "run.npz"):
        assert finished.status == 0, finished.output
    saved = np.load(tmp_path / "run.npz")
    expected = model.double()(torch.as_tensor(saved["input"])).detach().numpy()
    # Each of three products is off by up to 2**-6 at HiFi2, and rounded to bf16.
    assert np.linalg.norm(saved["out0"] - expected) < 3**0.5 * 2**-6 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "target",
    [pytest.param("wormhole-n300", marks=pytest.mark.quick), "wormhole-t3k", "wormhole-galaxy", "blackhole-quietbox"],
)
def test_every_collective_launches_on_a_mock_mesh(target, tmp_path):
    settings = {"pin": ALL_KINDS, "tune": False}
    if target == "wormhole-galaxy":  # The only descriptor of one has no links that close its rings.
        settings["pin"] = {key: f"{value} -" for key, value in ALL_KINDS.items()}
        settings["set"] = {"system.networks.ethernet.topology": "mesh"}
    compiled = mf.compile(three_layers(256), mf.Tensor((256, 256), "bf16"), target=target, **settings)
    assert len({each.kind for each in compiled._planned.module.collectives}) == 4
    compiled.emit("metalium", tmp_path)
    finished = run_on_stack(target, HERE / "launch.py", tmp_path, mock=True, seconds=1800)
    assert finished.status == 0, finished.output
