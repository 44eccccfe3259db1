"""Tensors in large pages: shards over the cores or slabs in the banks."""

from collections.abc import Iterator

from meshfold.ir.storage import ROWS
from meshfold.machine.machine import Machine
from meshfold.plan.plan import Placement
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import ceil_div, round_up


def is_sharded(problem: Problem, tensor: str, placement: Placement | None) -> bool:
    if placement is None or problem.level_of(placement) != problem.machine.leaf or len(problem.levels) > 1:
        return False
    return placement.page != problem.default_placement(tensor).page


def is_in_slabs(problem: Problem, tensor: str, placement: Placement | None) -> bool:
    """Whether each page is some whole columns, which therefore lie in one bank of the home memory."""
    if placement is None or problem.level_of(placement) != problem.machine.home or len(problem.levels) > 1:
        return False
    stack, rows, _ = problem.padded_shape(tensor)
    return stack == 1 and placement.page[0] >= rows > problem.machine.tile[0]


def ways_across(machine: Machine) -> Iterator[int]:
    """Into how many shards a tensor's columns may be cut, so that a row of shards is a rectangle of cores."""
    columns, rows = machine.array(machine.leaf).shape
    yield from (count for count in range(1, columns) if columns % count == 0)
    yield from (columns * count for count in range(1, rows + 1) if rows % count == 0)


def shards(problem: Problem, tensor: str, across: int) -> Placement | None:
    """A shard to a core, at most so many `across`. None if that is no more than interleaving, or cannot be."""
    machine, (stack, rows, columns) = problem.machine, problem.padded_shape(tensor)
    height, width = machine.tile
    cores, line = machine.instances(machine.leaf), machine.array(machine.leaf).shape[0]
    if problem.transfers.storage[tensor].format == ROWS:
        if not problem.may_shard_rows(tensor):
            return None
        # It is cut as its rows would be, if they were those that the kernel sees.
        seen = problem.tensors[tensor].shape[-1]
        share = round_up(ceil_div(rows * columns // seen, cores), height) * seen
        page, pitch = (ceil_div(share, columns), columns), 1
    else:
        down = cores // across // stack
        if not down:
            return None
        page = round_up(ceil_div(rows, down), height), round_up(ceil_div(columns, across), width)
        pitch = ceil_div(columns, page[1])
        if across == line:  # Each row of shards starts a row of cores, even if it does not fill one.
            pitch = max(pitch, line)
    placement = Placement(machine.memory(machine.leaf).name, page, pitch, problem.default_placement(tensor).format)
    return placement if is_sharded(problem, tensor, placement) else None
