"""Whether computed values are right, given the reference and its tolerance, and whether that can be told at all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshfold.dtypes import Array, DType

_MOST_EXCUSED = 0.05
"""Rounding may explain a larger share of the result, but so may a fault."""
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Verdict:
    ok: bool
    """Whether every element is within its tolerance."""
    max_error: float
    tolerance: float
    """If all is well, the largest error and the tolerance there. If not, the worst offence."""
    relative_error: float
    """The errors' root mean square, over the result's."""
    doubt: str = ""
    """Why being within the tolerance proves nothing here, if it does not."""


def judge(computed: Array, exact: Array, tolerance: Array, dtype: DType) -> Verdict:
    with np.errstate(all="ignore"):
        got = computed.astype(exact.dtype)
        error = np.abs(got.astype(np.float64, copy=False) - exact)
        if exact.dtype.kind == "i":  # Past 2**53, integers that differ may be the same float.
            error = np.maximum(error, got != exact)
        if not np.isfinite(error).all():
            # An exact value past the type's range rightly rounds to infinity, or to NaN in fp8.
            rounded = dtype.round(exact)
            same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
            error = np.where(np.isfinite(error), error, np.where(same, 0, np.inf))
        ok = bool((error <= tolerance).all())
        worst = np.argmax(error if ok else error - tolerance)
        finite = np.where(np.isfinite(exact), exact, 0)
        size = _norm(finite)
        # No run can do better than to round the exact result to its type.
        unavoidable = dtype.rounding_error(finite)
        doubt = _doubt(_norm(error, beyond=unavoidable), _norm(tolerance, beyond=unavoidable), size) if ok else ""
    return Verdict(ok, float(error.flat[worst]), float(tolerance.flat[worst]), _share(_norm(error), size), doubt)


def overall(verdicts: Sequence[Verdict]) -> Verdict:
    """The gravest of the results' verdicts, with the largest of their relative errors."""
    if not verdicts:
        return Verdict(True, 0.0, 0.0, 0.0)
    gravest = max(verdicts, key=lambda verdict: (not verdict.ok, bool(verdict.doubt), verdict.max_error))
    return replace(gravest, relative_error=max(verdict.relative_error for verdict in verdicts))


def _doubt(error: float, tolerance: float, size: float) -> str:
    if not error:
        return ""
    if tolerance >= size:
        return "rounding may add up to more than the result itself, so even zeros would pass"
    if error > _MOST_EXCUSED * size:
        return f"rounding may add up to {tolerance / size:.0%} of the result, and would hide a fault of that size"
    return ""


def _share(part: float, whole: float) -> float:
    if whole:
        return part / whole
    return math.inf if part else 0.0


def _norm(values: Array, beyond: Array | float = 0.0) -> float:
    """Of the amounts by which the values exceed `beyond`. It takes them in chunks, as they may fill the memory."""
    flat, floor = (each.reshape(-1) for each in np.broadcast_arrays(values, beyond))
    squares = 0.0
    for start in range(0, flat.size, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        excess = np.maximum(np.abs(flat[chunk].astype(np.float64)) - floor[chunk], 0)
        squares += float(excess @ excess)
    return math.sqrt(squares)
