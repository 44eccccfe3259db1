"""TileLang's kernels, against NumPy."""

import linecache
import re
import runpy

import numpy as np
import pytest
import tilelang
import tilelang.language as T
from support.cases import normal, numpy_attention
from support.stages import TWO_BY_TWO

import meshfold as mf
from meshfold.driver.sources import open_function

EXAMPLES = runpy.run_path("examples/tilelang_kernels.py")
TARGETS = pytest.mark.parametrize("where", [{"target": "cpu", "tune": False}, TWO_BY_TWO], ids=["cpu", "wormhole"])
CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""A few chained sums of up to some hundred f32 terms of size 1."""


def results(source, *args, where=TWO_BY_TWO):
    return mf.compile(source, *args, **where)(*args)


@TARGETS
def test_a_matmul_with_ragged_edges(where):
    a, b = normal((200, 100), "f32"), normal((100, 72), "f32", seed=1)
    np.testing.assert_allclose(results(EXAMPLES["matmul"], a, b, where=where), a.astype(float) @ b, **CLOSE)


@TARGETS
def test_a_matmul_with_weights_of_four_bits(where):
    a, scales = normal((70, 256), "f32"), normal((64, 2), "f32", seed=1) / 8
    codes = np.random.default_rng(0).integers(0, 256, (64, 128), np.uint8)
    weights = (np.stack([codes % 16, codes // 16], -1).reshape(64, 256) - 8.0) * np.repeat(scales, 128, axis=1)
    got = results(EXAMPLES["dequantising_matmul"], a, codes, scales, where=where)
    np.testing.assert_allclose(got, a @ weights.T, **CLOSE)


@TARGETS
@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_its_log_sum_exp(where, causal):
    q, k, v = (normal((2, 2, 150, 32), "f32", seed) for seed in range(3))
    scores = np.where(np.tri(150, dtype=bool) | (not causal), q.astype(float) @ k.swapaxes(-1, -2) / 32**0.5, -np.inf)
    out, lse = results(EXAMPLES["attention"], q, k, v, causal, where=where)
    np.testing.assert_allclose(out, numpy_attention(q, k, v, causal), **CLOSE)
    np.testing.assert_allclose(lse, np.log2(np.exp(scores).sum(-1)), **CLOSE)


@TARGETS
def test_an_rms_norm(where):
    x, gain = normal((50, 200), "f32"), normal((200,), "f32", seed=1)
    expected = x / np.sqrt((x.astype(float) ** 2).mean(-1, keepdims=True) + 1e-6) * gain
    np.testing.assert_allclose(results(EXAMPLES["rms_norm"], x, gain, where=where), expected, **CLOSE)


def test_blocks_stages_and_swizzles_do_not_bind_the_plan():
    sizes = {"a": mf.Tensor((1000, 500), "bf16"), "b": mf.Tensor((500, 700), "bf16")}
    (launch,) = open_function(EXAMPLES["matmul"]).to_module(sizes).launches
    assert sorted((axis.extent, axis.block) for axis in launch.kernel.axes.values()) == [(500, 0), (700, 0), (1000, 0)]


@T.prim_func
def column_sums(x: T.Tensor((96, 40), "float32"), y: T.Tensor((40,), "float32")):
    with T.Kernel(3) as part:
        rows, total = T.alloc_fragment((32, 40), "float32"), T.alloc_fragment((40,), "float32")
        T.copy(x[part * 32, 0], rows)
        for i, j in T.Parallel(32, 40):
            if rows[i, j] < 0:
                rows[i, j] = 0
        T.reduce_sum(rows, total, dim=0)
        for j in T.Parallel(40):
            T.atomic_add(y[j], total[j])


def test_a_bare_function_with_a_branch_and_an_atomic():
    x = normal((96, 40), "f32")
    np.testing.assert_allclose(results(column_sums, x), np.maximum(x, 0).sum(0), **CLOSE)


def test_a_compiled_kernel_is_taken_over_where_it_is_called():
    x = normal((96, 40), "f32")
    with mf.on(**TWO_BY_TWO) as launches:
        y = tilelang.compile(column_sums, out_idx=[1])(x)
    assert len(launches) == 1
    np.testing.assert_allclose(y, np.maximum(x, 0).sum(0), **CLOSE)


def test_a_tensor_of_the_wrong_shape_is_refused():
    with pytest.raises(mf.Error, match=r"x is .*95.*, but the kernel takes .*96"):
        results(column_sums, normal((95, 40), "f32"))


def test_code_for_single_threads_is_refused_by_line():
    @T.prim_func
    def by_thread(x: T.Tensor((128,), "float32"), y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            thread = T.get_thread_binding()
            y[thread] = x[thread]

    with pytest.raises(mf.Error, match="single threads") as refusal:
        results(by_thread, normal((128,), "f32"))
    file, line = re.match(r"(.*?):(\d+)", str(refusal.value)).groups()
    assert "thread" in linecache.getline(file, int(line))


def test_a_part_of_a_buffer_is_copied_and_ties_round_to_even():
    @T.prim_func
    def placed(x: T.Tensor((8, 16), "float32"), y: T.Tensor((16, 32), "float32")):
        with T.Kernel(1):
            small, large = T.alloc_shared((8, 16), "float32"), T.alloc_shared((16, 32), "float32")
            T.clear(large)
            for i, j in T.Parallel(8, 16):
                small[i, j] = T.round(x[i, j])
            T.copy(small, large[4:12, 16:32])
            T.copy(large, y)

    x = np.arange(-64, 64, dtype=np.float32).reshape(8, 16) / 2
    np.testing.assert_array_equal(results(placed, x), np.pad(np.rint(x), ((4, 4), (16, 0))))


@TARGETS
@pytest.mark.parametrize(("dtype", "divisor"), [("int32", 2**31 - 1), ("int32", -7), ("int64", 2**63 - 25)])
def test_division_near_the_ends_of_a_type(where, dtype, divisor):
    ends = np.iinfo(dtype)

    @T.prim_func
    def divided(x: T.Tensor((4,), dtype), quotients: T.Tensor((4,), dtype), remainders: T.Tensor((4,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(4):
                quotients[i] = x[i] // T.cast(divisor, dtype)
                remainders[i] = x[i] % T.cast(divisor, dtype)

    x = np.array([5, -5, ends.max - 100, ends.min], dtype)
    np.testing.assert_array_equal(results(divided, x, where=where), np.divmod(x, divisor))


def test_arithmetic_on_unsigned_bytes_gives_an_index():
    @T.prim_func
    def decoded(codes: T.Tensor((4,), "uint8"), table: T.Tensor((256,), "float32"), y: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                y[i] = table[T.cast(codes[i] ^ T.uint8(1), "int32")]

    codes, table = np.uint8([5, 200, 128, 0]), normal((256,), "f32")
    np.testing.assert_array_equal(results(decoded, codes, table), table[codes ^ 1])


@pytest.mark.parametrize(("count", "scale"), [(np.int64(2), 3.0), (2, 3)])
def test_a_scalar_is_of_its_parameters_type(count, scale):
    @T.prim_func
    def scaled(x: T.Tensor((4, 8), "float32"), y: T.Tensor((4, 8), "float32"), rows: T.int32, factor: T.float32):
        with T.Kernel(rows) as row:
            for i in T.Parallel(8):
                y[row, i] = x[row, i] * factor

    x, y = normal((4, 8), "f32"), np.zeros((4, 8), np.float32)
    with mf.on(**TWO_BY_TWO):
        tilelang.compile(scaled)(x, y, count, scale)
    np.testing.assert_array_equal(y, x * np.float32([[3], [3], [0], [0]]))
