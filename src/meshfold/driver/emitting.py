"""Puts a planned Module to a back end: to learn what stands in the way, or to get its files."""

from collections.abc import Callable, Hashable
from typing import Any

from meshfold.backends import Backend
from meshfold.backends.request import Item, Request, Version
from meshfold.errors import Error, Infeasible
from meshfold.ir.module import Module
from meshfold.lowering.pipeline import lower
from meshfold.report.words import amount, describe_plan
from meshfold.search.module import OnMesh, PlannedModule
from meshfold.search.result import PlannedLaunch
from meshfold.support.archives import npz_bytes

_MOST_BYTES_OBSERVED = 1 << 28
"""Seeing what a host function does fills all its tensors. Past this size, only `emit` does that."""


def warnings(planned: PlannedModule) -> list[str]:
    """Why this could not run on its machine, although each launch can."""
    machine = planned.machine
    memory, need = machine.memory(machine.home), planned.home_bytes()
    room = memory.usable * machine.instances(machine.home)
    if need <= room:
        return []
    return [
        f"{planned.module.name} needs {amount(need)} of {memory.name} at once, and {machine.name} has {amount(room)}. "
        f"Use narrower types, smaller shapes, or a machine with a larger {machine.home}.memory.size."
    ]


def substitution(backend: Backend, planned: PlannedModule) -> str:
    """A warning, if the back end's files would not have this plan."""
    if not _unsupported_mesh(backend, planned):
        return ""
    return (
        f"--to {backend.name} has no collectives. "
        "Its files have another plan than this, with the tensors interleaved over the chips and no pins."
    )


def obstacles(backend: Backend, planned: PlannedModule, standalone: Callable[[], Module]) -> list[str]:
    """What the back end would refuse in the launches and the host, each with its source line."""
    if on_mesh := _unsupported_mesh(backend, planned):
        return _prepare(backend, on_mesh.interleaved(), None, top=1)[1]
    return _prepare(backend, planned, None if has_unchecked_host(planned) else standalone, top=1)[1]


def has_unchecked_host(planned: PlannedModule) -> bool:
    nbytes = sum(tensor.dtype.nbytes(tensor.size) for tensor in planned.module.tensors.values())
    return planned.module.is_hosted and nbytes > _MOST_BYTES_OBSERVED


def emit(
    backend: Backend, planned: PlannedModule, standalone: Callable[[], Module] | None, top: int | None
) -> dict[str, str | bytes]:
    if top is not None and top < 1:
        raise Error(f"top is {top}, which would emit nothing. Use 1 or more.")
    planned.module.require_values("emitted")
    if on_mesh := _unsupported_mesh(backend, planned):
        return emit(backend, on_mesh.interleaved(), None, top)
    if planned.module.entries and not backend.takes_entries:
        entries = {name: planned.entry(name) for name in planned.module.entries}
        files = {name: emit(backend, each, None, top) for name, each in entries.items()}
        return {f"{name}/{path}": content for name in files for path, content in files[name].items()}
    request, found = _prepare(backend, planned, standalone, top or backend.top)
    if found:
        raise Error("\n".join(found))
    return {**backend.emit(request), **({} if backend.writes_weights else _weights(request.module))}


def _unsupported_mesh(backend: Backend, planned: PlannedModule) -> OnMesh | None:
    """The plan's mesh, if the back end cannot emit its collectives."""
    return None if backend.has_collectives else planned.on_mesh


def _prepare(
    backend: Backend, planned: PlannedModule, standalone: Callable[[], Module] | None, top: int
) -> tuple[Request, list[str]]:
    found, module = warnings(planned), planned.module
    if standalone and backend.writes_host_code and not found:
        try:
            module = standalone()
        except Error as obstacle:
            found.append(str(obstacle))
    items = {id(launch): launch for launch in planned.launches}  # Equal layers share one.
    prepared = {key: _item(backend, launch, top) for key, launch in items.items()}
    mesh = planned.on_mesh and planned.on_mesh.mesh
    request = Request(module, planned.memory, [prepared[id(launch)] for launch in planned.launches], mesh)
    return request, [*found, *backend.check(request)]


def _item(backend: Backend, launch: PlannedLaunch, top: int) -> Item:
    """A launch's best plans. A runner-up is left out if it cannot be emitted, or comes out like a better one."""
    problem = launch.problem.for_backend(backend.instructions, backend.legalizes)
    program = launch.program if problem is launch.problem else lower(problem, launch.plan)
    versions = [Version(launch.plan, program, launch.trace.cycles, describe_plan(problem, launch.plan, program))]
    seen: set[Hashable] = set()
    for plan, cycles, _ in launch.runners_up:
        if len(versions) == top:
            break
        seen = seen or {backend.distinction(problem, launch.plan)}
        try:
            program = lower(problem, plan)
        except Infeasible:  # It was found for a like kernel.
            continue
        distinction = backend.distinction(problem, plan)
        if distinction in seen or not backend.can_emit(problem, program):
            continue
        if not any(backend.obstacles_of_code(problem, program)):
            seen.add(distinction)
            versions.append(Version(plan, program, cycles, describe_plan(problem, plan, program)))
    return Item(problem, versions)


def _weights(module: Module) -> dict[str, bytes]:
    """What the Module owns, in types that NumPy can store."""
    arrays: dict[str, Any] = {}
    for name, variable in module.variables.items():
        if variable.value:
            arrays[name] = variable.value().astype(variable.tensor.dtype.working).reshape(variable.tensor.shape)
    return {"weights.npz": npz_bytes(arrays)} if arrays else {}
