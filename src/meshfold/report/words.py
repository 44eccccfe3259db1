"""A plan and its simulated time in a kernel engineer's words."""

from collections.abc import Iterator

from meshfold.ir.attributes import place_of
from meshfold.ir.flow import Program
from meshfold.plan.file import dotted_keys
from meshfold.plan.nest import Nest
from meshfold.plan.plan import Plan
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import Loop
from meshfold.report.confidence import uncalibrated
from meshfold.search.launch import Launch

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
    unit, name = next(
        pair for pair in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B")) if nbytes >= pair[0] or pair[0] == 1
    )
    return f"{nbytes / unit:.4g} {name}"


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.4g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.4g} us"


def describe_plan(problem: Problem, plan: Plan, program: Program) -> str:
    nest, machine = Nest(problem, plan), problem.machine
    tensors = ", ".join(f"{name} {tensor}" for name, tensor in problem.tensors.items())
    precision = [problem.options.fidelity, f"{problem.options.accumulate} accumulation"]
    lines = [f"{plan.kernel} on {machine.name}: {tensors} ({', '.join(filter(None, precision))})"]
    for name in problem.levels:
        lines += [f"  {label:<11} {text}" for label, text in _level(nest, name, program)]
    for name, placement in plan.tensors.items():
        if placement != problem.default_placement(name):
            pages = "x".join(map(str, placement.page))
            lines.append(f"  placement   {name} in {placement.memory}: pages of {pages}, pitch {placement.pitch}")
    return "\n".join(lines)


def _level(nest: Nest, name: str, program: Program) -> Iterator[tuple[str, str]]:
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
    if level.registers:
        yield "registers", "{} rows by {} vectors of sums".format(*level.registers)
    for access in level.moves:
        yield access, describe_move(nest, name, nest.problem.accesses[access])
    if name in nest.machine.staged and not nest.machine.is_native:
        memory, buffers = nest.machine.memory(name), [b for b in program.buffers.values() if b.level == name]
        used = max(buffer.address + buffer.nbytes for buffer in buffers) - memory.reserved
        parts = [f"{buffer.name} {amount(buffer.nbytes)}" for buffer in buffers if buffer.queue and buffer.nbytes]
        if working := sum(buffer.nbytes for buffer in buffers if not buffer.queue):
            parts.append(f"working values {amount(working)}")
        yield "scratchpad", f"{amount(used)} of {amount(memory.usable)} of {memory.name}: {', '.join(parts)}"


def describe_move(nest: Nest, level: str, access: NamedAccess) -> str:
    move, grid, machine = nest.levels[level].moves[access.name], nest.grids[level], nest.machine
    held = f"; kept across {move.hold}" if move.hold else ""
    if machine.is_native:
        return _PACKS[move.pack] + held * (move.pack == "always")
    network = list(machine.levels[machine.parent(level)].networks)[machine.network_index(level, move.mover)]
    steps = []
    for mode, digits in nest.stages(access, level):
        lattice, others = grid.lattice(digits), grid.size(digits) - 1
        line = "group" if not lattice or min(lattice[:2]) > 1 else "row" if lattice.rows == 1 else "column"
        steps.append(
            f"multicasts it to the other {others} of its {line}"
            if mode == "multicast"
            else f"passes it from neighbour to neighbour through {others} more of its {line}"
        )
    action = f"each {level} {'writes' if access.is_store else 'reads'} its own"
    if steps:
        action = f"{_FETCHERS[move.fetcher]} reads it and {', then each '.join(steps)}"
    return f"{action} ({move.mover}, {network}); depth {move.depth}{held}{'; read ahead' * move.ahead}"


def notes(launch: Launch) -> Iterator[str]:
    problem = launch.problem
    for named in problem.accesses.values():
        if named.access.is_gather and not problem.machine.is_native:
            verb = "scatters" if named.is_store else "gathers"
            yield f"{place_of(named.sites[0])} {verb} {named.access.tensor} element by element, which is slow"
    if launch.trace.events_in_full:
        yield "the run is very long, so its figures are extrapolated from its first two waves"
    if problem.kernel.tables and not problem.integers and launch.timing.method == "simulated":
        yield f"timed for the worst case of the integers in {', '.join(sorted(problem.kernel.tables))}"


def describe_launch(launch: Launch) -> str:
    timing, loads, machine = launch.timing, launch.trace.loads, launch.problem.machine
    home = machine.memory(machine.home).name
    limit = f"noc, at {launch.trace.busiest_link}" if timing.bottleneck == "noc" else timing.bottleneck
    lines = [
        describe_plan(launch.problem, launch.plan, launch.program),
        "",
        f"  {timing.method:<11} {timing.cycles:,} cycles, {duration(timing.seconds)}",
        f"  lower bound {timing.bound_cycles:,} cycles, {timing.bound_cycles / timing.cycles:.0%} of that",
        f"  bottleneck  {limit} (busy: {', '.join(f'{name} {load:.0%}' for name, load in loads.items())})",
        f"  traffic     {'at least ' * machine.is_native}{timing.dram_bytes / 1e6:,.1f} MB to and from {home}",
    ]
    lines += [f"  note        {note}" for note in notes(launch)]
    if not machine.is_native and (unchecked := uncalibrated(launch)):
        lines.append(f"  caution     not calibrated against silicon: {', '.join(unchecked)}")
    if machine.header.assumed:
        lines.append(f"  assumed     {', '.join(machine.header.assumed)} (see meshfold targets; --set changes them)")
    for number, text in enumerate(runners_up(launch, _RUNNERS_UP)):
        lines.append(f"  {'' if number else 'runners-up':<11} {text}")
    return "\n".join(lines)


def runners_up(launch: Launch, most: int) -> Iterator[str]:
    winner, leaf = dotted_keys(launch.plan), f"levels.{launch.problem.machine.leaf}."
    for plan, cycles, bottleneck in launch.runners_up[:most]:
        changes = [
            f"{key.removeprefix(leaf)}={value}" for key, value in dotted_keys(plan).items() if winner[key] != value
        ]
        shown = ", ".join(changes[:4]) + (f" and {len(changes) - 4} more" if len(changes) > 4 else "")
        why = f", held back by {limit}" if (limit := _LIMITS.get(bottleneck, bottleneck)) else ""
        yield f"{max(cycles / launch.trace.cycles - 1, 0):.1%} slower{why}: {shown}"
