"""Whether two Kernels that one source gives with different constants store the same, as far as probes can tell."""

import math
from functools import lru_cache

import numpy as np
from xdsl.ir import BlockArgument, SSAValue

from meshfold.dtypes import Array
from meshfold.ir import tile
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.probe import THOROUGH, Probe, Sample, stored_offsets
from meshfold.ir.simplify import constant_of
from meshfold.ir.tile import Kernel

_SAMPLES = (Sample(0.0, low=-2.0, high=2.0), Sample(1.0, low=0.05, high=0.95), Sample(1.0, low=-5.0, high=5.0))
"""The first rows and the last, which both kernels visit whatever their blocks."""
_MOST_LANES = 1 << 26
"""Of a store, as the offsets of all its lanes are listed."""
_ALIKE = 1e-9
"""Probes compute in float64, so only the order of sums differs."""
_KINKED = ("max", "fmax", "min", "fmin", "abs")
_AS_GOOD_AS_NOTHING = -1e30


@lru_cache(maxsize=256)
def agree(one: Kernel, other: Kernel) -> bool:
    if one.tensors != other.tensors or one.outputs != other.outputs or not all(map(can_be_probed, (one, other))):
        return False
    if not all(np.array_equal(_stored_places(one, name), _stored_places(other, name)) for name in one.outputs):
        return False
    for sample in _SAMPLES:
        ours, theirs = (Probe(kernel, sample, THOROUGH).elements() for kernel in (one, other))
        if not all(_are_alike(*ours[name], *theirs[name]) for name in one.outputs):
            return False
    return True


def can_be_probed(kernel: Kernel) -> bool:
    """Made-up integers mean nothing to a kernel, and a few rows say nothing of what programs do to one another."""
    stores = [op.access.data for op in tile.find(kernel, tile.StoreOp)]
    has_only_floats = all(tensor.dtype.is_float for tensor in kernel.tensors.values())
    is_small = all(math.prod(map(kernel.extents.__getitem__, store.axes)) <= _MOST_LANES for store in stores)
    is_plain = not kernel.signature.data.ordered and not any(store.combine for store in stores)
    return has_only_floats and is_small and is_plain and all(map(_is_smooth, tile.find(kernel, tile.MapOp)))


def _is_smooth(op: tile.MapOp) -> bool:
    """Smooth functions that agree on random values agree on all. A threshold or a coarse rounding may never show."""
    function, dtype = op.function.data, tile.dtype_of(op.result)
    if not dtype.is_float or dtype.bits < 16 or FUNCTIONS[function].jumps:
        return False
    if function == "select":
        return isinstance(op.arguments[0].owner, tile.IndexOp)
    return function not in _KINKED or (function in ("max", "fmax") and any(map(_starts_from_nothing, op.arguments)))


def _starts_from_nothing(value: SSAValue) -> bool:
    """Whether it is a running maximum, which no constant bounds."""
    if not isinstance(value, BlockArgument):
        return False
    loop = value.block.parent_op()
    if not isinstance(loop, tile.ForOp):
        return False
    start = constant_of(loop.initial[value.index % len(loop.initial)])
    return start is not None and start <= _AS_GOOD_AS_NOTHING


def _stored_places(kernel: Kernel, name: str) -> Array:
    tensor, whole = kernel.tensors[name], {axis: (0, extent) for axis, extent in kernel.extents.items()}
    is_stored = np.zeros(tensor.size, bool)
    for access in (op.access.data for op in tile.find(kernel, tile.StoreOp) if op.access.data.tensor == name):
        offset, is_valid = stored_offsets(kernel, access, whole)
        is_stored[offset[is_valid & (offset >= 0) & (offset < tensor.size)]] = True
    return is_stored


def _are_alike(offsets: Array, values: Array, other_offsets: Array, other_values: Array) -> bool:
    _, here, there = np.intersect1d(offsets, other_offsets, return_indices=True)
    ours, theirs = values[here], other_values[there]
    is_finite = np.isfinite(ours)
    scale = np.abs(ours[is_finite]).max(initial=0.0)
    return bool(is_finite.any()) and np.allclose(ours, theirs, rtol=_ALIKE, atol=_ALIKE * scale, equal_nan=True)
