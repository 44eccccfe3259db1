"""Gives each buffer its place in a memory, above the reserved bytes and any sharded tensors.

buffer a, 8 KiB; buffer b      =>      buffer a at `reserved`; buffer b at `reserved` + 8192
"""

from dataclasses import replace

from meshfold.errors import Infeasible
from meshfold.ir.attributes import place_of
from meshfold.ir.flow import Buffer, Program, overlays
from meshfold.lowering.holding import limited_parts
from meshfold.plan.nest import Nest
from meshfold.plan.tiling import round_up


def assign_addresses(program: Program, nest: Nest) -> None:
    _check_parts(program, nest)
    for level in nest.machine.staged:
        places = overlays(buffer for buffer in program.buffers.values() if buffer.level == level)
        _lay_out(program, nest, level, places)
        _check_counts(program, nest, level, buffers=len(places))


def _lay_out(program: Program, nest: Nest, level: str, places: dict[str, list[Buffer]]) -> None:
    problem, memory = nest.problem, nest.machine.memory(level)
    end = memory.reserved
    sizes: dict[str, int] = {}  # For the message, if they do not fit.
    shard_addresses = {}
    for tensor, placement in nest.plan.tensors.items():
        if placement.memory == memory.name:
            size = sizes[f"{tensor}'s shard"] = problem.bytes_per_instance(tensor, placement)
            shard_addresses[tensor] = end
            end += round_up(size, memory.alignment)
    if level == nest.machine.holder:
        sizes["other launches' tensors"] = problem.foreign_bytes
        end += round_up(problem.foreign_bytes, memory.alignment)

    for name, buffers in places.items():
        if buffers[0].shard:
            address = shard_addresses[buffers[0].shard]
        else:
            address = round_up(end, memory.alignment)
            sizes[name] = max(buffer.nbytes for buffer in buffers)
            end = address + sizes[name]
        for buffer in buffers:
            program.declare(replace(buffer, address=address))

    if end > memory.size:
        parts = ", ".join(f"{name} {size:,}" for name, size in sizes.items() if size)
        raise Infeasible(
            f"{program.title.data} needs {end - memory.reserved:,} bytes of {memory.name} ({parts}), and each "
            f"{level} has {memory.usable:,}: {end - memory.size:,} short. Use smaller blocks or depths, or "
            f"raise {level}.memory.size."
        )


def _check_counts(program: Program, nest: Nest, level: str, buffers: int) -> None:
    memory = nest.machine.memory(level)
    semaphores = sum(each.level == level for each in program.semaphores.values())
    for what, used, limit, remedy in (
        ("buffers", buffers, memory.max_buffers, "Split the kernel in two"),
        ("semaphores", semaphores, memory.max_semaphores, "Share fewer accesses"),
    ):
        if used > limit:
            raise Infeasible(
                f"{place_of(program)}: {program.title.data} needs {used} {what} in {memory.name}, and "
                f"{level}.memory.max_{what} is {limit}. {remedy}."
            )


def _check_parts(program: Program, nest: Nest) -> None:
    loads = {name for name, access in nest.problem.accesses.items() if not access.is_store}
    slots = {name: buffer.slots for name, buffer in program.buffers.items() if name in loads}
    for key, limit, need in limited_parts(nest, program, slots):
        if need > limit:
            raise Infeasible(
                f"{program.title.data} needs {need:,.0f} bytes, and {nest.machine.leaf}.memory.{key} is {limit:,}. "
                "Use smaller blocks or depths."
            )
