"""A graph's kernels stay small however it grows, so that compiling it takes about linear time."""

import numpy as np
import pytest
from support.graphs import saved

import meshfold as mf
from meshfold.driver.model import OnnxFile
from meshfold.driver.planner import Planner
from meshfold.driver.settings import Settings
from meshfold.ir.text import likeness_of, to_text


def integers(name, *values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>()"


def shuffles(count):
    steps = (
        f"a{n} = Reshape(v{n}, s) b{n} = Transpose<perm = [1, 0, 2]>(a{n}) c{n} = Reshape(b{n}, t) "
        f"v{n + 1} = Transpose(c{n})"
        for n in range(count)
    )
    return f"{integers('s', 3, 7, 40)} {integers('t', 28, 30)} {' '.join(steps)} y = Neg(v{count})"


def shuffled(x, count):
    for _ in range(count):
        x = x.reshape(3, 7, 40).transpose(1, 0, 2).reshape(28, 30).T
    return -x


def concatenation(count):
    steps = (f"c{n} = Constant<value = float {{{n + 1}}}>() p{n} = Add(v0, c{n})" for n in range(count))
    return f"{' '.join(steps)} y = Concat<axis = 0>({', '.join(f'p{n}' for n in range(count))})"


GROWING = {
    "shuffles": (shuffles, shuffled, 8),
    "concatenation": (concatenation, lambda x, count: np.concatenate([x + n + 1 for n in range(count)]), 20),
}


def kernels_of(path):
    module = OnnxFile(path).to_module({}, Planner("cpu", Settings()))
    return [launch.kernel for launch in module.launches]


@pytest.mark.parametrize("name", GROWING)
def test_four_times_the_graph_is_about_four_times_the_ir(name, tmp_path):
    write, expected, count = GROWING[name]
    sizes = []
    for steps in (4 * count, count):
        path = saved(tmp_path, "float[30,28] v0", "float[] y", write(steps))
        sizes.append(sum(len(to_text(kernel)) for kernel in kernels_of(path)))
    assert sizes[0] < 6 * sizes[1]
    x = np.arange(840, dtype=np.float32).reshape(30, 28)
    np.testing.assert_array_equal(mf.compile(path, x, target="cpu", tune=False)(x), expected(x, count))


def test_a_long_running_sum_makes_no_square_matrix(tmp_path):
    body = "axis = Constant<value = int64 {1}>() y = CumSum(x, axis)"
    path = saved(tmp_path, "float[2,3000] x", "float[] y", body)
    assert max(tensor.size for kernel in kernels_of(path) for tensor in kernel.tensors.values()) < 10 * 6000
    x = np.random.default_rng(0).integers(-9, 9, (2, 3000)).astype(np.float32)
    np.testing.assert_array_equal(mf.compile(path, x, target="cpu", tune=False)(x), x.cumsum(1))


def test_the_steps_of_an_unrolled_loop_are_alike(tmp_path):
    steps = (f"{integers(f'a{n}', n)} {integers(f'b{n}', n + 1)} r{n} = Slice(x, a{n}, b{n})" for n in range(6))
    sums = (f"m{n} = MatMul(h{n}, w) h{n + 1} = Add(m{n}, r{n})" for n in range(6))
    path = saved(tmp_path, "float[6,8] x, float[1,8] h0, float[8,8] w", "float[] h6", " ".join([*steps, *sums]))
    kernels = kernels_of(path)
    assert len(set(map(to_text, kernels))) == 6 and len(set(map(likeness_of, kernels))) <= 2


def test_gathers_of_gathers_stay_small(tmp_path):
    def rolls(count):
        steps = (f"g{n} = Gather<axis = 1>(v{n}, ids) v{n + 1} = Add(g{n}, v{n})" for n in range(count))
        body = f"{integers('ids', 8, *range(8))} {' '.join(steps)} y = Neg(v{count})"
        return sum(len(to_text(kernel)) for kernel in kernels_of(saved(tmp_path, "float[5,9] v0", "float[] y", body)))

    assert rolls(12) < 3 * rolls(6)


@pytest.mark.parametrize(
    ("step", "expected"),
    [("Pad({}, pads)", lambda x: np.pad(x, ((0, 0), (350, 0)))[:, :360]), ("Trilu({})", np.triu)],
    ids=["a mask that grows", "a mask that stays"],
)
@pytest.mark.slow
def test_a_long_chain_of_masked_views_is_cut(step, expected, tmp_path):
    steps = " ".join(f"v{n + 1} = {step.format(f'v{n}')}" for n in range(350))
    path = saved(tmp_path, "float[2,360] v0", "float[] v350", f"{integers('pads', 0, 1, 0, -1)} {steps}")
    x = np.arange(720, dtype=np.float32).reshape(2, 360) + 1
    np.testing.assert_array_equal(mf.compile(path, x, target="cpu", tune=False)(x), expected(x))
