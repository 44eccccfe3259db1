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
FASTEST = HERE / "fastest.json"


class Plan(NamedTuple):
    folder: str
    simulated_cycles: int
    grid: tuple[int, int]
    kernels: dict[str, tuple[int, ...]]
    """For each kernel, which of the launch's tensors it reads or writes."""
    buffers: list[tuple[Any, int, int]]
    """For each circular buffer, its type, the bytes of a page, and its pages."""
    semaphores: list[int]
    """Their first values."""
    fidelity: Any
    accumulates_in_f32: bool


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


def _expect_tensor(name: str, tensor: Any, shape: tuple[int, ...], dtype: Any) -> None:
    if tuple(tensor.shape) != shape or tensor.dtype != dtype:
        raise ValueError(f"{name} is {tuple(tensor.shape)} {tensor.dtype}, but this was planned for {shape} {dtype}.")
    if tensor.layout != ttnn.TILE_LAYOUT or not tensor.device() or tensor.memory_config() != ttnn.DRAM_MEMORY_CONFIG:
        raise ValueError(f"{name} must be on the device, in ttnn.TILE_LAYOUT and ttnn.DRAM_MEMORY_CONFIG.")


def _expect_value(name: str, given: object, planned: object) -> None:
    if given != planned:
        raise ValueError(f"{name} is {given!r}, but this was planned for {planned!r}.")


def _empty(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    return ttnn.allocate_tensor_on_device(ttnn.Shape(shape), dtype, ttnn.TILE_LAYOUT, device, ttnn.DRAM_MEMORY_CONFIG)


def _zeros(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    return ttnn.zeros(ttnn.Shape(shape), dtype, ttnn.TILE_LAYOUT, device, ttnn.DRAM_MEMORY_CONFIG)


def _reshaped(tensor: Any, shape: tuple[int, ...]) -> Any:
    return ttnn.reshape(tensor, shape)


def _config(role: str, plan: Plan) -> Any:
    if role != "compute":
        return ttnn.ReaderConfigDescriptor() if role == "reader" else ttnn.WriterConfigDescriptor()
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
    cores = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(columns - 1, rows - 1))])
    arguments = [tensor.buffer_address() for tensor in tensors]
    arguments += [device.worker_core_from_logical_core(ttnn.CoreCoord(x, 0)).x for x in range(columns)]
    arguments += [device.worker_core_from_logical_core(ttnn.CoreCoord(0, y)).y for y in range(rows)]
    kernels = [
        ttnn.KernelDescriptor(
            kernel_source=str(HERE / plan.folder / f"{role}.cpp"),
            core_ranges=cores,
            compile_time_args=[
                word for each in accessed for word in ttnn.TensorAccessorArgs(tensors[each]).get_compile_time_args()
            ],
            common_runtime_args=[] if role == "compute" else arguments,
            config=_config(role, plan),
        )
        for role, accessed in plan.kernels.items()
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
