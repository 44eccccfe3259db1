"""What a time should be read with: what was assumed, and what has not been checked against silicon."""

from collections.abc import Iterator, Sequence

from meshfold.ir import flow, tile
from meshfold.ir.attributes import place_of
from meshfold.search.result import PlannedLaunch

_NOTICEABLE = 0.05


def caveats(launches: Sequence[PlannedLaunch]) -> Iterator[tuple[str, str]]:
    """Labels and texts, for launches on one machine."""
    machine = launches[0].problem.machine
    if not machine.is_native:
        yield from dict.fromkeys(("note", note) for launch in launches for note in _notes(launch))
        if unchecked := dict.fromkeys(name for launch in launches for name in _uncalibrated(launch)):
            yield "caution", f"not calibrated against silicon: {', '.join(unchecked)}"
    if machine.header.assumed:
        yield "assumed", f"{', '.join(machine.header.assumed)} (see meshfold targets; --set changes them)"


def _notes(launch: PlannedLaunch) -> Iterator[str]:
    problem = launch.problem
    for named in problem.accesses.values():
        if named.access.is_gather:
            verb = "scatters" if named.is_store else "gathers"
            yield f"{place_of(named.sites[0])} {verb} {named.access.tensor} element by element, which is slow"
    if launch.trace.events_in_full:
        yield "the run is very long, so its figures are extrapolated from its first waves and steps"
    if problem.kernel.tables and not problem.integers:
        yield f"timed for the worst case of the integers in {', '.join(sorted(problem.kernel.tables))}"


def _uncalibrated(launch: PlannedLaunch) -> list[str]:
    """The mechanisms that the launch leans on and that its machine file does not list as calibrated."""
    program, loads = launch.program, launch.trace.loads
    sends = [send.peers.data for send in tile.find(program, flow.SendOp)]
    used = {
        "dram": launch.trace.dram_bytes > 0,
        "unicast": True,
        "multicast": any(peers.columns * peers.rows > 1 for peers in sends),
        "reduction": any(tile.find(program, flow.CollectOp)),
        "matrix": loads["matrix"] > _NOTICEABLE,
        "f32-accumulation": loads["matrix"] > _NOTICEABLE and program.options.data.accumulate == "f32",
        "vector": loads["vector"] > _NOTICEABLE,
    }
    return [name for name, leans in used.items() if leans and name not in launch.problem.machine.header.calibrated]
