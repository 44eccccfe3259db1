"""IBM's Dataflow IR: `global.mlir`, which binds addresses and calls the schedules, and a file for each schedule."""

from collections.abc import Iterator
from functools import partial

from meshfold.backends.dfir import vectors
from meshfold.backends.dfir.engine import ELSEWHERE
from meshfold.backends.dfir.files import entry_text, schedule_text
from meshfold.backends.dfir.units import check_names
from meshfold.backends.interface import Backend, lacking_types, refusal_of
from meshfold.backends.request import Request
from meshfold.errors import Error
from meshfold.ir import flow, tile
from meshfold.ir.flow import Program
from meshfold.machine.machine import Machine
from meshfold.plan.problem import Problem

INSTRUCTIONS = vectors.INSTRUCTIONS


def check(request: Request) -> Iterator[Error]:
    for problem, versions in request.distinct_items:
        machine, symbols = problem.machine, dict.fromkeys(problem.tensors, -1)
        of_machine = refusal_of(partial(_check_machine, machine))
        obstacles = of_machine or [*_check_kernel(problem), *check_program(problem, versions[0].program)]
        yield from obstacles or refusal_of(partial(schedule_text, "schedule", machine, versions[0], symbols))


def check_program(problem: Problem, program: Program) -> Iterator[Error]:
    """The obstacles that another plan might not meet."""
    for home in program.homes.values():
        if home.level != problem.machine.home:
            yield tile.refuse(
                program,
                f"{home.name} is sharded over the scratchpads, and a symbol of Dataflow IR holds only one address. "
                f"It still plans and runs. To emit it, add --layout {home.name}=dram.",
            )
    for op in tile.find(program, flow.CollectOp):
        yield tile.refuse(op, "Dataflow IR cannot express a sum that the network makes. Pin combine=tree.")


def emit(request: Request) -> dict[str, str]:
    module = request.module
    used = {storage for launch in module.launches for storage in launch.bound.values()}
    tensors = {name: tensor for name, tensor in module.tensors.items() if name in used}
    symbols = {name: -number for number, name in enumerate(tensors, 1)}
    names = [f"local-schedule-{number}" for number in range(len(request.items))]
    files = {"global.mlir": entry_text(module, tensors, symbols, names)}
    for name, (problem, versions), launch in zip(names, request.items, module.launches, strict=True):
        own_symbols = {tensor: symbols[storage] for tensor, storage in launch.bound.items()}
        for rank, version in enumerate(versions, 1):
            folder = f"plan{rank}/" if rank > 1 else ""
            files[f"{folder}{name}.mlir"] = schedule_text(name, problem.machine, version, own_symbols)
    return files


def _check_machine(machine: Machine) -> None:
    if machine.header.signals != "ordered":
        raise Error(
            f"Dataflow IR's signals carry no names, unlike {machine.name}'s. Plan for spyre or for a device file, "
            "or add --set signals=ordered."
        )
    if machine.tile[0] != 1 or machine.matrix.shape[1] % machine.tile[1]:
        raise Error(
            f"Dataflow IR's memories hold rows of whole vectors, but {machine.name} has tiles of {machine.tile} and "
            f"products {machine.matrix.shape[1]} wide. Plan for spyre or for a device file."
        )
    check_names(machine)


def _check_kernel(problem: Problem) -> Iterator[Error]:
    for name in problem.kernel.dims:
        yield Error(f"a schedule of Dataflow IR takes no arguments, so {name} cannot vary. Give it as a number.")
    for op in problem.kernel.body.walk(region_first=True):
        for table in sorted(tile.tables_in(op)):
            yield tile.refuse(op, f"Dataflow IR cannot express the lookup in {table}. {ELSEWHERE}")
        if isinstance(op, tile.MapOp) and op.function.data not in INSTRUCTIONS:
            yield tile.refuse(op, f"Dataflow IR cannot express the function {op.function.data}. {ELSEWHERE}")
        if isinstance(op, tile.StoreOp) and op.access.data.combine:
            atomic = f"an atomic {op.access.data.combine} to {op.access.data.tensor}"
            yield tile.refuse(op, f"Dataflow IR cannot express {atomic}. {ELSEWHERE}")
    yield from lacking_types(problem.kernel, vectors.ELEMENTS, "Dataflow IR")


BACKEND = Backend(
    name="dfir",
    instructions=frozenset(INSTRUCTIONS),
    obstacles=check,
    emit=emit,
    obstacles_of_plan=check_program,
    takes_resident_tensors=False,  # A symbol holds one address, so tensors stay in the home memory.
)
