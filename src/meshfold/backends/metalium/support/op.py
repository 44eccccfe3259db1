"""A function of ttnn tensors, written by meshfold. It is at the end of this file, and needs only ttnn.

`python op.py` checks it on the card against NumPy, prints its time, and exits with 1 on a mismatch.
If there are several plans it times each, and from then on this file uses the fastest.
"""

import hashlib
import json
import sys  # noqa: F401
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ttnn

HERE = Path(__file__).resolve().parent
FASTEST, WEIGHTS = HERE / "fastest.json", HERE / "weights.npz"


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
    """The cores to which they are dealt, row by row."""


class Plan(NamedTuple):
    folder: str
    simulated_cycles: int
    grid: tuple[int, int]
    kernels: list[Kernel]
    buffers: list[tuple[Any, int, int]]
    """For each circular buffer, its type, the bytes of a page, and its pages."""
    semaphores: list[int]
    """Their first values."""
    fidelity: Any
    accumulates_in_f32: bool
    shards: dict[str, Shards]
    """The tensors that are not interleaved in DRAM, but lie in L1."""
    reserved: int
    """The bytes of each core's L1 that the plan leaves to others."""


class Resident(NamedTuple):
    """A temporary that is interleaved in L1. ttnn would place it in the order of allocation, and leave gaps."""

    arena: Any
    offset: int


TENSORS: dict[str, tuple[tuple[int, ...], Any]] = {}
"""The shape and the type of each tensor argument."""
LAUNCHES: list[list[Plan]] = []
"""The plans of each launch. The first is the one in use."""
SOURCES: dict[str, tuple[int, str]] = {}
"""For each plan's folder, when this file was written, and a digest of the kernels."""


def note_sources() -> None:
    """ttnn knows a kernel by its path and its defines, not by its text. So the text's digest is one of the defines."""
    for plan in (plan for plans in LAUNCHES for plan in plans):
        files = sorted(path for path in (HERE / plan.folder).iterdir() if path.suffix in (".cpp", ".h"))
        SOURCES[plan.folder] = _written(), hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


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


def memory_config(name: str) -> Any:
    """Where the plans in use have a tensor. An argument may lie elsewhere, if the plan's buffers still fit."""
    shards = next((plans[0].shards[name] for plans in LAUNCHES if name in plans[0].shards), None)
    if not shards:
        return ttnn.DRAM_MEMORY_CONFIG
    if shards.shape == (32, 32):
        return ttnn.L1_MEMORY_CONFIG
    cores = _cores([(0, 0, shards.grid[0] - 1, shards.grid[1] - 1)])
    return ttnn.MemoryConfig(ttnn.BufferType.L1, ttnn.NdShardSpec(ttnn.Shape(shards.shape), cores))


def upload(name: str, values: Any, device: Any, padding: float = 0.0) -> Any:
    """A NumPy array as one of the tensor arguments."""
    flat, dtype = values.astype("float32").ravel().tolist(), TENSORS[name][1]
    return ttnn.Tensor(
        flat, list(values.shape), dtype, ttnn.TILE_LAYOUT, device, memory_config(name), pad_value=padding
    )


def load_weights(device: Any) -> dict[str, Any]:
    """The arguments that are a model's weights, by name."""
    if not WEIGHTS.exists():
        return {}
    import numpy as np

    with np.load(WEIGHTS) as weights:
        return {name: upload(name, weights[name], device) for name in weights if name in TENSORS}


def _expect_tensor(name: str, tensor: Any) -> None:
    shape, dtype = TENSORS[name]
    if tuple(tensor.shape) != shape or tensor.dtype != dtype:
        raise ValueError(f"{name} is {tuple(tensor.shape)} {tensor.dtype}, but this was planned for {shape} {dtype}.")
    if tensor.layout != ttnn.TILE_LAYOUT or list(tensor.tile.tile_shape) != [32, 32] or not tensor.device():
        raise ValueError(f"{name} must be on the device, in ttnn.TILE_LAYOUT with tiles of 32x32.")
    padded, least = tuple(tensor.padded_shape)[-2:], tuple(-(-side // 32) * 32 for side in (1, 1, *shape)[-2:])
    if padded != least:
        raise ValueError(f"{name} is padded to {padded}, but this was planned for {least}.")


def _expect_value(name: str, given: object, planned: object) -> None:
    if given != planned and str(given) != str(planned):  # A value that has no literal is written as its text.
        raise ValueError(f"{name} is {given!r}, but this was planned for {planned!r}.")


def _empty(name: str, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    return ttnn.allocate_tensor_on_device(ttnn.Shape(shape), dtype, ttnn.TILE_LAYOUT, device, memory_config(name))


def _zeros(name: str, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    """The device clears it. `ttnn.zeros` writes from the host, which a trace cannot hold."""
    if dtype in (ttnn.bfloat16, ttnn.float32):  # `fill` would first unpack f32 in a way that the ISA leaves undefined.
        layout = {"dtype": dtype, "layout": ttnn.TILE_LAYOUT, "memory_config": memory_config(name)}
        return ttnn.moreh_full(list(shape), 0.0, device, **layout)
    tensor = _empty(name, shape, dtype, device)
    ttnn.fill(tensor, 0.0, output_tensor=tensor)
    return tensor


def _arena(nbytes: int, cores: int, device: Any) -> Any:
    """So many bytes at one address of every core's L1."""
    banks = ttnn.get_memory_view(device, ttnn.BufferType.L1).num_banks
    if banks < cores:
        raise ValueError(f"this keeps tensors in {cores} cores, and the device has {banks}. {_advice(device)}")
    shape = ttnn.Shape([banks, nbytes // 2])
    return ttnn.allocate_tensor_on_device(shape, ttnn.bfloat16, ttnn.ROW_MAJOR_LAYOUT, device, ttnn.L1_MEMORY_CONFIG)


def _advice(device: Any) -> str:
    grid = device.compute_with_storage_grid_size()
    target = "blackhole" if "BLACKHOLE" in str(device.arch()) else "wormhole"
    if (target, grid.x, grid.y) == ("blackhole", 11, 10):
        return "Plan again with -t blackhole-120."
    return f"Plan again with -t {target} --set chip.array.shape={grid.x}x{grid.y}."


def _expect_room(plan: Plan, device: Any) -> None:
    """Circular buffers grow up from the bottom of L1, and tensors down from the top."""
    columns, rows = plan.grid
    grid = device.compute_with_storage_grid_size()
    if columns > grid.x or rows > grid.y:
        raise ValueError(
            f"this plan uses {columns}x{rows} cores, and the device has {grid.x}x{grid.y}. {_advice(device)}"
        )
    view = ttnn.get_memory_view(device, ttnn.BufferType.L1)
    taken = [int(block["address"]) for block in view.block_table if block["allocated"] == "yes"]
    room = min(taken, default=view.total_bytes_per_bank)
    needed = sum(page_bytes * pages for _, page_bytes, pages in plan.buffers)
    if needed > room:
        raise ValueError(
            f"this plan's buffers need {needed:,} bytes of each core's L1, and the tensors there leave {room:,}. "
            "Move them to DRAM, or plan again with --layout NAME=l1 for an argument, or with "
            f"--set core.memory.reserved={plan.reserved + view.total_bytes_per_bank - room}."
        )


def _reshaped(tensor: Any, shape: tuple[int, ...]) -> Any:
    return ttnn.reshape(tensor, shape)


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


def _launch(number: int, given: Sequence[Any]) -> None:
    tensors = [each.arena if isinstance(each, Resident) else each for each in given]
    offsets = [each.offset if isinstance(each, Resident) else 0 for each in given]
    plan, device = LAUNCHES[number][0], tensors[0].device()
    written, digest = SOURCES[plan.folder]
    if written != _written():
        raise RuntimeError(f"{HERE} was emitted again after it was imported. Use importlib.reload.")
    _expect_room(plan, device)
    columns, rows = plan.grid
    cores = _cores([(0, 0, columns - 1, rows - 1)])
    arguments = [tensor.buffer_address() + offset for tensor, offset in zip(tensors, offsets, strict=True)]
    arguments += [device.worker_core_from_logical_core(ttnn.CoreCoord(x, 0)).x for x in range(columns)]
    arguments += [device.worker_core_from_logical_core(ttnn.CoreCoord(0, y)).y for y in range(rows)]
    layouts = [ttnn.TensorAccessorArgs(tensor).get_compile_time_args() for tensor in tensors]
    kernels = [
        ttnn.KernelDescriptor(
            kernel_source=str(HERE / plan.folder / kernel.file),
            core_ranges=_cores(kernel.cores),
            compile_time_args=[word for each in kernel.tensors for word in layouts[each]],
            common_runtime_args=[] if kernel.processor == "compute" else arguments,
            defines=[("MESHFOLD_SOURCES", f"0x{digest}")],
            config=_config(kernel.processor, plan),
        )
        for kernel in plan.kernels
    ]
    buffers = [
        ttnn.CBDescriptor(
            total_size=page_bytes * pages,
            core_ranges=cores,
            format_descriptors=[ttnn.CBFormatDescriptor(buffer_index=index, data_format=dtype, page_size=page_bytes)],
        )
        for index, (dtype, page_bytes, pages) in enumerate(plan.buffers)
    ]
    semaphores = [
        ttnn.SemaphoreDescriptor(id=index, core_ranges=cores, initial_value=value)
        for index, value in enumerate(plan.semaphores)
    ]
    # ttnn wants an input and an output, even if they are one tensor.
    at_least_two = [*tensors] * (2 if len(tensors) == 1 else 1)
    try:
        ttnn.generic_op(at_least_two, ttnn.ProgramDescriptor(kernels=kernels, semaphores=semaphores, cbs=buffers))
    except RuntimeError as error:
        if "too large for kernel config buffer" not in str(error):
            raise
        raise ValueError(f"the code in {plan.folder} is more than a core holds. Split the kernel in two.") from error
