"""A loop carries its state or is refused, and its result never depends on the plan."""

import itertools
import math
import types

import numpy as np
import pytest
from support.cases import normal, softmax

import meshfold as mf

CPU = {"target": "cpu", "tune": False}
X = normal((6, 40), "f32")


class Slotted:
    __slots__ = ("total",)


STEPS = 0


def schedule():
    calls = 0

    def rate():
        nonlocal calls
        calls += 1
        return 0.1 if calls < 4 else 1.0

    return rate


@mf.kernel
def running_sum(x, kept_in):
    global STEPS
    y = mf.empty(x.shape, x.dtype)
    for m in mf.grid(m=x.shape[0]):
        number, nothing, pair, at = np.float32(0), None, (0.0, 1.0), m
        listed, nested, slotted = [mf.zeros(m)], {"a": types.SimpleNamespace(b=[0.0])}, Slotted()
        slotted.total, seen, counts, ticks, enclosed = 0.0, [], np.zeros(1), itertools.count(), 0.0

        older, weights, opaque, warm_up = (mf.zeros(m),) * 2, iter([1.0] * 9), map(float, range(9)), schedule()

        def enclose(term):
            nonlocal enclosed
            enclosed = enclosed + term
            return enclosed

        for n in mf.loop(n=x.shape[1], block=1):
            term = x[m, n].sum(n)
            if kept_in == "number":
                y[m, n] = number = number + term
            if kept_in == "nothing":
                y[m, n] = nothing = term if nothing is None else nothing + term
            if kept_in == "pair[0]":
                pair = (pair[0] + term, 1.0)
                y[m, n] = pair[0]
            if kept_in == "listed[0]":
                y[m, n] = listed[0] = listed[0] + term
            if kept_in == "nested['a'].b[0]":
                y[m, n] = nested["a"].b[0] = nested["a"].b[0] + term
            if kept_in == "slotted.total":
                y[m, n] = slotted.total = slotted.total + term
            if kept_in == "enclosed":
                y[m, n] = enclose(term)
            if kept_in == "seen[1]":
                seen.append("a step")
                y[m, n] = term * (len(seen) > 3)
            if kept_in == "counts":
                counts[0] += 1
                y[m, n] = term
            if kept_in == "at":
                at = at + 1
                y[m, n] = at
            if kept_in == "something":
                y[m, n] = term * next(opaque)
            if kept_in == "older[0]":
                y[m, n], older = older[0], (*older[1:], term)
            if kept_in == "STEPS":
                STEPS += 1
            if kept_in == "ticks":
                next(ticks)
            if kept_in == "weights.remaining":
                y[m, n] = term * next(weights)
            if kept_in == "warm_up.calls":
                y[m, n] = term * warm_up()
    return y


def test_a_numpy_scalar_is_carried():
    np.testing.assert_array_equal(mf.compile(running_sum, X, "number", **CPU)(X), X.cumsum(1))


@pytest.mark.parametrize(
    "place",
    [
        *("nothing", "pair[0]", "listed[0]", "nested['a'].b[0]", "slotted.total", "enclosed", "seen[1]", "counts"),
        *("at", "older[0]", "STEPS", "ticks", "weights.remaining", "warm_up.calls"),
    ],
)
def test_other_state_is_refused_by_name(place):
    with pytest.raises(mf.Error, match=r"test_dsl_loops\.py:\d+: ") as refusal:
        mf.compile(running_sum, X, place, **CPU)
    assert f": {place} changes from one step of this loop to the next" in str(refusal.value)


def test_state_that_cannot_be_seen_is_refused_by_its_effect():
    with pytest.raises(mf.Error, match="changes from one step"):
        mf.compile(running_sum, X, "something", **CPU)


def test_containers_that_keep_nothing_between_steps_are_no_state():
    @mf.kernel
    def scaled(x):
        y = mf.empty(x.shape, x.dtype)
        for m in mf.grid(m=x.shape[0]):
            factors, scratch, term, parts = [x[m, 0], 2.0], [None], None, 0
            for n in mf.loop(n=x.shape[1]):
                term = scratch[0] = x[m, n]
                parts = [scratch[0] * factor for factor in factors]
                y[m, n] = sum(parts) + term
        return y

    x = np.round(8 * X)
    np.testing.assert_array_equal(mf.compile(scaled, x, **CPU)(x), x * x[:, :1] + 2 * x + x)


@mf.kernel
def dependent(x, how):
    M, N = x.shape
    y, z = mf.empty((M,), x.dtype), mf.empty((M, N), x.dtype)
    stop = {"unmasked": lambda m: m + 1, "unmasked steps": lambda m: m + 1}.get(how, lambda m: N)
    combine = (lambda a, b: {"mean": a.mean + b.mean, "total": a.total + b.total}) if how == "combine" else None
    for m in mf.grid(m=M):
        mean, total = mf.zeros(m), mf.full(m, 1.0)
        for n in mf.loop(n=N, stop=stop(m), combine=combine, block=int(how == "unmasked steps")):
            row = x[m, n]
            if how == "welford":
                offset = row - mean
                mean = mean + (offset / (n + 1)).sum(n)
                total = total + (offset * (row - mean)).sum(n)
            elif how == "softmax":
                z[m, n] = mf.exp(row) / mf.exp(row).sum(n)
            elif how == "running sum":
                z[m, n] = total = total + row.sum(n)
            elif how == "maxima":
                total += row.max(n)
            elif how == "logarithms":
                total += mf.log(row.sum(n))
            elif how == "probabilities":
                total += mf.log(1 - row).max(n)
            elif how == "decay":
                total = total * 0.9 + row.sum(n)
            elif how == "last":
                total = row.sum(n)
            elif how == "late":
                total += mf.where(n >= N - 8, row, 0.0).max(n) + mf.where(n >= N - 9000, row, 0.0).min(n)
            else:
                total += row.sum(n)
        y[m] = total + mean
    return y


REMEDIES = {
    **dict.fromkeys(("welford", "softmax", "running sum", "maxima", "logarithms", "decay", "last", "late"), "block=1"),
    "probabilities": "block=1",
    **dict.fromkeys(("unmasked", "unmasked steps"), "Mask the lanes past its `stop`"),
    "combine": "Make `combine` give",
}


@pytest.mark.parametrize("shape", [(9, 4), (3000, 100_000)], ids=["small", "large"])
@pytest.mark.parametrize("how", REMEDIES)
def test_a_result_that_depends_on_the_blocks_is_refused(how, shape):
    with pytest.raises(
        mf.Error, match=rf"test_dsl_loops\.py:\d+: the result of the loop over n depends.*{REMEDIES[how]}"
    ):
        mf.compile(dependent, mf.Tensor(shape, "f32"), how, **CPU)


@mf.kernel
def independent(x):
    """None of these can be proved from its form."""
    M, N = x.shape
    y = mf.empty((6, M), "f32")
    for m in mf.grid(m=M):
        count, mean, squares, top, total, best, halves, log_sum, last = (
            0.0,
            0.0,
            0.0,
            -math.inf,
            0.0,
            0,
            0.0,
            -99.0,
            0.0,
        )
        for n in mf.loop(n=N):
            row = x[m, n]
            # Chan's merging of variances.
            lanes = (row * 0 + 1).sum(n)
            own_mean = row.sum(n) / lanes
            shift, joined = own_mean - mean, count + lanes
            squares += ((row - own_mean) * (row - own_mean)).sum(n) + shift * shift * count * lanes / joined
            mean, count = mean + shift * lanes / joined, joined
            best = mf.where(row.max(n) > top, mf.where(row == row.max(n), n, N).min(n), best)
            new_top = mf.maximum(top, row.max(n))
            total, top = total * mf.exp(top - new_top) + mf.exp(row - new_top).sum(n), new_top
            halves += row.sum(n) * 0.5
            log_sum = mf.log(mf.exp(log_sum) + mf.exp(mf.log(row.sum(n))))
            last = mf.where(n == N - 1, abs(row), -abs(row).sum(n)).max(n)
        for number, value in enumerate((squares / N, best, 1 / total, halves, log_sum, last)):
            y[number, m] = value
    return y


def test_online_algorithms_that_are_right_compile():
    x = np.abs(X) + 1
    expected = x.var(1), x.argmax(1), softmax(x).max(1), x.sum(1) / 2, np.log(x.sum(1)), x[:, -1]
    np.testing.assert_allclose(mf.compile(independent, x, pin={"blocks.n": 16}, **CPU)(x), expected, rtol=40 * 2**-21)
    # Here `last` differs in any window but the final one, so only whole loops may be taken as evidence.
    assert independent.trace({"x": mf.Tensor((100, 200_000), "f32")}).kernel.loop_axes == ("n",)
