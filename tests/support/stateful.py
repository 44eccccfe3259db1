"""A Triton kernel that is all side effects: atomics, a shift, and stores that it loads again."""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def tally_kernel(x, bins, sums, top):
    row, at = x + tl.program_id(0) * 8, tl.arange(0, 8)
    for _ in range(2):
        tl.store(row + at, tl.load(row + 7 - at) + at)
        tl.debug_barrier()
    values, chosen = tl.load(row + at), tl.load(bins + tl.program_id(0) * 8 + at)
    tl.atomic_add(sums + chosen, values)
    tl.atomic_max(top + at % 2, values.to(tl.int32) << chosen)


def tally(x, bins, sums, top):
    tally_kernel[(len(x),)](x, bins, sums, top)


def tallied():
    """The arguments, and those that change as they end."""
    random = np.random.default_rng(0)
    x, bins = random.integers(-9, 9, (30, 8)).astype(np.float32), random.integers(0, 5, (30, 8), np.int32)
    arguments = {"x": x, "bins": bins, "sums": np.ones(5, np.float32), "top": np.zeros(2, np.int32)}
    sums = 1 + np.bincount(bins.ravel(), x.ravel() + 7).astype(np.float32)
    return arguments, {"x": x + 7, "sums": sums, "top": ((x + 7).astype(np.int32) << bins).reshape(-1, 2).max(0)}
