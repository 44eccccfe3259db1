"""A plan and its simulated time in a kernel engineer's words."""

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from meshfold.ir.expr import TRUE, Expr
from meshfold.ir.flow import Program, overlays
from meshfold.machine.machine import Machine
from meshfold.plan.nest import Nest
from meshfold.plan.pages import lies_in_place
from meshfold.plan.plan import Plan
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import Loop
from meshfold.report.confidence import caveats
from meshfold.report.estimates import estimate_rows
from meshfold.search.result import PlannedLaunch, Timing

Row = tuple[str, str]
"""A label and its text."""

_RUNNERS_UP = 3
_FETCHERS = {
    "first": "the first of each group",
    "last": "the last of each group",
    "diagonal": "one of each group, on a diagonal,",
    "antidiagonal": "one of each group, on the other diagonal,",
    "owner": "each of a group, for its own run of steps,",
    "turn": "each of a group in turn",
}
_PACKS = {"always": "copied a block at a time", "never": "used where it lies", "once": "packed ahead of time"}
_LIMITS = {
    "matrix": "the matrix unit",
    "vector": "the vector unit",
    "noc": "the network",
    "dram": "DRAM",
    "latency": "latency",
}


def amount(nbytes: float) -> str:
    return _in_best_unit(nbytes, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"), 1024)


def duration(seconds: float) -> str:
    return _in_best_unit(seconds * 1e6, ("us", "ms", "s"), 1000)


def _in_best_unit(value: float, units: Sequence[str], ratio: int) -> str:
    """To four figures. `value` is in the first unit."""
    rounded = float(f"{value:.4g}")
    if rounded >= ratio and units[1:]:
        return _in_best_unit(value / ratio, units[1:], ratio)
    return f"{rounded:g} {units[0]}"


def aligned(rows: Iterable[Row]) -> list[str]:
    return [f"  {label:<11} {text}" for label, text in rows]


def describe_plan(problem: Problem, plan: Plan, program: Program) -> str:
    heading = f"{plan.kernel} on {problem.machine.name}: {describe_tensors(problem)}"
    return "\n".join([heading, *aligned(plan_rows(problem, plan, program))])


def describe_tensors(problem: Problem) -> str:
    tensors = ", ".join(f"{name} {tensor}" for name, tensor in problem.tensors.items())
    precision = [problem.options.fidelity, f"{problem.options.accumulate} accumulation"]
    return f"{tensors} ({', '.join(filter(None, precision))})"


def plan_rows(problem: Problem, plan: Plan, program: Program) -> Iterator[Row]:
    nest = Nest(problem, plan)
    if whole := problem.machine.whole:
        own, every = (machine.instances(machine.leaf) for machine in (problem.machine, whole))
        yield "kind", f"{plan.kind}: {own} of the {every} cores"
    for name in problem.levels:
        yield from _level(nest, name, program)
    for name, placement in plan.tensors.items():
        default = problem.default_placement(name)
        if placement.format == "rows":
            yield "placement", f"{name} in {placement.memory}: rows of {problem.transfers.storage[name].matrices[2]}"
        elif replace(placement, format=default.format) != default:
            pages = "x".join(map(str, placement.page))
            yield "placement", f"{name} in {placement.memory}: pages of {pages}, pitch {placement.pitch}"


def _level(nest: Nest, name: str, program: Program) -> Iterator[Row]:
    level, grid, array = nest.levels[name], nest.grids[name], nest.machine.array(name)
    spread = " by ".join(f"{axis} {size} ways" for axis, size in level.fold) or "nothing spread"
    dealt = "" if level.deal == "blocked" else f", dealt {level.deal}"
    yield f"{name} grid", f"{spread}{dealt}, on {grid.shape[0]}x{grid.shape[1]}: {grid.used} of {array.count} in use"
    cuts = {axis: nest.cuts[Loop(axis, name)] for axis in (*level.order, *nest.problem.kernel.loop_axes)}
    sizes = ", ".join(f"{axis}={cut.block}" for axis, cut in cuts.items() if nest.problem.extents[axis] > 1)
    loops = [
        f"{cut.trips} {'waves' if axis in level.order else 'steps'} of {axis}"
        for axis, cut in cuts.items()
        if cut.trips > 1
    ]
    yield "blocks", f"{sizes or 'one element'}; {', '.join(loops) or 'a single step'}"
    if (count := nest.machine.levels[name].datapath.count) > 1:
        yield "datapaths", f"{level.datapaths} of each {name}'s {count} divide its blocks"
    for axis in nest.split_axes():
        if level.spread(axis) > 1:
            how = "in the network" if level.combine == "network" else f"by a {level.combine}"
            yield "split", f"{level.spread(axis)} partial results along {axis} are merged {how}"
    if level.swap_from:
        yield (
            "networks",
            f"from column {level.swap_from[0]} and row {level.swap_from[1]} on, the movers exchange networks",
        )
    if level.at:
        yield "places", " ".join(f"{x}x{y}" for x, y in level.at)
    if nest.plan.beside:
        yield "beside", f"it starts with the launch {nest.plan.beside} before it"
    if level.registers:
        shape = "{} rows by {} vectors of sums" if nest.machine.is_native else "{} by {} tiles of sums"
        yield "registers", shape.format(*level.registers)
    for access in level.moves:
        yield access, describe_move(nest, name, nest.problem.accesses[access])
    if name in nest.machine.staged and not nest.machine.is_native:
        yield "scratchpad", _describe_scratchpad(nest.machine, name, program)


def _describe_scratchpad(machine: Machine, level: str, program: Program) -> str:
    memory, buffers = machine.memory(level), [each for each in program.buffers.values() if each.level == level]
    end = max(buffer.address + buffer.nbytes for buffer in buffers)
    own = [buffer for buffer in buffers if not buffer.shard]
    parts = [f"{buffer.name} {amount(buffer.nbytes)}" for buffer in own if buffer.queue and buffer.nbytes]
    scratch = overlays(buffer for buffer in buffers if not buffer.queue)
    if working := sum(max(buffer.nbytes for buffer in place) for place in scratch.values()):
        parts.append(f"working values {amount(working)}")
    # Resident tensors lie below the launch's own buffers.
    tensors = min((buffer.address for buffer in own), default=end) - memory.reserved
    if tensors >= memory.alignment:
        parts.append(f"tensors {amount(tensors)}")
    return f"{amount(end - memory.reserved)} of {amount(memory.usable)} of {memory.name}: {', '.join(parts)}"


def describe_move(nest: Nest, level: str, access: NamedAccess) -> str:
    move, grid, machine = nest.levels[level].moves[access.name], nest.grids[level], nest.machine
    held = f"; kept across {move.hold}" if move.hold else ""
    if machine.is_native:
        return _PACKS[move.pack] + (held if move.pack == "always" else "")
    network = list(machine.levels[machine.parent(level)].networks)[machine.network_index(level, move.mover)]
    steps = []
    for mode, dimensions in nest.stages(access, level):
        lattice, others = grid.lattice(dimensions), grid.size(dimensions) - 1
        line = "group" if not lattice or min(lattice[:2]) > 1 else "row" if lattice.rows == 1 else "column"
        steps.append(
            f"multicasts it to the other {others} of its {line}"
            if mode == "multicast"
            else f"passes it from neighbour to neighbour through {others} more of its {line}"
        )
    action = f"each {level} {'writes' if access.is_store else 'reads'} its own"
    if steps:
        action = f"{_FETCHERS[move.fetcher]} reads it and {', then each '.join(steps)}"
    if lies_in_place(nest, access, nest.plan.tensors[access.access.tensor]):
        return f"each {level} computes on its own shard, in place"
    timing = ""
    if move.ahead:
        timing = "; read ahead"
    elif move.behind:
        timing = "; written during the next wave"
    return f"{action} ({move.mover}, {network}); depth {move.depth}{held}{timing}"


def bottleneck(launch: PlannedLaunch) -> str:
    return f"noc, at {launch.trace.busiest_link}" if launch.timing.bottleneck == "noc" else launch.timing.bottleneck


def timing_rows(timing: Timing, machine: Machine) -> Iterator[Row]:
    yield timing.method, f"{timing.cycles:,} cycles, {duration(timing.seconds)}"
    yield "lower bound", f"{timing.bound_cycles:,} cycles, {timing.bound_cycles / timing.cycles:.0%} of the time"
    moved = f"{amount(timing.dram_bytes)} to and from {machine.memory(machine.home).name}"
    yield "traffic", f"at least {moved}" if machine.is_native else moved
    yield from estimate_rows(timing, machine)


def describe_range(when: Expr) -> str:
    """A line that says which lengths a launch serves, if not all."""
    if when == TRUE:
        return ""
    ((name, most),) = when.dims.items()

    def holds(test: Expr, length: int) -> bool:
        return bool(test.with_dims({name: length}).const)

    # Each test changes once: a lower limit holds from some length on, and an upper one up to some length.
    first, last, lengths = 1, most, range(1, most + 1)
    for test in when.conjuncts():
        if holds(test, most):
            first = 1 + bisect(lengths, False, key=lambda length: holds(test, length))
        else:
            last = bisect(lengths, False, key=lambda length: not holds(test, length))
    return f"For {name} from {first:,} to {last:,}, timed at the last:\n"


def describe_launch(launch: PlannedLaunch) -> str:
    busy = ", ".join(f"{name} {load:.0%}" for name, load in launch.trace.loads.items())
    rows = [
        *timing_rows(launch.timing, launch.problem.machine),
        ("bottleneck", f"{bottleneck(launch)} (busy: {busy})"),
        *caveats([launch]),
    ]
    for number, rival in enumerate(runners_up(launch)[:_RUNNERS_UP]):
        why = f", held back by {rival.limit}" if rival.limit else ""
        rows.append(("" if number else "runners-up", f"{rival.difference}{why}: {rival.changes}"))
    return "\n".join([describe_plan(launch.problem, launch.plan, launch.program), "", *aligned(rows)])


def emission_rows(backend: str, obstacles: Sequence[str], warnings: Sequence[str]) -> Iterator[Row]:
    """The warnings are obstacles too, to any back end."""
    yield "emit", f"refused by --to {backend}, for what follows" if obstacles else f"ready for --to {backend}"
    yield from (("warning" if obstacle in warnings else "", obstacle) for obstacle in obstacles)


class RunnerUp(NamedTuple):
    slower: float
    limit: str
    changes: str

    @property
    def difference(self) -> str:
        return f"{self.slower:.1%} slower" if self.slower >= 0 else f"{-self.slower:.1%} faster, for more energy"


def runners_up(launch: PlannedLaunch) -> list[RunnerUp]:
    winner, leaf, found = launch.plan.dotted_keys(), f"levels.{launch.problem.machine.leaf}.", []
    for plan, cycles, limit in launch.runners_up:
        changes = [
            f"{key.removeprefix(leaf).removeprefix('levels.')}={value}"
            for key, value in plan.dotted_keys().items()
            if winner[key] != value
        ]
        shown = ", ".join(changes[:4]) + (f" and {len(changes) - 4} more" if len(changes) > 4 else "")
        slower = cycles / launch.trace.cycles - 1
        slower = max(slower, 0) if launch.problem.objective == "time" else slower
        found.append(RunnerUp(slower, _LIMITS.get(limit, limit), shown))
    return found
