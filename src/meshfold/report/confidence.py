"""What a time should be read with: what was assumed, and what has not been checked against silicon."""

from collections.abc import Iterator, Sequence

from meshfold.ir import flow, tile
from meshfold.ir.attributes import place_of
from meshfold.ir.walks import RunWalk
from meshfold.plan.problem import NamedAccess, Problem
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
