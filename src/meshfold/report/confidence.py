"""What a time should be read with: what was assumed, and what has not been checked against silicon."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from meshfold.ir import tile
from meshfold.ir.attributes import place_of
from meshfold.machine.mesh import Mesh
from meshfold.machine.schema import Mechanism
from meshfold.report.slowness import causes_of_slowness
from meshfold.search.result import PlannedLaunch
from meshfold.simulator.timing.mechanisms import mechanisms_of

_NOTICEABLE = 1 / 3
"""Of the busiest mechanism's time. What takes less is mostly hidden."""
_WORTH_EXPLAINING = 1 / 4
"""Of the time of all the launches."""


def caveats(
    launches: Sequence[PlannedLaunch], collective_cycles: int = 0, names: Mapping[int, str] | None = None
) -> Iterator[tuple[str, str]]:
    """Labels and texts, for launches on one machine. `names` has what to call each launch, by its `id`."""
    machine, notes = launches[0].problem.machine, dict[str, None]()
    if not machine.is_native:
        total, counts = sum(launch.timing.cycles for launch in launches), Counter(map(id, launches))
        for launch in {id(launch): launch for launch in launches}.values():
            matters = launch.timing.cycles * counts[id(launch)] >= total * _WORTH_EXPLAINING
            subject = f"in {names[id(launch)]}, " if names else ""
            notes |= dict.fromkeys(subject + note for note in _notes(launch, matters))
        yield from (("note", note) for note in notes)
        accuracy = accuracy_of(launches, collective_cycles)
        if known := [f"{name} {errors[0]:.0%} ({errors[1]:.0%})" for name, errors in accuracy.items() if errors]:
            yield "accuracy", f"error against silicon, median (90th percentile): {', '.join(known)}"
        unchecked = [str(name) for name in accuracy if name not in (*machine.header.calibrated, *machine.header.errors)]
        if Mesh.of(machine):
            unchecked.append("tensors that are interleaved over chips")
        if unchecked:
            yield "caution", f"not calibrated against silicon: {', '.join(unchecked)}"
    for parts in sorted({launch.sampled_parts for launch in launches} - {1}):
        yield "note", f"a launch is huge, so its time is that of one of {parts:,} equal parts, multiplied"
    if machine.header.assumed:
        yield "assumed", f"{', '.join(machine.header.assumed)} (see meshfold targets; --set changes them)"


def _notes(launch: PlannedLaunch, matters: bool) -> Iterator[str]:
    problem = launch.problem
    yield from causes_of_slowness(launch, matters)
    for op in tile.find(problem.kernel, tile.MapOp) if problem.machine.has_packer else ():
        if op.function.data in ("sin", "cos"):
            yield f"{place_of(op)}: an angle is read to 11 bits, so its {op.function.data} may be off by angle/1000"
    if launch.trace.events_in_full:
        yield "the run is very long, so its figures are extrapolated from its first waves and steps"
    if unknown := problem.kernel.tables - problem.integers.keys():
        yield f"timed for the worst case of the integers in {', '.join(sorted(unknown))}"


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
