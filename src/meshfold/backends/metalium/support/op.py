"""A function of ttnn tensors, written by meshfold. It is at the end of this file, and needs only ttnn.

`python op.py` checks it on the card against NumPy, prints its time, and exits with 1 on a mismatch.
If there are several plans it times each, and from then on this file uses the fastest.

To call it, see `open_device`, `upload`, `load_weights` and `download`. `Trace` repeats a call without the host.
"""

import hashlib
import inspect
import json
import sys  # noqa: F401
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ttnn

HERE = Path(__file__).resolve().parent
FASTEST, WEIGHTS = HERE / "fastest.json", HERE / "weights.safetensors"
_EDGE = 32
"""Of a tile."""
_RECORD_WORDS = 16
"""Of the tensor for complaints. The first two are used."""


# ---- The terms in which the end of this file describes its plans ----


class Kernel(NamedTuple):
    file: str
    processor: str
    """'compute', or the data mover that has 'noc0' or 'noc1'."""
    cores: list[tuple[int, int, int, int]]
    """Rectangles: left, top, right and bottom."""
    tensors: tuple[int, ...]
    """Which of the launch's tensors it reads or writes."""


class Shards(NamedTuple):
    shape: tuple[int, int]
    grid: tuple[int, int]
    """The cores or the banks to which they are dealt, row by row."""
    in_dram: bool = False


INTERLEAVED_IN_L1 = Shards((_EDGE, _EDGE), (0, 0))


class Plan(NamedTuple):
    folder: str
    simulated_cycles: int
    grid: tuple[int, int]
    cores: list[tuple[int, int, int, int]]
    """The rectangles within that which it takes."""
    addressed: tuple[int, int]
    """The columns and rows of cores whose coordinates its kernels need."""
    kernels: list[Kernel]
    buffers: list[tuple[Any, int, int]]
    """For each circular buffer, its type, the bytes of a page, and its pages."""
    semaphores: list[int]
    """Their first values."""
    fidelity: Any
    accumulates_in_f32: bool
    reserved: int
    """The bytes of each core's L1 that the plan leaves to others."""
    alignment: int
    """Of reads from DRAM, on the chip that it is for."""
    complaints: list[str]
    """What its movers may report, by number."""


class Arena:
    """The top of every core's L1, where temporaries lie. ttnn would place them in its own order, and leave gaps."""

    def __init__(self, cores: int, device: Any) -> None:
        self.device, self.banks = device, ttnn.get_memory_view(device, ttnn.BufferType.L1).num_banks
        if self.banks < cores:
            raise ValueError(f"this keeps tensors in {cores} cores, and the device has {self.banks}. {_advice(device)}")
        self.tensor: Any = None
        self.top = 0

    def resize(self, nbytes: int) -> None:
        """Gives the rest to the next launch's buffers. ttnn allocates from the top, and leaves the contents alone."""
        if self.tensor is not None:
            ttnn.deallocate(self.tensor)
        if not nbytes:
            self.tensor, self.top = None, 0
            return
        shape, place = ttnn.Shape([self.banks, nbytes // 2]), ttnn.L1_MEMORY_CONFIG
        self.tensor = ttnn.allocate_tensor_on_device(shape, ttnn.bfloat16, ttnn.ROW_MAJOR_LAYOUT, self.device, place)
        top = self.tensor.buffer_address() + nbytes
        if self.top not in (0, top):
            raise ValueError("the tensors in L1 leave a gap above this one's temporaries. Move them to DRAM.")
        self.top = top


class Resident(NamedTuple):
    arena: Arena
    depth: int
    """How far below the arena's top it starts."""


class OneChip:
    """In place of a mesh, which a file that was planned for several chips has further down."""

    sizes: tuple[int, ...] = ()

    def open(self, number: int, **options: Any) -> Any:
        return ttnn.open_device(device_id=number, **options)

    def expect(self, device: Any) -> None:
        pass

    def on_host(self, shards: Sequence[Any]) -> Any:
        return shards[0]

    def apart(self, tensor: Any) -> list[Any]:
        return [tensor.cpu()]

    def shard_shape(self, name: str, whole: Sequence[int]) -> tuple[int, ...]:
        return tuple(whole)

    def cut(self, name: str, values: Any) -> list[Any]:
        return [values]

    def joined(self, name: str, shards: Any) -> Any:
        return shards


# ---- The tables that the end of this file fills in ----

CHIPS: Any = OneChip()
TENSORS: dict[str, tuple[tuple[int, ...], Any]] = {}
"""The shape, or the largest, and the type of each tensor argument. On a mesh, that is one chip's shard."""
IN_ROWS: set[str] = set()
"""The tensors in `ttnn.ROW_MAJOR_LAYOUT`. All others are in tiles."""
SHARDS: dict[str, Shards] = {}
"""The tensors that are not interleaved in DRAM."""
AS_BITS: dict[str, str] = {}
"""The tensors of floats that ttnn lacks, whose bits it holds as unsigned integers."""
PAGES: dict[str, tuple[int, int]] = {}
"""For each weight, its pages and their words. `load_weights` gives it as just those, so nothing is converted."""
ZEROS: set[str] = set()
"""The state that starts as zeros, and is not in the file of weights."""
LAUNCHES: list[list[Plan]] = []
"""The plans of each launch. The first is the one in use."""
SOURCES: dict[str, tuple[int, str]] = {}
"""For each plan's folder, when this file was written, and a digest of the kernels."""
_PROGRAMS: dict[Any, tuple[Any, list[list[int]]]] = {}
"""The descriptor of the plans that have run together, and for each where the device's cores are."""
_RECORDS: dict[int, Any] = {}
"""For each device, the tensor in which its movers leave a complaint's number and their launch's."""
_NAMES: dict[int, str] = {}
"""For each address, the tensor that this file last put there."""
_STORED_TYPES = {"BF16": "uint16", "F16": "float16", "F32": "float32", "I8": "int8", "U8": "uint8", "BOOL": "bool"}
_STORED_TYPES |= {"I16": "int16", "I32": "int32", "I64": "int64"}


# ---- Which plans and sources are in use ----


def note_sources() -> None:
    """ttnn knows a kernel by its path and its defines, not by its text. So the text's digest is one of the defines."""
    for folder in {"shared", *(plan.folder for plans in LAUNCHES for plan in plans)}:
        files = sorted([*(HERE / folder).glob("*.cpp"), *(HERE / "shared").glob("*.h")])
        SOURCES[folder] = _written(), hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def _written() -> int:
    return Path(__file__).stat().st_mtime_ns


def recall_fastest() -> None:
    """A record counts only for the very plans that it was measured on."""
    if FASTEST.exists():
        record = json.loads(FASTEST.read_text())
        if record["plans"] == fingerprint():
            for plans, folder in zip(LAUNCHES, record["fastest"], strict=True):
                plans.sort(key=lambda plan: plan.folder != folder)


def fingerprint() -> list[str]:
    return sorted(f"{plan.folder} {plan.simulated_cycles}" for plans in LAUNCHES for plan in plans)


# ---- Tensors, to the device and back ----


def open_device(number: int = 0, **options: Any) -> Any:
    """The chip, or the mesh of chips, that this was planned for. The options are ttnn's."""
    return CHIPS.open(number, **options)


def memory_config(name: str) -> Any:
    """Where the plans have a tensor. One that they have interleaved may lie elsewhere, if their buffers still fit."""
    shards = SHARDS.get(name)
    if not shards:
        return ttnn.DRAM_MEMORY_CONFIG
    if shards is INTERLEAVED_IN_L1:
        return ttnn.L1_MEMORY_CONFIG
    return _sharded(shards, shards.shape)


def _sharded(shards: Shards, shape: tuple[int, ...]) -> Any:
    memory = ttnn.BufferType.DRAM if shards.in_dram else ttnn.BufferType.L1
    holders = _cores([(0, 0, shards.grid[0] - 1, shards.grid[1] - 1)])
    return ttnn.MemoryConfig(memory, ttnn.NdShardSpec(ttnn.Shape(shape), holders))


def _as_pages(name: str) -> tuple[tuple[int, ...], Any]:
    """The shape and the place of a weight's words. If it is sharded, its tiles keep their rows and columns."""
    (pages, words), shards = PAGES[name], SHARDS.get(name)
    if not shards or shards is INTERLEAVED_IN_L1:
        return (pages, words), memory_config(name)
    down, across = _in_tiles(TENSORS[name][0])
    shape = pages // (down * across), down, across, words
    return shape, _sharded(shards, (1, shards.shape[0] // _EDGE, shards.shape[1] // _EDGE, words))


def _in_tiles(shape: Sequence[int]) -> list[int]:
    """How many tiles there are down and across each of a tensor's matrices."""
    return [-(-side // _EDGE) for side in (1, 1, *shape)[-2:]]


def layout(name: str) -> Any:
    return ttnn.ROW_MAJOR_LAYOUT if name in IN_ROWS else ttnn.TILE_LAYOUT


def upload(name: str, values: Any, device: Any, padding: float = 0.0) -> Any:
    """A NumPy array as one of the tensor arguments."""
    return _named(name, ttnn.Tensor(_on_host(name, values, padding).to(device, memory_config(name))))


def write(name: str, values: Any, tensor: Any) -> None:
    """Gives new contents to an argument that is on the device already, as a trace needs."""
    ttnn.copy_host_to_device_tensor(_on_host(name, values, 0.0), tensor)


def _on_host(name: str, values: Any, padding: float) -> Any:
    return CHIPS.on_host([_shard_on_host(name, shard, padding) for shard in CHIPS.cut(name, values)])


def _shard_on_host(name: str, values: Any, padding: float) -> Any:
    dtype, values = TENSORS[name][1], np.asarray(values)
    integers = {ttnn.int32: "int32", ttnn.int8: "int8", ttnn.uint8: "uint8", ttnn.uint16: "uint16"}
    if name in AS_BITS:
        held = values.astype(_float_type(name)).view(integers[dtype])
    else:
        held = values.astype(integers.get(dtype, "float32"))
        if dtype in integers and (held != values).any():
            raise ValueError(
                f"{name} has the value {values[held != values].flat[0]}, and the device holds it as {dtype}."
            )
    held = np.require(held, requirements=["C", "W"])
    return ttnn.Tensor(held, dtype, None, layout(name), pad_value=float(padding), preserve_nan_values=True)


def download(tensor: Any, name: str = "") -> Any:
    """A whole tensor as a NumPy array. `name` is needed only for one that came from elsewhere."""
    name = name or (_NAMES.get(tensor.buffer_address(), "") if tensor.device() else "")
    return CHIPS.joined(name, download_shards(tensor, name))


def download_shards(tensor: Any, name: str = "") -> Any:
    """What each chip has. The array's first dimensions are the mesh's, if there is one."""
    values = np.array([shard.to_list() for shard in CHIPS.apart(tensor)]).reshape((*CHIPS.sizes, *tensor.shape))
    if name in AS_BITS and tensor.dtype in (ttnn.uint8, ttnn.uint16):
        return values.astype(f"uint{8 * _float_type(name).itemsize}").view(_float_type(name))
    return values


def _named(name: str, tensor: Any) -> Any:
    _NAMES[tensor.buffer_address()] = name
    return tensor


def _float_type(name: str) -> Any:
    import ml_dtypes  # noqa: F401  (ttnn depends on it, and it teaches NumPy fp8)

    return np.dtype(AS_BITS[name])


# ---- Weights ----


def read_tensors(path: Path) -> dict[str, Any]:
    """The arrays of a safetensors file, which stay on disk until they are used. bf16 is given as its bits."""
    if not path.exists():
        return {}
    content = np.memmap(path, np.uint8, "c")
    start = 8 + int(content[:8].view("<u8")[0])
    arrays = {}
    for name, entry in json.loads(content[8:start].tobytes()).items():
        first, end = entry["data_offsets"]
        arrays[name] = content[start + first : start + end].view(_STORED_TYPES[entry["dtype"]]).reshape(entry["shape"])
    return arrays


def first_pages() -> dict[str, Any]:
    """The words of each weight, and of the state as it starts. On a mesh, those of every chip."""
    pages = read_tensors(WEIGHTS) | {name: np.zeros(PAGES[name], "uint32") for name in ZEROS}
    if missing := [name for name in PAGES if name not in pages]:
        raise FileNotFoundError(f"{WEIGHTS} is missing, or lacks {missing[0]}. Emit the model again.")
    return {name: np.asarray(pages[name]).view("uint32") for name in PAGES}


def _on_each_chip(words: Any) -> list[Any]:
    """The file has a shard only once, however many chips hold it."""
    held = words.shape[:-2]
    if not held:
        return [words for _ in np.ndindex(CHIPS.sizes)]
    last = np.subtract(held, 1)
    return [words[tuple(np.minimum(position, last))] for position in np.ndindex(CHIPS.sizes)]


def load_weights(device: Any) -> dict[str, Any]:
    """The arguments that are a model's weights and state, by name. Load them once, and pass them to every call."""
    weights = {}
    for name, words in first_pages().items():
        shape, place = _as_pages(name)
        shards = [ttnn.Tensor(x.reshape(shape), ttnn.uint32, None, ttnn.ROW_MAJOR_LAYOUT) for x in _on_each_chip(words)]
        weights[name] = CHIPS.on_host(shards).to(device, place)
    return weights


# ---- Traces, and what the movers report ----


class Trace:
    """One call, recorded so that the device can repeat it without the host.

    It keeps its tensors: `write` new inputs into them, call `replay`, and `download` what that returns.
    Where this file has several functions, give the one to call before its arguments.
    The device must have been opened with a `trace_region_size`.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        entry = ENTRY  # type: ignore[name-defined]  # noqa: F821
        if arguments and inspect.isfunction(arguments[0]):
            entry, arguments = arguments[0], arguments[1:]
        self.arguments, self.keywords = arguments, keywords
        self.device = next(each for each in (*arguments, *keywords.values()) if hasattr(each, "device")).device()
        entry(*arguments, **keywords)  # Kernels cannot be built in a trace.
        self.number = ttnn.begin_trace_capture(self.device)
        try:
            self.results = entry(*arguments, **keywords)
        finally:
            ttnn.end_trace_capture(self.device, self.number)

    def replay(self, blocking: bool = True) -> Any:
        """Without `blocking`, call `raise_complaints` before trusting the results."""
        ttnn.execute_trace(self.device, self.number, blocking=blocking)
        if blocking:
            raise_complaints(self.device)
        return self.results

    def release(self) -> None:
        ttnn.release_trace(self.device, self.number)


def raise_complaints(device: Any) -> None:
    """Waits for the device, and raises if a mover has skipped an access since this was last called."""
    if device.id() not in _RECORDS or ttnn.is_trace_capture_active(device):
        return
    of_each_chip = download_shards(_RECORDS[device.id()]).reshape(-1, _RECORD_WORDS)
    complaint, launch = max(of_each_chip[:, :2].tolist())
    if complaint:
        ttnn.copy_host_to_device_tensor(_blank_record(), _RECORDS[device.id()])
        raise IndexError(f"launch {launch}, {LAUNCHES[launch][0].complaints[complaint - 1]}.")


def _blank_record() -> Any:
    blank = ttnn.Tensor(np.zeros(_RECORD_WORDS, "uint32"), ttnn.uint32, None, ttnn.ROW_MAJOR_LAYOUT)
    return CHIPS.on_host([blank for _ in np.ndindex(CHIPS.sizes)])


def _record(device: Any) -> Any:
    if device.id() not in _RECORDS:
        _RECORDS[device.id()] = _blank_record().to(device, ttnn.DRAM_MEMORY_CONFIG)
    return _RECORDS[device.id()]


# ---- What an entry point checks and makes before it launches ----


def _as_planned(name: str, tensor: Any, shape_in_call: tuple[int, ...] = ()) -> Any:
    """The tensor, or a copy of it in the shards that the kernels count on."""
    shape, dtype = shape_in_call or TENSORS[name][0], TENSORS[name][1]
    given = tuple(tensor.shape), tensor.dtype
    is_pages = name in PAGES and given == (_as_pages(name)[0], ttnn.uint32)
    if given != (shape, dtype) and not is_pages:
        raise ValueError(f"{name} is {given[0]} {given[1]}, but this was planned for {shape} {dtype}.")
    if not tensor.device():
        raise ValueError(f"{name} must be on the device. Use op.upload.")
    if is_pages or name in IN_ROWS:
        place = _as_pages(name)[1] if is_pages else memory_config(name)
        if tensor.layout != ttnn.ROW_MAJOR_LAYOUT or not _lies_as(tensor.memory_config(), place):
            raise ValueError(f"{name} must be in ttnn.ROW_MAJOR_LAYOUT, and lie as op.memory_config({name!r}) says.")
        return tensor
    if tensor.layout != ttnn.TILE_LAYOUT or list(tensor.tile.tile_shape) != [_EDGE, _EDGE]:
        raise ValueError(f"{name} must be on the device, in ttnn.TILE_LAYOUT with tiles of 32x32.")
    padded, least = tuple(tensor.padded_shape)[-2:], tuple(tiles * _EDGE for tiles in _in_tiles(shape))
    if padded != least:
        raise ValueError(f"{name} is padded to {padded}, but this was planned for {least}.")
    where, planned = tensor.memory_config(), memory_config(name)
    if _lies_as(where, planned):
        return tensor
    warnings.warn(f"{name} does not lie as op.memory_config({name!r}) says, so the time will differ.", stacklevel=3)
    return ttnn.to_memory_config(tensor, planned) if planned.is_sharded() else tensor


def _written_back(written: Any, given: Any) -> Any:
    if written is not given:
        ttnn.copy(written, given)
    return given


def _lies_as(where: Any, planned: Any) -> bool:
    if (where.buffer_type, where.is_sharded()) != (planned.buffer_type, planned.is_sharded()):
        return False
    if not planned.is_sharded():
        return True
    given, wanted = where.nd_shard_spec, planned.nd_shard_spec
    if given is None or given.orientation != wanted.orientation:
        return False
    shapes = [(1, 1, *spec.shard_shape)[-3:] for spec in (given, wanted)]
    return shapes[0] == shapes[1] and bool(given.grid == wanted.grid)


def _device_of(*tensors: Any) -> Any:
    device = tensors[0].device()
    if any(tensor.device().id() != device.id() for tensor in tensors):
        raise ValueError("the tensors are on different devices. Put them all on one.")
    CHIPS.expect(device)
    if SOURCES["shared"][0] != _written():
        raise RuntimeError(f"{HERE} was emitted again after it was imported. Use importlib.reload.")
    if IN_ROWS and ttnn.get_dram_alignment() != LAUNCHES[0][0].alignment:  # That is how far apart rows are.
        raise ValueError(f"this was planned for another kind of chip. {_advice(device)}")
    return device


def _length(name: str, tensor: Any, dimension: int, most: int) -> int:
    shape = tuple(tensor.shape)
    if dimension >= len(shape) or not 1 <= shape[dimension] <= most:
        raise ValueError(f"{name} is dimension {dimension} of a tensor of shape {shape}, and must be 1 to {most}.")
    return int(shape[dimension])


def _expect_value(name: str, given: object, planned: object) -> None:
    if given != planned and str(given) != str(planned):  # A value that has no literal is written as its text.
        raise ValueError(f"{name} is {given!r}, but this was planned for {planned!r}.")


def _empty(name: str, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    tensor = ttnn.allocate_tensor_on_device(ttnn.Shape(shape), dtype, layout(name), device, memory_config(name))
    return _named(name, tensor)


def _received(name: str, shape: tuple[int, ...], tensor: Any) -> Any:
    return _named(name, ttnn.reshape(tensor, shape))


def _zeros(name: str, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    """The device clears it. `ttnn.zeros` writes from the host, which a trace cannot hold."""
    tensor = _empty(name, shape, dtype, device)
    columns, rows = max(plans[0].grid for plans in LAUNCHES)
    pages = int(np.prod(tuple(tensor.padded_shape)[:-1])) if name in IN_ROWS else tensor.volume() // _EDGE**2
    sizes = [pages, tensor.buffer_page_size(), columns, rows, tensor.buffer_aligned_page_size()]
    kernel = ttnn.KernelDescriptor(
        kernel_source=str(HERE / "shared/clear.cpp"),
        core_ranges=_cores([(0, 0, columns - 1, rows - 1)]),
        compile_time_args=ttnn.TensorAccessorArgs(tensor).get_compile_time_args(),
        common_runtime_args=[tensor.buffer_address(), *sizes],
        defines=[("MESHFOLD_SOURCES", f"0x{SOURCES['shared'][1]}")],
        config=ttnn.WriterConfigDescriptor(),
    )
    ttnn.generic_op([tensor, tensor], ttnn.ProgramDescriptor(kernels=[kernel], semaphores=[], cbs=[]))
    return tensor


def _advice(device: Any) -> str:
    grid = device.compute_with_storage_grid_size()
    target = "blackhole" if "BLACKHOLE" in str(device.arch()) else "wormhole"
    if CHIPS.sizes:
        return f"Plan again with --set chip.array.shape={grid.x}x{grid.y}."
    if (target, grid.x, grid.y) == ("blackhole", 11, 10):
        return "Plan again with -t blackhole-120."
    return f"Plan again with -t {target} --set chip.array.shape={grid.x}x{grid.y}."


def _expect_room(plans: Sequence[Plan], device: Any) -> None:
    """Circular buffers grow up from the bottom of L1, and tensors down from the top."""
    columns, rows = map(max, zip(*(plan.grid for plan in plans), strict=True))
    grid = device.compute_with_storage_grid_size()
    if columns > grid.x or rows > grid.y:
        raise ValueError(
            f"this plan uses {columns}x{rows} cores, and the device has {grid.x}x{grid.y}. {_advice(device)}"
        )
    view = ttnn.get_memory_view(device, ttnn.BufferType.L1)
    taken = [int(block["address"]) for block in view.block_table if block["allocated"] == "yes"]
    room = min(taken, default=view.total_bytes_per_bank)
    needed = max(sum(page_bytes * pages for _, page_bytes, pages in plan.buffers) for plan in plans)
    if needed > room:
        raise ValueError(
            f"this plan's buffers need {needed:,} bytes of each core's L1, and the tensors there leave {room:,}. "
            "Move them to DRAM, or plan again with --layout NAME=l1 for an argument, or with "
            f"--set core.memory.reserved={plans[0].reserved + view.total_bytes_per_bank - room}."
        )


# ---- Launching ----


def _cores(rectangles: Sequence[tuple[int, int, int, int]]) -> Any:
    corners = [(ttnn.CoreCoord(left, top), ttnn.CoreCoord(right, bottom)) for left, top, right, bottom in rectangles]
    return ttnn.CoreRangeSet([ttnn.CoreRange(*each) for each in corners])


def _config(processor: str, plan: Plan) -> Any:
    if processor != "compute":
        return ttnn.ReaderConfigDescriptor() if processor == "noc0" else ttnn.WriterConfigDescriptor()
    config = ttnn.ComputeConfigDescriptor()
    config.math_fidelity = plan.fidelity
    config.fp32_dest_acc_en = plan.accumulates_in_f32
    config.math_approx_mode = False
    return config


def _launch(number: int, given: Sequence[Any], *lengths: int) -> None:
    _launch_together({number: given}, *lengths)


def _launch_together(launches: dict[int, Sequence[Any]], *lengths: int) -> None:
    """Each on its own cores. The descriptor is built the first time, and then gets only new addresses and lengths."""
    plans = [LAUNCHES[number][0] for number in launches]
    tensors = [[x.arena.tensor if isinstance(x, Resident) else x for x in given] for given in launches.values()]
    layouts = tuple(tuple(tuple(ttnn.TensorAccessorArgs(x).get_compile_time_args()) for x in own) for own in tensors)
    device = tensors[0][0].device()
    key = *map(id, plans), device.id(), layouts
    if key not in _PROGRAMS:
        _expect_room(plans, device)
        _PROGRAMS[key] = _program(plans, layouts), [_coordinates(plan, device) for plan in plans]
    program, coordinates = _PROGRAMS[key]
    place = 0
    for (number, given), plan, lines in zip(launches.items(), plans, coordinates, strict=True):
        addresses = [x.arena.top - x.depth if isinstance(x, Resident) else x.buffer_address() for x in given]
        reporting = [_record(device).buffer_address(), number] if plan.complaints else []
        for _ in plan.kernels:
            program.kernels[place].common_runtime_args = [*addresses, *lines, *lengths, *reporting]
            place += 1
    passed = [tensor for own in tensors for tensor in own]
    try:
        ttnn.generic_op(passed * (2 if len(passed) == 1 else 1), program)  # It wants an input and an output.
    except RuntimeError as error:
        if "too large for kernel config buffer" not in str(error) and "overflows region" not in str(error):
            raise
        folders = " or ".join(plan.folder for plan in plans)
        raise ValueError(f"the code in {folders} is more than a core holds. Split the kernel in two.") from error


def _coordinates(plan: Plan, device: Any) -> list[int]:
    """On the NoC: each column's, and then each row's."""
    columns = [device.worker_core_from_logical_core(ttnn.CoreCoord(x, 0)).x for x in range(plan.addressed[0])]
    return columns + [device.worker_core_from_logical_core(ttnn.CoreCoord(0, y)).y for y in range(plan.addressed[1])]


def _program(plans: Sequence[Plan], layouts: Sequence[Sequence[Sequence[int]]]) -> Any:
    kernels, semaphores, buffers = [], [], []
    for plan, own_layouts in zip(plans, layouts, strict=True):
        kernels += _kernels(plan, own_layouts)
        semaphores += _semaphores(plan)
        buffers += _buffers(plan)
    return ttnn.ProgramDescriptor(kernels=kernels, semaphores=semaphores, cbs=buffers)


def _kernels(plan: Plan, layouts: Sequence[Sequence[int]]) -> list[Any]:
    return [
        ttnn.KernelDescriptor(
            kernel_source=str(HERE / plan.folder / kernel.file),
            core_ranges=_cores(kernel.cores),
            compile_time_args=[word for each in kernel.tensors for word in layouts[each]],
            defines=[("MESHFOLD_SOURCES", f"0x{SOURCES[plan.folder][1]}")],
            config=_config(kernel.processor, plan),
            compiler_include_paths=[HERE / "shared"],
        )
        for kernel in plan.kernels
    ]


def _buffers(plan: Plan) -> list[Any]:
    cores = _cores(plan.cores)
    return [
        ttnn.CBDescriptor(
            total_size=page_bytes * pages,
            core_ranges=cores,
            format_descriptors=[ttnn.CBFormatDescriptor(buffer_index=index, data_format=dtype, page_size=page_bytes)],
        )
        for index, (dtype, page_bytes, pages) in enumerate(plan.buffers)
    ]


def _semaphores(plan: Plan) -> list[Any]:
    cores = _cores(plan.cores)
    return [
        ttnn.SemaphoreDescriptor(id=index, core_ranges=cores, initial_value=value)
        for index, value in enumerate(plan.semaphores)
    ]
