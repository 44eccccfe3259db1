"""A function of ttnn tensors, written by meshfold. It is at the end of this file, and needs only ttnn.

`python op.py` checks it on the card against NumPy, prints its time, and exits with 1 on a mismatch.
If there are several plans it times each, and from then on this file uses the fastest.
"""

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


TENSORS: dict[str, tuple[tuple[int, ...], Any]] = {}
"""The shape and the type of each tensor argument."""
LAUNCHES: list[list[Plan]] = []
"""The plans of each launch. The first is the one in use."""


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
    """Where the plans in use have a tensor. An argument that lies elsewhere gives the same values, in another time."""
    shards = next((plans[0].shards[name] for plans in LAUNCHES if name in plans[0].shards), None)
    if not shards:
        return ttnn.DRAM_MEMORY_CONFIG
    if shards.shape == (32, 32):
        return ttnn.L1_MEMORY_CONFIG
    cores = _cores([(0, 0, shards.grid[0] - 1, shards.grid[1] - 1)])
    return ttnn.MemoryConfig(ttnn.BufferType.L1, ttnn.NdShardSpec(ttnn.Shape(shards.shape), cores))


def upload(name: str, values: Any, device: Any) -> Any:
    """A NumPy array as one of the tensor arguments."""
    flat, dtype = values.astype("float32").ravel().tolist(), TENSORS[name][1]
    return ttnn.Tensor(flat, list(values.shape), dtype, ttnn.TILE_LAYOUT, device, memory_config(name))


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
    return ttnn.zeros(ttnn.Shape(shape), dtype, ttnn.TILE_LAYOUT, device, memory_config(name))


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


def _launch(number: int, tensors: Sequence[Any]) -> None:
    plan, device = LAUNCHES[number][0], tensors[0].device()
    (columns, rows), available = plan.grid, device.compute_with_storage_grid_size()
    if columns > available.x or rows > available.y:
        raise ValueError(
            f"this plan uses {columns}x{rows} cores, and the device has {available.x}x{available.y}. "
            f"Plan again with --set chip.array.shape={available.x}x{available.y}."
        )
    cores = _cores([(0, 0, columns - 1, rows - 1)])
    arguments = [tensor.buffer_address() for tensor in tensors]
    arguments += [device.worker_core_from_logical_core(ttnn.CoreCoord(x, 0)).x for x in range(columns)]
    arguments += [device.worker_core_from_logical_core(ttnn.CoreCoord(0, y)).y for y in range(rows)]
    layouts = [ttnn.TensorAccessorArgs(tensor).get_compile_time_args() for tensor in tensors]
    kernels = [
        ttnn.KernelDescriptor(
            kernel_source=str(HERE / plan.folder / kernel.file),
            core_ranges=_cores(kernel.cores),
            compile_time_args=[word for each in kernel.tensors for word in layouts[each]],
            common_runtime_args=[] if kernel.processor == "compute" else arguments,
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
    ttnn.generic_op(at_least_two, ttnn.ProgramDescriptor(kernels=kernels, semaphores=semaphores, cbs=buffers))
