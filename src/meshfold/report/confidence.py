"""What a time should be read with: what was assumed, and what has not been checked against silicon."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from meshfold.ir import flow, tile
from meshfold.ir.attributes import place_of
from meshfold.ir.walks import RunWalk
from meshfold.machine.mesh import Mesh
from meshfold.machine.schema import Mechanism
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.search.result import PlannedLaunch
from meshfold.simulator.timing.mechanisms import mechanisms_of

_NOTICEABLE = 1 / 3
"""Of the busiest mechanism's time. What takes less is mostly hidden."""


def caveats(launches: Sequence[PlannedLaunch], collective_cycles: int = 0) -> Iterator[tuple[str, str]]:
    """Labels and texts, for launches on one machine."""
    machine = launches[0].problem.machine
    if not machine.is_native:
        yield from dict.fromkeys(("note", note) for launch in launches for note in _notes(launch))
        accuracy = accuracy_of(launches, collective_cycles)
        if known := [f"{name} {errors[0]:.0%} ({errors[1]:.0%})" for name, errors in accuracy.items() if errors]:
            yield "error", f"against silicon, median (90th percentile): {', '.join(known)}"
        unchecked = [str(name) for name in accuracy if name not in (*machine.header.calibrated, *machine.header.errors)]
        if unchecked := unchecked + ["tensors that are interleaved over chips"] * bool(Mesh.of(machine)):
            yield "caution", f"not calibrated against silicon: {', '.join(unchecked)}"
    if machine.header.assumed:
        yield "assumed", f"{', '.join(machine.header.assumed)} (see meshfold targets; --set changes them)"


def _notes(launch: PlannedLaunch) -> Iterator[str]:
    problem = launch.problem
    for named in problem.accesses.values():
        if slowness := _slowness(named, problem):
            yield f"{place_of(named.sites[0])} {slowness}, which is slow"
    for op in tile.walk(launch.program):
        if isinstance(op, flow.ComputeOp | flow.FillOp) and op.is_scalar:
            yield f"{place_of(op)} is computed lane by lane, as no unit can do it, which is slow"
    for op in tile.find(problem.kernel, tile.MapOp) if problem.machine.has_packer else ():
        if op.function.data in ("sin", "cos"):
            yield f"{place_of(op)}: an angle is read to 11 bits, so its {op.function.data} may be off by angle/1000"
    if launch.trace.events_in_full:
        yield "the run is very long, so its figures are extrapolated from its first waves and steps"
    if unknown := problem.kernel.tables - problem.integers.keys():
        yield f"timed for the worst case of the integers in {', '.join(sorted(unknown))}"


def _slowness(named: NamedAccess, problem: Problem) -> str:
    access, transfers = named.access, problem.transfers
    by_elements = access.is_gather
    if transfers.are_walked:
        walk = transfers.walk(access, named.is_store)
        is_wide = problem.extents.get(access.layout[-1], 1) > 1
        by_elements = isinstance(walk, RunWalk) and is_wide and (walk.period == 1 or walk.step != 1)
    if by_elements:
        return f"{'scatters' if named.is_store else 'gathers'} {access.tensor} element by element"
    dtype = problem.tensors[access.tensor].dtype
    if dtype is not transfers.lanes(access, named.is_store).dtype:
        return f"has a mover convert each element of {access.tensor}, as no unit takes {dtype}"
    return ""


def accuracy_of(
    launches: Sequence[PlannedLaunch], collective_cycles: int = 0
) -> dict[Mechanism, tuple[float, float] | None]:
    """The mechanisms that the time leans on, most first, with their median and 90th-percentile errors if known."""
    if not launches or launches[0].problem.machine.is_native:
        return {}
    cycles: defaultdict[Mechanism, float] = defaultdict(float)
    counts = Counter(map(id, launches))
    for launch in {id(launch): launch for launch in launches}.values():
        for name, share in mechanisms_of(launch.program, launch.trace).items():
            cycles[name] += share * launch.timing.cycles * counts[id(launch)]
    if collective_cycles:
        cycles["collectives"] = collective_cycles
    leaned_on = [name for name in cycles if cycles[name] >= _NOTICEABLE * max(cycles.values())]
    errors = launches[0].problem.machine.header.errors
    return {name: errors.get(name) for name in sorted(leaned_on, key=cycles.__getitem__, reverse=True)}
