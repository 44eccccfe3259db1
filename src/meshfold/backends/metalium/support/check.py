"""Checks and times op.py, which runs this when it is run. Written by meshfold.

The reference, at the end of this file, is the source kernel in float64. It is run again with each value
disturbed as much as the device's arithmetic may, and the tolerance is a few times what that changes.
"""

import argparse
import csv
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ttnn

SOURCE_ERROR = 2.0**-10
"""The matrix unit's source registers cut a value to 11 bits."""
CUT_ERROR = 2.0**-7
"""Values in a 16-bit DST, and the results of reductions, are cut to 8 bits."""
PRODUCT_ERRORS = {"LoFi": 2.0**-4 + 2.0**-6, "HiFi2": 2.0**-6 + 2.0**-9, "HiFi3": 2.0**-8, "HiFi4": 2.0**-9}
"""A first pass multiplies 5 bits of one side by 7 of the other. Later passes take 5 more, and 4 more."""
ROUNDING_ERRORS = {"f32": 2.0**-23, "bf16": 2.0**-8, "bfp8": 2.0**-6, "bfp4": 2.0**-2, "f16": 2.0**-11, "fp8": 2.0**-4}
FUNCTION_ERRORS = {"accurate": 2.0**-7, "fast": 2.0**-4}
"""What the vector unit's functions are allowed: a unit in the last place of bf16, or 4 bits."""
FAST_GELU_ERROR = 0.024
"""Absolute. The first of its six straight pieces is this far from the curve at 0.25."""
INTEGERS = {"i8": np.int8, "u8": np.uint8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
MARGIN = 4
"""The tolerance, as a multiple of what the disturbances change."""
JUMPED = 0.02
"""Of the results of a kernel that compares or rounds, this part may fall on the other side of a jump."""

TRACED, TRACE_BYTES = 20, 64 << 20
"""How many launches a trace holds when they are timed, and the room that is kept for it."""

CASES: list["Case"] = []
JUMPS: list[str] = []
"""The kernels' functions that are not continuous."""
_EXPECTED: dict[tuple[str, int], tuple[list["Expected"], list[str]]] = {}


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    limit: int = 0
    """If it holds indices, they are drawn below this."""
    is_owned: bool = False


class Case(NamedTuple):
    """One call to check. Lengths that vary have a case for each of their plans."""

    label: str
    entry: int
    """Its place in `op.ENTRIES`."""
    arguments: dict[str, Any]
    """For each, an `Input` or a value."""
    reference: Callable[..., Any]


class Exact:
    """Arithmetic on blocks, which have one dimension for each axis of their kernel: 1 long where they lack it."""

    def cut(self, values: Any, relative: float) -> Any:
        return values

    def round(self, values: Any, relative: float) -> Any:
        return values

    def shift(self, values: Any, absolute: float) -> Any:
        return values

    def dot(self, left: Any, right: Any, over: tuple[int, ...], product: float, held: float) -> Any:
        shape = np.broadcast_shapes(left.shape, right.shape)
        sides = [[d for d in range(len(shape)) if side.shape[d] > 1] for side in (left, right)]
        kept = [d for d in range(len(shape)) if shape[d] > 1 and d not in over]
        total = np.einsum(self.cut(left, product).squeeze(), sides[0], right.squeeze(), sides[1], kept, optimize=True)
        additions = math.prod(shape[d] for d in over) / 16
        return self.round(total.reshape([n if d in kept else 1 for d, n in enumerate(shape)]), held * additions**0.5)

    def stored(self, values: Any, dtype: str) -> Any:
        if dtype not in ROUNDING_ERRORS:
            return whole(values, dtype)
        # In bfp8 and bfp4, neighbours share the exponent of the largest.
        size = np.max(np.abs(values)) if dtype.startswith("bfp") else 0.0
        return self.round(values + size, ROUNDING_ERRORS[dtype]) - size


class Disturbed(Exact):
    """The device cuts values towards zero. Those errors may add up, or cancel, so some runs turn them at random."""

    def __init__(self, seed: int) -> None:
        self.random, self.turns = np.random.default_rng(seed), (-1,) if seed == 0 else (-1, 1)

    def cut(self, values: Any, relative: float) -> Any:
        return values * (1 + relative * self.random.choice(self.turns) * self.random.random(np.shape(values)))

    def round(self, values: Any, relative: float) -> Any:
        return values * (1 + relative * self.random.uniform(-1, 1, np.shape(values)))

    def shift(self, values: Any, absolute: float) -> Any:
        """A table of straight pieces errs mostly one way."""
        return values + absolute * self.random.choice(self.turns) * self.random.random(np.shape(values))


def blocks(extent: int, size: int, dimension: int, rank: int) -> list[Any]:
    shape = [-1 if each == dimension else 1 for each in range(rank)]
    return [np.arange(start, min(start + size, extent)).reshape(shape) for start in range(0, extent, size)]


def whole(values: Any, dtype: str) -> Any:
    """As an integer type holds them. Here truths are 0 and 1."""
    if dtype == "bool":
        return 1 * (np.asarray(values) != 0)
    return np.nan_to_num(values).astype(np.int64).astype(INTEGERS[dtype]).astype(np.int64)


def look_up(table: Any, offsets: Any) -> Any:
    is_inside = (offsets >= 0) & (offsets < table.size)
    return np.where(is_inside, table.reshape(-1)[offsets * is_inside].astype(np.int64), 1 << 40)


def _lanes(tensor: Any, index: Sequence[Any], valid: Any, values: Any = 0) -> tuple[tuple[Any, ...], Any, Any]:
    """The indices and the values of the valid lanes, and which those are. An index may not count from the end."""
    valid, values, *index = np.broadcast_arrays(np.asarray(valid) != 0, values, *index)
    if any((at[valid] < 0).any() for at in index):
        raise IndexError(f"an index into a tensor of shape {tensor.shape} is negative")
    return (np.zeros(valid.sum(), int), *(at[valid] for at in index)), values[valid], valid


def load(tensor: Any, index: Sequence[Any], valid: Any, fill: float) -> Any:
    places, _, valid = _lanes(tensor, index, valid)
    block = np.full(valid.shape, fill, tensor.dtype)
    block[valid] = tensor[None][places]
    return block


def store(tensor: Any, index: Sequence[Any], valid: Any, values: Any, combine: Any = None) -> None:
    places, values, _ = _lanes(tensor, index, valid, values)
    if combine:
        combine.at(tensor[None], places, values)
    else:
        tensor[None][places] = values


def view(tensor: Any, shape: tuple[int, ...], start: int, steps: Sequence[int]) -> Any:
    return np.lib.stride_tricks.as_strided(tensor.reshape(-1)[start:], shape, [step * 8 for step in steps])


def exchange(
    device: Any, kind: str, shards: Any, dimension: int, scattered: int | None, gathered: int | None, dtype: str
) -> Any:
    """A collective. The first dimensions of `shards` are the mesh's, and its last four each chip's."""
    line = np.moveaxis(shards, dimension, 0)
    chips = len(line)
    pieces = [[each] * chips if scattered is None else np.split(each, chips, scattered - 4) for each in line]
    if kind == "slice":
        results = [pieces[chip][chip] for chip in range(chips)]
    elif gathered is not None:
        results = [np.concatenate(received, gathered - 4) for received in zip(*pieces, strict=True)]
    else:
        error = CUT_ERROR if dtype != "f32" else SOURCE_ERROR
        results = [reduce(lambda a, b: device.cut(a + b, error), received) for received in zip(*pieces, strict=True)]
    return np.stack(results, dimension)


def erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[float])(x)


class Expected(NamedTuple):
    values: Any
    tolerance: Any

    @staticmethod
    def of(exact: Any, *disturbed: Any) -> "Expected":
        """A few runs may leave an element unmoved by chance, so it is also allowed what its row and its size are."""
        sizes = _finite(np.abs(exact))
        moved = np.max([_finite(np.abs(each - exact)) for each in disturbed], axis=0)
        in_row = np.sqrt(np.mean(np.atleast_1d(moved) ** 2, -1, keepdims=True))
        for_size = sizes * np.median(_finite(moved / sizes))
        return Expected(exact, MARGIN * np.maximum(moved, np.maximum(in_row, for_size)) + 2.0**-126)

    def worst(self, computed: Any, excused: float = 0.0) -> float:
        """The largest error, as a part of its tolerance."""
        same = (computed == self.values) | (np.isnan(computed) & np.isnan(self.values))
        shares = np.where(same, 0.0, np.abs(computed - self.values) / self.tolerance)
        return float(np.quantile(np.where(np.isnan(shares), np.inf, shares), 1 - excused, method="higher"))


def expect(reference: Callable[..., Any], inputs: Sequence[Any]) -> tuple[list[Expected], list[str]]:
    """What is returned and then what is written in place, and the names of all those."""
    runs = []
    for arithmetic in (Exact(), Disturbed(0), Disturbed(1), Disturbed(2)):
        returned, written = reference(arithmetic, *(each.copy() for each in inputs))
        runs.append([values for _, values in (*returned, *written)])
    expected = [Expected.of(*versions) for versions in zip(*runs, strict=True)]
    return expected, [name for name, _ in (*returned, *written)]


def _finite(values: Any) -> Any:
    return np.where(np.isfinite(values), values, 0.0)


def _computable(values: Any) -> Any:
    return values.astype(np.int64 if values.dtype.kind in "iub" else np.float64)


def _drawn(wanted: Input, random: Any) -> Any:
    size = math.prod(wanted.shape)
    if wanted.limit >= size:  # A scatter's indices must not repeat.
        return random.choice(wanted.limit, wanted.shape, replace=False)
    if wanted.limit or wanted.dtype == "bool":
        return random.integers(0, wanted.limit or 2, wanted.shape)
    if wanted.dtype in INTEGERS:
        return random.integers(0 if wanted.dtype == "u8" else -8, 8, wanted.shape)
    return random.standard_normal(wanted.shape)


def _upload(op: Any, case: Case, device: Any, random: Any) -> dict[str, Any]:
    """A model's own weights, the integers that it was compiled with, and noise for every other tensor."""
    arguments: dict[str, Any] = case.arguments | op.load_weights(device)
    examples = op.read_tensors(op.HERE / "examples.safetensors")
    for name, value in arguments.items():
        if isinstance(value, Input):
            values = examples[name] if name in examples else _drawn(value, random)
            # Padding may hold anything. In a block float, NaN would spoil the exponent that it shares.
            arguments[name] = op.upload(name, values, device, math.nan if value.dtype in ("bf16", "f32") else 0.0)
    return arguments


def _block_floats(pages: Any, bits: int) -> Any:
    """Each page has 64 exponents, and then the signs and mantissas that share them."""
    exponents, codes = pages[:, :64].astype(float), pages[:, 64:].astype(int)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(pages), -1)
    sign_bit = 1 << (bits - 1)
    # A mantissa's highest bit stands for 2 ** (exponent - 127), and it has bits - 2 below that.
    last_places = np.repeat(2 ** (exponents - 127 - (bits - 2)), 16, axis=1)
    magnitudes = (codes % sign_bit) * last_places
    return np.where(codes >= sign_bit, -magnitudes, magnitudes)


def _from_pages(op: Any, name: str, wanted: Input, words: Any) -> Any:
    """The values of a weight, or of state, on every chip."""
    shards = [_shard_from_pages(op, name, wanted, each) for each in op._on_each_chip(words)]
    return np.reshape(shards, (*op.CHIPS.sizes, *wanted.shape))


def _shard_from_pages(op: Any, name: str, wanted: Input, words: Any) -> Any:
    held = op.TENSORS[name][1]
    if held in (ttnn.bfloat8_b, ttnn.bfloat4_b):
        pages = _block_floats(words.view(np.uint8), 8 if held == ttnn.bfloat8_b else 4)
        pages = pages != 0 if wanted.dtype == "bool" else pages
    elif held == ttnn.bfloat16:
        pages = (words.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        kinds = {ttnn.float32: np.float32, ttnn.int32: np.int32, ttnn.int8: np.int8, ttnn.uint8: np.uint8}
        pages = words.view(op._float_type(name) if name in op.AS_BITS else kinds[held])
    rows, columns = (1, 1, *wanted.shape)[-2:]
    if name not in op.IN_ROWS:
        faces = pages.reshape(-1, -(-columns // 32), 2, 2, 16, 16).transpose(0, 2, 4, 1, 3, 5)
        pages = faces.reshape(-1, -(-rows // 32) * 32, -(-columns // 32) * 32)[:, :rows]
    return _computable(pages[..., :columns].reshape(wanted.shape))


def holds_values(op: Any, device: Any) -> bool:
    """A mock card gives zeros for everything, and zeros pass the check of many kernels."""
    ones = ttnn.Tensor([1.0] * 1024, [32, 32], ttnn.bfloat16, ttnn.TILE_LAYOUT)
    on_device = op.CHIPS.on_host([ones for _ in np.ndindex(op.CHIPS.sizes)]).to(device)
    return bool((op.download_shards(on_device) == 1).all())


def _as_list(returned: Any) -> list[Any]:
    if returned is None:
        return []
    return list(returned) if isinstance(returned, tuple) else [returned]


def check(op: Any, case: Case, device: Any, seed: int) -> tuple[float, dict[str, Any], float]:
    """The worst error, the tensors by name, and the seconds that a first call took."""
    arguments, pages = _upload(op, case, device, np.random.default_rng(seed)), op.first_pages()

    def values_of(name: str, tensor: Any) -> Any:
        if name in pages:
            words = op.download_shards(tensor).astype(np.uint32).reshape(*op.CHIPS.sizes, *op.PAGES[name])
            return _from_pages(op, name, case.arguments[name], words)
        return _computable(op.download_shards(tensor, name))

    inputs = {
        name: _from_pages(op, name, value, pages[name]) if value.is_owned else values_of(name, arguments[name])
        for name, value in case.arguments.items()
        if isinstance(value, Input)
    }
    start = time.perf_counter()
    returned = op.ENTRIES[case.entry](*arguments.values())
    ttnn.synchronize_device(device)
    seconds = time.perf_counter() - start
    results = _as_list(returned)
    with np.errstate(all="ignore"):
        if (case.label, seed) not in _EXPECTED:
            _EXPECTED[case.label, seed] = expect(case.reference, list(inputs.values()))
        expected, names = _EXPECTED[case.label, seed]
        results += [arguments[name] for name in names[len(results) :]]
        computed = [values_of(name, tensor) for tensor, name in zip(results, names, strict=True)]
        excused = JUMPED if JUMPS else 0.0
        worst = max(
            wanted.worst(array.reshape(wanted.values.shape), excused)
            for wanted, array in zip(expected, computed, strict=True)
        )
    given = {name: op.CHIPS.joined(name, values) for name, values in inputs.items() if name not in pages}
    for number, (name, values) in enumerate(zip(names, computed, strict=True)):
        given[f"out{number}"] = values if name in pages else op.CHIPS.joined(name, values)
    return worst, given, seconds


def _time(op: Any, case: Case, device: Any, repeats: int) -> float:
    arguments = _upload(op, case, device, np.random.default_rng(0))
    start = time.perf_counter()
    for _ in range(repeats):
        op.ENTRIES[case.entry](*arguments.values())
    ttnn.synchronize_device(device)
    return (time.perf_counter() - start) / repeats


def _time_in_trace(launch: Callable[[], None], device: Any) -> float:
    """The seconds from one launch's start to the next one's. What the host adds is the same for 1 replay as for 11."""
    trace, seconds = ttnn.begin_trace_capture(device), dict[int, float]()
    for _ in range(TRACED):
        launch()
    ttnn.end_trace_capture(device, trace)
    for replays in (1, 11) * 3:
        start = time.perf_counter()
        for _ in range(replays):
            ttnn.execute_trace(device, trace, blocking=False)
        ttnn.synchronize_device(device)
        seconds[replays] = min(seconds.get(replays, math.inf), time.perf_counter() - start)
    ttnn.release_trace(device, trace)
    return float(seconds[11] - seconds[1]) / (10 * TRACED)


def record(op: Any, device: Any, table: Path) -> None:
    """Adds to a table, for `meshfold calibrate`, the time of each plan whose work does not depend on its data."""
    launch, seconds = op._launch, dict[str, float]()

    def launch_and_time(number: int, tensors: Sequence[Any], *lengths: int) -> None:
        launch(number, tensors, *lengths)
        plan = op.LAUNCHES[number][0]
        if plan.folder not in seconds and not lengths and not plan.complaints:
            seconds[plan.folder] = _time_in_trace(lambda: launch(number, tensors), device)

    op._launch = launch_and_time
    for _ in range(math.lcm(*map(len, op.LAUNCHES))):
        for case in CASES:
            _time(op, case, device, repeats=1)
        for plans in op.LAUNCHES:
            plans.append(plans.pop(0))
    op._launch = launch
    rows = [] if table.exists() else [("program_file", "time_us")]
    for folder, each in seconds.items():
        rows.append((os.path.relpath(op.HERE / folder / "program.mlir", table.resolve().parent), f"{each * 1e6:.4f}"))
    with table.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    print(f"recorded {len(seconds)} times in {table}")


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Checks op.py against NumPy, and times it.")
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=20, help="timed calls; with 0, the checked call is timed")
    parser.add_argument("--save", metavar="FILE.npz", help="keep the last inputs, and their results as out0, out1, ...")
    parser.add_argument("--record", type=Path, metavar="TABLE.csv", help="add the launches' times, to calibrate on")
    return parser.parse_args(arguments)


def _rank(op: Any, plans: list[Any], device: Any, options: argparse.Namespace) -> tuple[bool, dict[str, Any]]:
    """Tries each of a launch's plans, and sorts them by time. Gives whether all match, and the last call's tensors."""
    times, all_match = dict[str, float](), True
    for plan in sorted(plans, key=lambda plan: plan.simulated_cycles):
        plans.insert(0, plans.pop(plans.index(plan)))  # The first is the one in use.
        times[plan.folder] = 0.0
        for case in CASES:
            worst, arrays, seconds = check(op, case, device, options.seed)
            seconds = _time(op, case, device, options.repeats) if options.repeats else seconds
            verdict = "matches" if worst <= 1 else "MISMATCH"
            label = plan.folder if len(plans) > 1 else case.label
            print(f"{label}: {verdict}, at {worst:.3g} of the tolerance; measured {seconds * 1e6:,.1f} us")
            times[plan.folder] += seconds if worst <= 1 else math.inf
            all_match &= worst <= 1
    plans.sort(key=lambda plan: times[plan.folder])
    return all_match, arrays


def main(op: Any, arguments: Sequence[str] | None = None) -> int:
    options = _options(arguments)
    room = {"trace_region_size": TRACE_BYTES} if options.record else {}
    device, failed = op.open_device(options.device, **room), False
    try:
        if not holds_values(op, device):
            for case in CASES:
                _time(op, case, device, repeats=1)
            print(f"{op.ENTRY.__name__}: launched, but NOT CHECKED, as the device does not keep what is written to it")
            return int("TT_METAL_MOCK_CLUSTER_DESC_PATH" not in os.environ)  # Only a mock is meant to be like that.
        for plans in [plans for plans in op.LAUNCHES if len(plans) > 1] or op.LAUNCHES[:1]:
            all_match, arrays = _rank(op, plans, device, options)
            failed |= not all_match
        if options.record and not failed:
            record(op, device, options.record)
    finally:
        ttnn.close_device(device)
    if options.save:
        np.savez(options.save, **arrays)
    if not failed and any(len(plans) > 1 for plans in op.LAUNCHES):
        fastest = [plans[0].folder for plans in op.LAUNCHES]
        op.FASTEST.write_text(json.dumps({"fastest": fastest, "plans": op.fingerprint()}, indent=2))
        print(f"keeping {', '.join(fastest)}")
    return int(failed)
