"""Each of Triton's features in a small kernel, against NumPy. Small whole numbers keep the arithmetic exact."""

import numpy as np
import pytest

import meshfold as mf

pytest.importorskip("triton")
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

SMALL = {"target": "wormhole", "set": {"chip.array.shape": [2, 2]}, "tune": False}
equal = np.testing.assert_array_equal


def whole(*shape, dtype=np.float32, low=-9, high=10):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def launch(kernel, grid, *args, **kwargs):
    with mf.on(**SMALL) as launches:
        kernel[grid](*args, **kwargs)
    return launches[0]


def test_loaded_indices_and_a_mask_on_them():
    @triton.jit
    def kernel(ids, table, y, n):
        rows, columns = tl.program_id(0) * 8 + tl.arange(0, 8), tl.arange(0, 16)
        picked = tl.load(ids + rows, rows < n, -1)
        values = tl.load(table + picked[:, None] * 16 + columns[None, :], picked[:, None] >= 0, 5.0)
        tl.store(y + rows[:, None] * 16 + columns[None, :], values, rows[:, None] < n)

    ids, table, y = whole(21, dtype=np.int64, low=-2, high=30), whole(30, 16), np.zeros((21, 16), np.float32)
    planned = launch(kernel, (3,), ids, table, y, 21)
    equal(y, np.where(ids[:, None] >= 0, table[ids], 5))
    assert not any(named.access.is_gather for named in planned.problem.accesses.values())


def test_loaded_bounds():
    @triton.jit
    def kernel(starts, x, y):
        row, total = tl.program_id(0), tl.zeros((4,), tl.float32)
        end = tl.load(starts + row + 1)
        for at in range(tl.load(starts + row), end, 4):
            places = at + tl.arange(0, 4)
            total += tl.load(x + places, places < end, 0.0) * places
        tl.store(y + row, tl.sum(total))

    starts, x, y = np.array([0, 3, 3, 20, 21, 40], np.int32), whole(40), np.zeros(5, np.float32)
    launch(kernel, (5,), starts, x, y)
    equal(y, np.diff(np.cumsum([0, *x * np.arange(40)])[starts]))


def test_branches_and_masks_on_floats():
    @triton.jit
    def kernel(x, y, flags):
        row, at = tl.program_id(0), tl.program_id(0) * 8 + tl.arange(0, 8)
        values = tl.load(x + at)
        if tl.sum(values) > 0:
            tl.store(flags + row, 1)
        tl.store(y + at, values, values > 2)

    x, y, flags = whole(7, 8), np.full((7, 8), 99, np.float32), np.full(7, 5, np.int32)
    launch(kernel, (7,), x, y, flags)
    equal(y, np.where(x > 2, x, 99))
    equal(flags, np.where(x.sum(1) > 0, 1, 5))


def test_while_loops():
    @triton.jit
    def kernel(x, y, n):
        at, total, half = tl.program_id(0), 0.0, 8
        while at < n:
            total += tl.load(x + at)
            at += 3
        while half > 1:
            total, half = total * 2, half // 2
        tl.store(y + tl.program_id(0), total + at)

    x, y = whole(20), np.zeros(3, np.float32)
    launch(kernel, (3,), x, y, 20)
    equal(y, [x[i::3].sum() * 8 + end for i, end in enumerate((21, 22, 20))])


@triton.jit
def linear_recurrence(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@pytest.mark.parametrize("reverse", [False, True])
def test_scans_and_custom_combines(reverse):
    @triton.jit
    def kernel(a, b, sums, states, last, REVERSE: tl.constexpr):
        at = tl.program_id(0) * 8 + tl.arange(0, 8)
        pair = tl.load(a + at), tl.load(b + at)
        tl.store(sums + at, tl.cumsum(pair[1], 0, REVERSE) + pair[1])
        tl.store(states + at, tl.associative_scan(pair, 0, linear_recurrence, REVERSE)[1])
        tl.store(last + tl.program_id(0), tl.reduce(pair, 0, linear_recurrence)[1])

    def recur(a, b):
        states = [np.zeros(3)]
        for column in range(8):
            states.append(states[-1] * a[:, column] + b[:, column])
        return np.stack(states[1:], 1)

    a, b, way = whole(3, 8, low=-2, high=3), whole(3, 8), np.s_[:, :: -1 if reverse else 1]
    sums, states, last = np.zeros_like(a), np.zeros_like(a), np.zeros(3, np.float32)
    launch(kernel, (3,), a, b, sums, states, last, reverse)
    equal(sums, b[way].cumsum(1)[way] + b)
    equal(states, recur(a[way], b[way])[way])
    equal(last, recur(a, b)[:, -1])


def test_argmax_and_argmin_take_the_first_of_equals():
    @triton.jit
    def kernel(x, y):
        values = tl.load(x + tl.program_id(0) * 64 + tl.arange(0, 64))
        tl.store(y + tl.program_id(0), tl.argmax(values, 0) * 100 + tl.argmin(values, 0))

    x, y = whole(9, 64), np.zeros(9, np.int32)
    planned = launch(kernel, (9,), x, y)
    equal(y, x.argmax(1) * 100 + x.argmin(1))
    assert not planned.problem.kernel.loop_axes


def test_argmax_of_unsigned_integers():
    @triton.jit
    def kernel(x, y):
        tl.store(y, tl.argmax(tl.load(x + tl.arange(0, 4)), 0))

    x, y = np.array([1, 200, 7, 3], np.uint8), np.zeros(1, np.int32)
    launch(kernel, (1,), x, y)
    equal(y, [1])


@triton.jit
def the_later(earlier, later):
    return later


@triton.jit
def larger_unless_tied(value, index, other_value, other_index):
    chosen = tl.where(value > other_value, index, other_index)
    return tl.where(value > other_value, value, other_value), tl.where(value == other_value, -1, chosen)


def test_combines_that_compute_nothing_or_choose_a_constant():
    @triton.jit
    def kernel(x, last, largest):
        row, at = tl.program_id(0), tl.arange(0, 4)
        values = tl.load(x + row * 4 + at)
        tl.store(last + row, tl.reduce(values, 0, the_later))
        tl.store(largest + row, tl.reduce((values, at), 0, larger_unless_tied)[1])

    x, last, largest = np.float32([[1, 5, 2, 3], [4, 0, 4, 1]]), np.zeros(2, np.float32), np.zeros(2, np.int32)
    launch(kernel, (2,), x, last, largest)
    equal(last, [3, 1])
    equal(largest, [1, -1])


def test_a_running_maximum_of_integers():
    @triton.jit
    def kernel(x, y):
        top = -100
        for start in range(0, 32, 8):
            top = tl.maximum(top, tl.max(tl.load(x + tl.program_id(0) * 32 + start + tl.arange(0, 8))))
        tl.store(y + tl.program_id(0), top)

    x, y = whole(3, 32, dtype=np.int32, low=-99, high=99), np.zeros(3, np.int32)
    launch(kernel, (3,), x, y)
    equal(y, x.max(1))


def test_atomics():
    @triton.jit
    def kernel(x, bins, sums, counts, top, n):
        at = tl.program_id(0) * 16 + tl.arange(0, 16)
        values = tl.load(x + at, at < n)
        tl.atomic_add(sums + tl.load(bins + at, at < n), values, at < n)
        tl.atomic_add(counts, 1)
        tl.atomic_max(top + at % 2, values - 20, at < n)

    x, bins = whole(70), whole(70, dtype=np.int32, low=0, high=5)
    sums, counts, top = np.ones(5, np.float32), np.zeros(1, np.int32), np.full(2, -np.inf, np.float32)
    launch(kernel, (5,), x, bins, sums, counts, top, 70)
    equal(sums, 1 + np.bincount(bins, x))
    equal(counts, [5])
    equal(top, x.reshape(-1, 2).max(0) - 20)


def test_reshapes_joins_and_a_value_along_two_dimensions():
    @triton.jit
    def kernel(x, swapped, gaps):
        at = tl.arange(0, 16)
        values = tl.load(x + tl.program_id(0) * 16 + at) + 1
        even, odd = tl.split(tl.reshape(values, (8, 2)))
        tl.store(swapped + tl.program_id(0) * 16 + at, tl.reshape(tl.join(odd, even), (16,)) + values)
        tl.store(gaps + tl.program_id(0) * 256 + at[:, None] * 16 + at[None, :], values[:, None] - values[None, :])

    x, swapped, gaps = whole(3, 16), np.zeros((3, 16), np.float32), np.zeros((3, 16, 16), np.float32)
    planned = launch(kernel, (3,), x, swapped, gaps)
    equal(swapped, x.reshape(3, 8, 2)[..., ::-1].reshape(3, 16) + x + 2)
    equal(gaps, x[:, :, None] - x[:, None, :])
    assert any(named.access.is_gather for named in planned.problem.accesses.values())


def test_a_value_meets_its_own_reductions_along_other_dimensions():
    @triton.jit
    def kernel(x, sums, products):
        lanes = tl.arange(0, 16)
        at = lanes[:, None] * 16 + lanes[None, :]
        square, row = tl.load(x + at), tl.load(x + lanes)
        tl.store(sums + lanes, tl.sum(square, 0) + tl.sum(square, 1) + (row + tl.cumsum(row)))
        tl.store(products + at, square + tl.dot(square, square.T) - tl.max(square, 1)[None, :])

    x, sums, products = whole(16, 16), np.zeros(16, np.float32), np.zeros((16, 16), np.float32)
    with mf.on("cpu", tune=False):
        kernel[(1,)](x, sums, products)
    equal(sums, x.sum(0) + x.sum(1) + x[0] + x[0].cumsum())
    equal(products, x + x @ x.T - x.max(1))


def test_a_persistent_program_keeps_its_own_totals_beside_an_empty_tensor():
    @triton.jit
    def kernel(x, totals, nothing, none):
        lanes = tl.arange(0, 16)
        for row in range(tl.program_id(0), 9, tl.num_programs(0)):
            own = totals + tl.program_id(0) * 16 + lanes
            tl.store(own, tl.load(own) + tl.load(x + row * 16 + lanes) + tl.load(nothing + lanes, lanes < none, 1.0))

    x, totals = whole(9, 16), np.zeros((3, 16), np.float32)
    launch(kernel, (3,), x, totals, whole(0), 0)
    equal(totals, (x + 1).reshape(3, 3, 16).sum(0))


def test_descriptors_made_in_the_kernel_and_on_the_host():
    @triton.jit
    def kernel(source, y, rows, columns):
        target = tl.make_tensor_descriptor(y, [rows, columns], [columns, 1], [16, 16])
        at = [tl.program_id(0) * 16, tl.program_id(1) * 16]
        target.store(at, source.load(at) * 2)

    torch = pytest.importorskip("torch")
    x, y = whole(20, 40), np.zeros((20, 40), np.float32)
    launch(kernel, (2, 3), TensorDescriptor.from_tensor(torch.from_numpy(x), [16, 16]), y, 20, 40)
    equal(y, x * 2)


def test_a_program_reads_back_what_it_stored():
    @triton.jit
    def kernel(x, y):
        row, at = x + tl.program_id(0) * 8, tl.arange(0, 8)
        for _ in range(3):
            tl.store(row + at, tl.load(row + 7 - at) + at)
            tl.debug_barrier()
        tl.store(y + tl.program_id(0), tl.load(row + 2))

    x, y = whole(70, 8), np.zeros(70, np.float32)
    expected = ((x[:, ::-1] + np.arange(8))[:, ::-1] + np.arange(8))[:, ::-1] + np.arange(8)
    launch(kernel, (70,), x, y)
    equal(x, expected)
    equal(y, expected[:, 2])


def test_a_kernel_without_a_store_is_refused():
    @triton.jit
    def kernel(x):
        tl.load(x + tl.program_id(0))

    with pytest.raises(mf.Error, match="stores nothing"):
        launch(kernel, (8,), whole(9))


def test_a_race_between_programs_is_refused():
    @triton.jit
    def kernel(x):
        tl.store(x + tl.program_id(0) + 1, tl.load(x + tl.program_id(0)))

    with pytest.raises(mf.Error, match="element 1 of x, which another program stores"):
        launch(kernel, (8,), whole(9))


def test_bits_and_arithmetic_that_wraps():
    @triton.jit
    def kernel(x, y, z):
        at = tl.arange(0, 64)
        tl.store(y + at, tl.load(x + ((at ^ 5) >> 1) + ((at & 3) << 2)) + tl.load(x + ((at * 1664525 * 99) & 63)))
        values = tl.load(x + at)
        tl.store(z + at, (values >> (at % 3)) + (values << 30) + (values.to(tl.uint32) // 7).to(tl.int32))

    at, x = np.arange(64, dtype=np.int32), whole(64, dtype=np.int32)
    y, z = np.zeros_like(x), np.zeros_like(x)
    launch(kernel, (1,), x, y, z)
    equal(y, x[((at ^ 5) >> 1) + ((at & 3) << 2)] + x[(at * 1664525 * 99) & 63])
    equal(z, (x >> (at % 3)) + (x << 30) + (x.astype(np.uint32) // 7).astype(np.int32))


def test_libdevice():
    @triton.jit
    def kernel(x, y):
        at = tl.arange(0, 16)
        v = tl.load(x + at)
        tl.store(y + at, libdevice.log1p(tl.abs(v)))
        tl.store(y + 16 + at, libdevice.expm1(v))
        tl.store(y + 32 + at, libdevice.sinh(v))
        tl.store(y + 48 + at, libdevice.rint(v) + libdevice.trunc(v) * 10 + libdevice.copysign(2.0, v) * 100)

    x = np.array([1e-9, 1e-4, 0.3, 0.5, 1.5, 2.5, 2.7, 20] * 2, np.float32) * np.repeat([1, -1], 8).astype(np.float32)
    launch(kernel, (1,), x, y := np.zeros((4, 16), np.float32))
    exact = x.astype(float)
    expected = [np.log1p(abs(exact)), np.expm1(exact), np.sinh(exact), np.rint(x) + np.trunc(x) * 10 + np.sign(x) * 200]
    np.testing.assert_allclose(y, expected, rtol=16 * 2.0**-24)  # Up to four functions of four ulps.


def test_a_block_that_must_stay_is_chosen_among_the_tuned_ones():
    @triton.autotune([triton.Config({"BLOCK": size}) for size in (2, 64)], [])
    @triton.jit
    def kernel(x, y, BLOCK: tl.constexpr):
        row, total = x + tl.program_id(0) * 128, 0.0
        for start in range(0, 128, BLOCK):
            total -= tl.sum(tl.load(row + start + tl.arange(0, BLOCK)))
        tl.store(y + tl.program_id(0), total)

    def host(x):
        kernel[(len(x),)](x, y := np.zeros(len(x), np.float32))
        return y

    compiled = mf.compile(host, x := whole(5, 128), **SMALL)
    assert compiled.plan.kernel == "kernel_64"
    equal(compiled(x), -x.sum(1))
    assert mf.compile(host, x, plan=compiled.plan, **SMALL).timing.cycles == compiled.timing.cycles


def test_row_offsets_widened_to_64_bits():
    @triton.jit
    def kernel(x, y, rows, columns):
        row, column = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, 128)[None, :]
        at, inside = row.to(tl.int64) * columns + column, (row < rows) & (column < columns)
        tl.store(y + at, tl.load(x + at, inside), inside)

    x, y = whole(33, 65, dtype=np.float16), np.zeros((33, 65), np.float16)
    planned = launch(kernel, (3,), x, y, 33, 65)
    equal(y, x)
    assert sorted(planned.problem.extents.values()) == [33, 65]


def test_a_loop_over_pages_has_room_for_its_whole_table():
    pytest.importorskip("torch")
    from support.triton_accesses import sum_pages

    rows, table = np.ones((6, 8), np.float32), np.arange(6, dtype=np.int32).reshape(2, 3)
    compiled = mf.compile(sum_pages, rows, table, np.array([1, 2], np.int32), target="wormhole", tune=False)
    assert compiled(rows, table, np.array([24, 17], np.int32)).tolist() == [24, 17]
