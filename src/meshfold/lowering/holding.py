"""For a memory that is shared memory and registers together, as a GPU's is: which part holds each buffer."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from meshfold.ir import flow, tile
from meshfold.plan.tiling import Count, Tiling


class Part(NamedTuple):
    key: str
    """Of the memory's table."""
    limit: int
    need: Count


def power_of_two_above(size: Count) -> Count:
    """The least that is `size` or more."""
    return 1 << np.ceil(np.log2(size)).astype(np.int64)


def limited_parts(tiling: Tiling, program: flow.Program, slots: Mapping[str, Count]) -> list[Part]:
    """The limits that a core's memory has on its parts, and the need of each. `slots` counts each load's blocks."""
    machine = tiling.problem.machine
    memory = machine.memory(machine.leaf)
    if not (memory.max_loaded_bytes or memory.max_working_bytes):
        return []
    computed_on = {
        step.slot.data.buffer
        for step in tile.find(program, flow.UnpackOp)
        if not all(isinstance(use.operation, tile.DotOp) for use in step.result.uses)
    }
    loaded = working = 0.0
    for name, buffer in program.buffers.items():
        if buffer.level not in ("", machine.leaf):
            continue
        shape = tiling.shape(buffer.layout, machine.leaf)
        if machine.core.datapath.blocks == "powers-of-two":
            shape = tuple(map(power_of_two_above, shape))
        block_bytes = math.prod(shape) * buffer.dtype.bytes_per_element
        loaded = loaded + block_bytes * slots.get(name, 0)
        # A product reads a loaded block where it lies. All other work is done in registers.
        if name not in slots or name in computed_on:
            working = working + block_bytes
    parts = [
        Part("max_loaded_bytes", memory.max_loaded_bytes, loaded),
        Part("max_working_bytes", memory.max_working_bytes, working),
    ]
    return [part for part in parts if part.limit]
