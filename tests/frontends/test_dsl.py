import numpy as np
import pytest
from support.cases import normal

import meshfold as mf

SMALL = {"target": "wormhole", "set": {"chip.array.shape": [2, 2]}}
X = normal((40, 70), "f32")


@mf.kernel
def ranges(x):
    M, N = x.shape
    low, high = mf.empty((M,), x.dtype), mf.empty((M,), x.dtype)
    for m in mf.grid(m=M):
        least, most = np.inf, -np.inf
        for n in mf.loop(n=N):
            least, most = mf.minimum(least, x[m, n].min(n)), mf.maximum(most, x[m, n].max(n))
        low[m], high[m] = least, most
    return low, high


@mf.kernel
def smooth_transposed(x, y):
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        total = 0.0
        for shift in (-1, 0, 1):
            total += x.load((m, n + shift), fill=0.0)
        y[n, m] = total


def test_numbers_are_carried_and_several_results_returned():
    low, high = mf.compile(ranges, X, pin={"blocks.n": 32}, **SMALL)(X)
    np.testing.assert_array_equal([low, high], [X.min(1), X.max(1)])


def test_halos_python_loops_and_a_transposed_store_in_place():
    y, padded = np.zeros((70, 40), np.float32), np.pad(X, [(0, 0), (1, 1)])
    with mf.on(**SMALL):
        smooth_transposed(X, y)
    np.testing.assert_array_equal(y.T, padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:])


def test_a_plain_function_of_several_kernels():
    def host(x):
        y = np.zeros(x.shape[::-1], x.dtype)
        smooth_transposed(x, y)
        return ranges(y * 2)[1]

    compiled = mf.compile(host, X, **SMALL)
    launches, gap = compiled.timing.kernels, 720  # The preset's.
    assert compiled.timing.cycles == sum(launch.cycles for launch in launches) + gap * (len(launches) - 1)
    padded = np.pad(X, [(0, 0), (1, 1)])
    np.testing.assert_array_equal(compiled(X), 2 * (padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]).max(0))


def test_a_carried_integer_must_hold_what_it_becomes():
    @mf.kernel
    def sums(x, start):
        y = mf.empty(x.shape[:1], "i64")
        for m in mf.grid(m=x.shape[0]):
            total = mf.zeros(m, start)
            for n in mf.loop(n=x.shape[1]):
                total += (x[m, n] % 100).sum(n)
            y[m] = total
        return y

    x = np.arange(-20, 20).reshape(4, 10)
    narrow = x.astype(np.int8)
    np.testing.assert_array_equal(
        mf.compile(sums, narrow, "i8", target="cpu", tune=False)(narrow, "i8"), (x % 100).sum(1)
    )
    with pytest.raises(mf.Error, match="total starts as i32 and becomes i64"):
        mf.compile(sums, x, "i32", **SMALL)


def each_element(function, dtype, *arrays):
    """`function(m, *tensors)` at each position `m` of the first array."""

    @mf.kernel
    def mapped(x, other=None):
        y = mf.empty(x.shape, dtype)
        for m in mf.grid(m=x.shape[0]):
            y[m] = function(m, x) if other is None else function(m, x, other)
        return y

    return mf.compile(mapped, *arrays, tune=False, **SMALL)(*arrays)


def test_integers_near_the_least_are_divided_as_python_does():
    x = np.int32([-(2**31), -(2**31) + 5, -1000, -1, 0, 2**31 - 1])
    np.testing.assert_array_equal(each_element(lambda m, x: x[m] // 1000, "i32", x), x // 1000)


def test_an_index_wraps_as_an_unsigned_byte_does():
    ids, table = np.int32([3, 200, 257, -1]), normal((256,), "f32")
    found = each_element(lambda m, ids, table: table[ids[m].to("u8")], "f32", ids, table)
    np.testing.assert_array_equal(found, table[ids.astype(np.uint8)])


@pytest.mark.parametrize(
    "chosen",
    [
        lambda m, flags, x: x.load(m, fill=0.0, where=flags[m].to("bool") & (m < 3)),
        lambda m, flags, x: x.load(m, fill=0.0, where=mf.where(flags[m], True, False) & (m < 3)),
    ],
    ids=["converted", "selected"],
)
def test_any_integer_but_zero_is_true(chosen):
    flags = np.int32([2, 0, 1, 1])
    np.testing.assert_array_equal(each_element(chosen, "f32", flags, np.ones(4, np.float32)), [1, 0, 1, 0])


def test_a_product_of_whole_tensors_is_refused():
    with pytest.raises(mf.Error, match="x is a whole tensor"):
        each_element(lambda m, x: mf.dot(x, x, m), "f32", X[0])


def test_an_axis_that_comes_again_with_other_blocks_is_refused_for_those():
    def summed_twice(m, x):
        mf.loop(n=70)
        mf.loop(n=70, block=32)

    with pytest.raises(mf.Error, match="axis n has 70 elements, and here 70 elements in blocks of 32"):
        each_element(summed_twice, "f32", X[0])


def test_an_argument_may_be_annotated_as_several_numbers():
    @mf.kernel
    def corner(x, sides: tuple[int, int]):
        y = mf.empty(sides, x.dtype)
        for m, n in mf.grid(m=sides[0], n=sides[1]):
            y[m, n] = x[m, n]
        return y

    with mf.on(**SMALL, tune=False):
        np.testing.assert_array_equal(corner(X, (3, 5)), X[:3, :5])


def test_other_shapes_are_refused():
    with pytest.raises(mf.Error, match="x is 40x69:f32, but this was compiled for 40x70:f32"):
        mf.compile(ranges, X, **SMALL)(X[:, 1:])


@mf.kernel
def mistaken(x, mistake):
    y = mf.empty(x.shape, x.dtype)
    for m in mf.grid(m=40):
        kept, steps = mf.zeros(m), 0
        for n in mf.loop(n=70):
            tile = x[m, n + (mistake == "overrun")]
            kept += tile if mistake == "unreduced" else tile.sum(n)
            y[m, 0 if mistake == "race" else n] = tile
            if mistake == "dependence":
                x[m, 69 - n] = tile
            if mistake == "count":
                steps += 1
            if mistake == "break":
                break
        if mistake == "escape":
            y[m, 0] = tile
        if mistake == "branch" and kept > 0:
            pass
    return y


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("overrun", "runs from 1 to 70, but dimension 1 of x has 70"),
        ("unreduced", "Reduce it first"),
        ("race", "every position along n writes the same elements of out"),
        ("dependence", "blocks run in no fixed order"),
        ("count", "the result would depend on the plan"),
        ("break", "break and continue cannot leave"),
        ("escape", "from a loop that has ended"),
        ("branch", "Use mf.where"),
    ],
)
def test_mistakes_are_refused_at_their_line(mistake, message):
    with pytest.raises(mf.Error, match=rf"test_dsl\.py:\d+: .*{message}"):
        mf.compile(mistaken, X, mistake, **SMALL)
