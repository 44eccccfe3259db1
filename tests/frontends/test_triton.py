import linecache
import re
import subprocess
import sys

import numpy as np
import pytest
from support import cases
from support.cases import normal

import meshfold as mf

pytest.importorskip("triton")
from support import triton_kernels as kernels

from meshfold.driver.sources import open_function

EXAMPLE = "examples/triton_matmul.py:matmul"
SMALL = {"target": "wormhole", "set": {"chip.array.shape": [2, 2]}, "tune": False}
F32_SUM = 1e-5
"""For sums of up to a few hundred f32 terms of size 1, each addition off by 2**-24 of the total."""


def run(host, *args, **kwargs):
    with mf.on(**SMALL) as launches:
        result = host(*args, **kwargs)
    return result, launches[0].problem.kernel


def blocks_are_free(kernel):
    return not any(axis.block for axis in kernel.axes.values())


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 64, 70), (70, 64, 1), (100, 70, 50), (300, 33, 1100)])
def test_the_example_matmul(shape):
    m, k, n = shape
    a, b = normal((m, k), "f32"), normal((k, n), "f32", seed=1)
    compiled = mf.compile(EXAMPLE, a, b, **SMALL)
    np.testing.assert_allclose(compiled(a, b), a.astype(float) @ b, atol=F32_SUM * k**0.5)


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (4093, 4099, 1009)])
def test_the_example_loses_its_swizzle_wraps_masks_and_blocks(shape):
    m, k, n = shape
    (launch,) = (
        open_function(EXAMPLE).to_module({"a": mf.Tensor((m, k), "bf16"), "b": mf.Tensor((k, n), "bf16")}).launches
    )
    kernel = launch.kernel
    assert kernel.extents == {"m": m, "n": n, "k": k}
    assert blocks_are_free(kernel)
    accesses = [op.access.data for op in kernel.accesses]
    assert [(each.tensor, str(each.index), str(each.valid)) for each in accesses] == [
        ("a", "(m, k)", "1"),
        ("b", "(k, n)", "1"),
        ("c", "(m, n)", "1"),
    ]


def test_transposed_and_sliced_operands():
    a, b = normal((70, 200), "f32").T, normal((70, 90), "f32")[:, :50]
    result, _ = run(open_function(EXAMPLE).function, a, b)
    np.testing.assert_allclose(result, a.astype(float) @ b, atol=F32_SUM * 70**0.5)


@pytest.mark.parametrize("shape", [(1000,), (37, 41), (3, 5, 64)])
def test_elementwise(shape):
    x, y = normal(shape, "f32"), normal(shape, "f32", seed=1)
    result, kernel = run(kernels.axpy, x, y)
    np.testing.assert_array_equal(result, np.float32(2.5) * x + y)
    assert blocks_are_free(kernel)


def test_in_place():
    x, y = normal((40, 50), "f32"), normal((40, 50), "f32", seed=1)
    expected = np.float32(2.5) * x + y
    run(kernels.axpy, x, y, out=y)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(("shape", "programs"), [((50, 100), None), ((50, 100), 7), ((3, 20, 33), None)])
def test_softmax_is_cut_to_its_real_width(shape, programs):
    x = normal(shape, "f32")
    result, kernel = run(kernels.softmax, x, programs)
    np.testing.assert_allclose(result, cases.softmax(x.astype(float)), rtol=F32_SUM)
    assert sorted(kernel.extents.values()) == sorted([x.size // shape[-1], shape[-1]])


def test_an_online_softmax_is_freed_of_its_blocks():
    x = normal((9, 70), "f32")
    result, kernel = run(kernels.online_softmax, x)
    np.testing.assert_allclose(result, cases.softmax(x.astype(float)), rtol=F32_SUM)
    assert blocks_are_free(kernel)


def test_a_matmul_with_a_plain_grid_and_an_epilogue():
    x, w, bias = normal((70, 100), "f32"), normal((45, 100), "f32"), normal((45,), "f32")
    result, kernel = run(kernels.linear, x, w, bias)
    np.testing.assert_allclose(result, np.maximum(np.tanh(x.astype(float) @ w.T * 0.1 + bias), 0), atol=F32_SUM)
    assert blocks_are_free(kernel)


def test_a_bound_that_depends_on_the_program():
    x = normal((30, 20), "f32")
    np.testing.assert_allclose(run(kernels.triangular_row_sums, x)[0], np.tril(x).sum(1, float), atol=F32_SUM)


def test_nested_wraps_and_a_result_that_depends_on_the_block():
    x = normal((32,), "f32")
    blocks = x[np.arange(192) % 96 % 32].reshape(12, 16).astype(float)
    np.testing.assert_allclose(
        run(kernels.centre_blocks, x)[0], (blocks - blocks.mean(1, keepdims=True)).ravel(), atol=F32_SUM
    )


def test_an_early_return_a_branch_and_interleaved_stores():
    x = normal((5, 8), "f32")
    signs = np.where(np.arange(5) % 2, -1, 1)[:, None]
    np.testing.assert_array_equal(run(kernels.interleave, x)[0], np.stack([x, x * signs], -1).reshape(5, 16))


def test_an_unsupported_operation_is_refused_at_its_line():
    with pytest.raises(mf.Error, match="order of its lanes") as refusal:
        run(kernels.exchange, normal((64,), "f32"))
    file, line = re.match(r"(.*?):(\d+):", str(refusal.value)).groups()
    assert "tl.atomic_xchg" in linecache.getline(file, int(line))


@pytest.mark.parametrize("shape", [(100,), (10, 10)])
def test_reading_past_a_tensor_is_refused(shape):
    with pytest.raises(mf.Error, match="runs from 0 to 100, but dimension 0 of x has 100"):
        run(kernels.overrun, normal(shape, "f32"))


def test_a_bare_kernel_is_refused_with_a_sample_host():
    with pytest.raises(mf.Error, match=r"def host\(x\)"):
        mf.compile("examples/triton_matmul.py:matmul_kernel", target="wormhole")


@pytest.mark.parametrize("causal", [False, True])
def test_the_example_attention_is_freed_and_right(causal):
    q, k, v = (normal((2, 2, 150, 32), "f32", seed) for seed in range(3))
    result, kernel = run(open_function("examples/triton_attention.py:attention").function, q, k, v, causal)
    np.testing.assert_allclose(
        result, cases.numpy_attention(*(x.astype(float) for x in (q, k, v)), causal), atol=F32_SUM
    )
    assert blocks_are_free(kernel)
    assert not kernel.signature.data.ordered
    assert all(str(op.access.data.valid) == "1" for op in kernel.accesses)


def test_a_long_row_is_subdivided():
    x = normal((3, 30000), "f32")
    result, kernel = run(kernels.softmax, x)
    np.testing.assert_allclose(result, cases.softmax(x.astype(float)), rtol=F32_SUM * 10)
    assert [kernel.extents[axis] for axis in kernel.loop_axes] == [30000]


def test_one_array_given_twice():
    a = normal((40, 40), "f32")
    np.testing.assert_allclose(mf.compile(EXAMPLE, a, a, **SMALL)(a, a), a.astype(float) @ a, atol=F32_SUM * 7)


def test_triton_may_be_first_imported_within_the_block():
    script = (
        "import sys, numpy as np, meshfold as mf\n"
        "with mf.on('wormhole', set={'chip.array.shape': '1x1'}, tune=False) as launches:\n"
        "    assert 'triton' not in sys.modules\n"
        "    from triton_matmul import matmul\n"
        "    print(matmul(*np.ones((2, 32, 32), np.float32)).min(), len(launches))\n"
    )
    finished = subprocess.run([sys.executable, "-c", script], cwd="examples", capture_output=True, text=True)
    assert finished.stdout.split() == ["32.0", "1"], finished.stderr
