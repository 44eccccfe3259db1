"""Checks and times op.py, which runs this when it is run. Written by meshfold.

The reference, at the end of this file, is the source kernel in float64. Each value carries an estimate
of how far the device's arithmetic may move it, and that is the tolerance.
"""

import argparse
import json
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import ttnn

SOURCE_ERROR = 2.0**-10
"""The matrix unit's source registers cut a value to 11 bits."""
CUT_ERROR = 2.0**-7
"""Values in a 16-bit DST, and the results of reductions, are cut to 8 bits."""
PRODUCT_ERRORS = {"LoFi": 2.0**-4 + 2.0**-6, "HiFi2": 2.0**-6 + 2.0**-9, "HiFi3": 2.0**-8, "HiFi4": 2.0**-9}
"""A first pass multiplies 5 bits of one side by 7 of the other. Later passes take 5 more, and 4 more."""
ROUNDING_ERRORS = {"f32": 2.0**-23, "f16": 2.0**-10, "bf16": 2.0**-8, "bfp8": 2.0**-6, "bfp4": 2.0**-2}
FUNCTION_ERRORS = {"accurate": 2.0**-7, "fast": 2.0**-4}
"""What the vector unit's functions are allowed: a unit in the last place of bf16, or 4 bits."""
DEVIATIONS = 3

ARGUMENTS: dict[str, Any] = {}
"""For each of the entry point's arguments, an `Input` or a value."""


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


class Value(NamedTuple):
    """A block has one dimension for each axis of its kernel, of size 1 where it lacks the axis."""

    exact: Any
    error: Any = 0.0


def blocks(extent: int, size: int, dimension: int, rank: int) -> list[Any]:
    shape = [-1 if each == dimension else 1 for each in range(rank)]
    return [np.arange(start, min(start + size, extent)).reshape(shape) for start in range(0, extent, size)]


def blank(shape: tuple[int, ...]) -> Value:
    return Value(np.zeros(shape), np.zeros(shape))


def viewed(tensor: Value, shape: tuple[int, ...]) -> Value:
    return Value(tensor.exact.reshape(shape), tensor.error.reshape(shape))


def load(tensor: Value, index: tuple[Any, ...]) -> Value:
    return Value(tensor.exact[index], tensor.error[index])


def store(tensor: Value, index: tuple[Any, ...], value: Value, dtype: str) -> None:
    size = np.abs(value.exact) + value.error
    if dtype.startswith("bfp"):  # Neighbours share an exponent.
        size = np.max(size)
    tensor.exact[index] = value.exact
    tensor.error[index] = value.error + size * ROUNDING_ERRORS[dtype]


def rounded(value: Value, relative: float) -> Value:
    return Value(value.exact, value.error + _finite(np.abs(value.exact)) * relative)


def blurred(value: Value) -> Value:
    """Near a zero away from the origin, a function's error does not shrink with its value."""
    return Value(value.exact, value.error + SOURCE_ERROR)


def masked(value: Value, keep: Any, fill: float) -> Value:
    return Value(np.where(keep, value.exact, fill), np.where(keep, value.error, 0.0))


def mapped(function: Callable[..., Any], *operands: Value) -> Value:
    """The operands' errors are carried through by moving each, both ways."""
    exact = [operand.exact for operand in operands]
    result = np.asarray(function(*exact), np.float64)
    error = np.zeros_like(result)
    for position, (value, reach) in enumerate(operands):
        if np.any(reach):
            moved = (function(*exact[:position], value + way * reach, *exact[position + 1 :]) for way in (-1, 1))
            error = error + np.maximum(*(_finite(np.abs(each - result)) for each in moved))
    return Value(result, error)


def largest(value: Value, over: tuple[int, ...]) -> Value:
    top = np.max(value.exact, over, keepdims=True)
    return Value(top, _finite(np.max(value.exact + value.error, over, keepdims=True) - top))


def dot(left: Value, right: Value, over: tuple[int, ...], relative: float) -> Value:
    """Terms are cut towards zero, so their errors add up with their signs. What is left is a random walk."""

    def contract(one: Any, other: Any) -> Any:
        shape = np.broadcast_shapes(one.shape, other.shape)
        sides = [[d for d in range(len(shape)) if side.shape[d] > 1] for side in (one, other)]
        kept = [d for d in range(len(shape)) if shape[d] > 1 and d not in over]
        total = np.einsum(one.squeeze(), sides[0], other.squeeze(), sides[1], kept, optimize=True)
        return total.reshape([size if d in kept else 1 for d, size in enumerate(shape)])

    (a, a_error), (b, b_error) = np.broadcast_arrays(*left), np.broadcast_arrays(*right)
    exact = contract(a, b)
    error = relative * (np.abs(exact) + DEVIATIONS * np.sqrt(contract(a * a, b * b)))
    if np.any(a_error):
        error += np.abs(contract(np.sign(a) * a_error, b)) + DEVIATIONS * np.sqrt(contract(a_error**2, b * b))
    if np.any(b_error):
        error += np.abs(contract(a, np.sign(b) * b_error)) + DEVIATIONS * np.sqrt(contract(a * a, b_error**2))
    return Value(exact, error)


def summed(value: Value, over: tuple[int, ...]) -> Value:
    exact, error = np.broadcast_arrays(*value)
    return Value(exact.sum(over, keepdims=True), error.sum(over, keepdims=True))


def erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[float])(x)


def _finite(values: Any) -> Any:
    return np.where(np.isfinite(values), values, 0.0)


def _download(tensor: Any) -> Any:
    return np.array(tensor.cpu().to_list(), np.float64).reshape(tuple(tensor.shape))


def _upload(op: Any, device: Any, random: Any) -> dict[str, Any]:
    def noise(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        values = random.standard_normal(math.prod(shape)).tolist()
        return ttnn.Tensor(values, list(shape), dtype, ttnn.TILE_LAYOUT, device, op.memory_config(name))

    return {name: noise(name, *value) if isinstance(value, Input) else value for name, value in ARGUMENTS.items()}


def _worst(computed: Any, expected: Value) -> float:
    """The largest error, as a part of its tolerance."""
    same = (computed == expected.exact) | (np.isnan(computed) & np.isnan(expected.exact))
    share = np.where(same, 0.0, np.abs(computed - expected.exact) / (expected.error + 2.0**-126))
    return float(np.max(np.where(np.isnan(share), np.inf, share)))


def _check(op: Any, reference: Callable[..., Any], device: Any, seed: int) -> tuple[float, dict[str, Any], float]:
    """The worst error, the tensors by name, and the seconds that a first call took."""
    arguments = _upload(op, device, np.random.default_rng(seed))
    inputs = {name: _download(arguments[name]) for name, value in ARGUMENTS.items() if isinstance(value, Input)}
    start = time.perf_counter()
    returned = op.ENTRY(*arguments.values())
    ttnn.synchronize_device(device)
    seconds = time.perf_counter() - start
    results = [] if returned is None else list(returned) if isinstance(returned, tuple) else [returned]
    with np.errstate(all="ignore"):
        expected, written = reference(*(Value(array.copy(), np.zeros(array.shape)) for array in inputs.values()))
        computed = [_download(tensor) for tensor in (*results, *(arguments[name] for name in written))]
        worst = max(_worst(*pair) for pair in zip(computed, [*expected, *written.values()], strict=True))
    return worst, inputs | {f"out{number}": array for number, array in enumerate(computed)}, seconds


def _time(op: Any, device: Any, repeats: int) -> float:
    arguments = _upload(op, device, np.random.default_rng(0))
    start = time.perf_counter()
    for _ in range(repeats):
        op.ENTRY(*arguments.values())
    ttnn.synchronize_device(device)
    return (time.perf_counter() - start) / repeats


def run(op: Any, reference: Callable[..., Any], arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Checks op.py against NumPy, and times it.")
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=20, help="timed calls; with 0, the checked call is timed")
    parser.add_argument("--save", metavar="FILE.npz", help="keep the inputs, and the results as out0, out1, ...")
    options = parser.parse_args(arguments)
    device, failed = ttnn.open_device(device_id=options.device), False
    try:
        for plans in [plans for plans in op.LAUNCHES if len(plans) > 1] or op.LAUNCHES[:1]:
            times = {}
            for plan in sorted(plans, key=lambda plan: plan.simulated_cycles):
                plans.insert(0, plans.pop(plans.index(plan)))
                worst, arrays, seconds = _check(op, reference, device, options.seed)
                seconds = _time(op, device, options.repeats) if options.repeats else seconds
                verdict = "matches" if worst <= 1 else "MISMATCH"
                print(f"{plan.folder}: {verdict}, at {worst:.3g} of the tolerance; measured {seconds * 1e6:,.1f} us")
                failed |= worst > 1
                times[plan.folder] = seconds if worst <= 1 else math.inf
            plans.sort(key=lambda plan: times[plan.folder])
    finally:
        ttnn.close_device(device)
    if options.save:
        np.savez(options.save, **arrays)
    if not failed and any(len(plans) > 1 for plans in op.LAUNCHES):
        fastest = [plans[0].folder for plans in op.LAUNCHES]
        op.FASTEST.write_text(json.dumps({"fastest": fastest, "plans": op.fingerprint()}, indent=2))
        print(f"keeping {', '.join(fastest)}")
    return int(failed)
