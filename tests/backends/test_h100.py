"""Plans for a GPU, and the text that they become. `tests/gpu` runs and compiles that."""

import ast

import pytest

import meshfold as mf
from meshfold.backends.gpu.wrapping import WIDTH, wrap
from meshfold.machine.load import load_machine

FEW = {"target": "h100", "set": {"chip.array.shape": "2x1"}}
A = mf.Tensor((1024, 1024), "bf16")


def test_the_preset_has_the_published_totals():
    machine = load_machine("h100")
    rows, columns, depth = machine.matrix.shape
    a_cycle = 2 * rows * columns * depth / machine.matrix.cycles["default"] * machine.instances("sm")
    assert a_cycle / machine.seconds(1) == pytest.approx(989.4e12, rel=1e-3)
    assert machine.peak_bandwidth / machine.seconds(1) == pytest.approx(3.35e12, rel=1e-3)


@pytest.mark.parametrize(
    ("steering", "message"),
    [
        ({"pin": {"blocks.m": 256, "blocks.n": 256}}, "max_working_bytes is 204,800"),
        ({"pin": {"blocks.m": 128, "blocks.n": 128, "blocks.k": 512}}, "max_loaded_bytes is 232,448"),
        ({"layout": {"a": "l1"}}, "keeps nothing between launches"),
    ],
)
def test_what_a_gpu_cannot_hold_is_refused(steering, message):
    with pytest.raises(mf.Error, match=message):
        mf.compile("matmul", A, A, **FEW, **steering)


def test_three_different_configurations_unless_told_otherwise(tmp_path):
    compiled = mf.compile("matmul", *[mf.Tensor((256, 256), "bf16")] * 2, **FEW)
    for top, count in ((None, 3), (1, 1)):
        compiled.emit("triton", tmp_path, top)
        configs = ast.parse((tmp_path / "kernels/kernel.py").read_text()).body[-1].value.elts
        assert len(set(map(ast.unparse, configs))) == len(configs) == count


def test_a_wrapped_line_means_the_same():
    total = " + ".join(f"(k[:, None] // {n}) * {n}" for n in range(1, 12))
    line = f'x = f(p - ({total}), "a, (b + c", mask=(0 < {total}) & (m < 3), other=-1.0)  # a note'
    lines = wrap(line)
    assert max(map(len, lines)) <= WIDTH
    assert ast.dump(ast.parse("\n".join(lines))) == ast.dump(ast.parse(line))
