"""Where tensors live, as the caller has them. `paging.py` chooses the pages of those that are left free."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from meshfold.errors import unknown
from meshfold.ir.access import UNIT
from meshfold.ir.storage import ROWS
from meshfold.plan.plan import Placement
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import ceil_div, round_up

EVERY_TENSOR = "*"


@dataclass(frozen=True)
class Boundary:
    """For each tensor: `dram` (interleaved, the default), `l1` (sharded over the cores), `free`, or `rows` in DRAM."""

    layouts: Mapping[str, str] = field(default_factory=dict)
    given: Mapping[str, Placement] = field(default_factory=dict)
    """Those that were placed for other launches too."""

    def layout_of(self, tensor: str) -> str:
        return self.layouts.get(tensor, self.layouts.get(EVERY_TENSOR, "dram")).strip().lower()

    def without_freedom(self) -> "Boundary":
        """With each free tensor interleaved as usual, which is one of the layouts that it is free to have."""
        layouts = {name: "dram" if self.layout_of(name) == "free" else at for name, at in self.layouts.items()}
        return replace(self, layouts=layouts)

    def placements(self, problem: Problem, spread: Mapping[str, int]) -> dict[str, Placement | None]:
        """None stands for a tensor in the home memory whose pages are still to be chosen."""
        machine = problem.machine
        home, local = (machine.memory(level).name for level in (machine.home, machine.leaf))
        found: dict[str, Placement | None] = {}
        for tensor in problem.tensors:
            layout = self.layout_of(tensor)
            default = problem.default_placement(tensor)
            if tensor in self.given:
                found[tensor] = self.given[tensor]
            elif layout in ("dram", home, ROWS) or (layout == "free" and default.format == ROWS):
                found[tensor] = default
            elif layout in ("l1", local) and default.format == ROWS:
                found[tensor] = replace(default, memory=local)
            elif layout in ("l1", local):
                found[tensor] = sharded(problem, tensor, spread)
            elif layout == "free":
                found[tensor] = None
            else:
                raise unknown("layout", layout, ("dram", "l1", "free", ROWS), f"--layout {tensor}")
        return found


def axes_in(problem: Problem, tensor: str) -> tuple[str, ...]:
    """The layout of the tensor's first access."""
    accesses = problem.accesses_of(tensor)
    return accesses[0].access.layout if accesses else (UNIT, UNIT)


def sharded(problem: Problem, tensor: str, spread: Mapping[str, int]) -> Placement:
    """A shard to a core, cut as the fold cuts the tensor, and further where cores share a part."""
    machine, (stack, rows, columns) = problem.machine, problem.padded_shape(tensor)
    layout = axes_in(problem, tensor)
    cores = machine.instances(machine.leaf)
    down, across = (spread.get(axis, 1) for axis in layout[-2:])
    spare = max(1, cores // (stack * down * across))
    if across == 1 or layout[-2] == UNIT:
        across *= min(spare, max(1, columns // machine.tile[1] // across))
    down *= max(1, cores // (stack * down * across))
    page = round_up(ceil_div(rows, down), machine.tile[0]), round_up(ceil_div(columns, across), machine.tile[1])
    return Placement(machine.memory(machine.leaf).name, page, ceil_div(columns, page[1]), "tiles")


def slabs(problem: Problem, tensor: str, width: int) -> Placement:
    """So many whole columns to a page, which therefore lie in one bank."""
    machine, (_, rows, columns) = problem.machine, problem.padded_shape(tensor)
    return Placement(machine.memory(machine.home).name, (rows, width), ceil_div(columns, width), "tiles")


def by_banks(problem: Problem, tensor: str, shares: Mapping[str, int]) -> Placement:
    """For cores that stand beside the banks: a slab for each, if they share out the tensor's columns."""
    axis, (stack, rows, _) = axes_in(problem, tensor)[-1], problem.padded_shape(tensor)
    is_cut = axis in shares and shares[axis] < problem.extents[axis] and shares[axis] % problem.machine.tile[1] == 0
    has_slabs = is_cut and stack == 1 and rows > problem.machine.tile[0]
    return slabs(problem, tensor, shares[axis]) if has_slabs else problem.default_placement(tensor)
