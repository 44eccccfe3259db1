"""IBM's Dataflow IR: `global.mlir`, which binds addresses and calls the schedules, and a file for each schedule."""

from collections.abc import Iterator, Mapping
from functools import partial

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    IntegerAttr,
    IntegerType,
    MemRefType,
    ModuleOp,
    Signedness,
    StringAttr,
)
from xdsl.ir import Attribute, Block, Region

from meshfold.backends.dfir import dialects, vectors
from meshfold.backends.dfir.builder import Builder, name_hint
from meshfold.backends.dfir.compute import ComputeWriter
from meshfold.backends.dfir.engine import ELSEWHERE, Schedule
from meshfold.backends.dfir.movement import MoverWriter
from meshfold.backends.dfir.text import to_text
from meshfold.backends.dfir.units import Units, check_names
from meshfold.backends.dfir.vectors import ELEMENTS, in_memory
from meshfold.backends.interface import Backend, lacking_types, refusal_of
from meshfold.backends.names import plain
from meshfold.backends.request import Request, Version
from meshfold.dtypes import Tensor
from meshfold.errors import Error
from meshfold.ir import flow, tile
from meshfold.ir.expr import var
from meshfold.ir.flow import Program
from meshfold.ir.module import Module
from meshfold.machine.machine import COMPUTE, Machine
from meshfold.plan.problem import Problem

INSTRUCTIONS = vectors.INSTRUCTIONS


def check(request: Request) -> Iterator[Error]:
    for problem, versions in request.distinct_items:
        machine, symbols = problem.machine, dict.fromkeys(problem.tensors, -1)
        of_machine = refusal_of(partial(_check_machine, machine))
        obstacles = of_machine or [*_check_kernel(problem), *check_program(problem, versions[0].program)]
        yield from obstacles or refusal_of(partial(_schedule, "schedule", machine, versions[0], symbols))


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
    files = {"global.mlir": to_text(_entry(request.name, module, tensors, symbols, names))}
    for name, (problem, versions), launch in zip(names, request.items, module.launches, strict=True):
        own_symbols = {tensor: symbols[storage] for tensor, storage in launch.bound.items()}
        for rank, version in enumerate(versions, 1):
            folder = f"plan{rank}/" if rank > 1 else ""
            files[f"{folder}{name}.mlir"] = _schedule(name, problem.machine, version, own_symbols)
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
        if isinstance(op, tile.StoreOp) and (access := op.access.data).combine:
            yield tile.refuse(
                op, f"Dataflow IR cannot express an atomic {access.combine} to {access.tensor}. {ELSEWHERE}"
            )
    yield from lacking_types(problem.kernel, ELEMENTS, "Dataflow IR")


def _entry(
    title: str, module: Module, tensors: Mapping[str, Tensor], symbols: Mapping[str, int], schedules: list[str]
) -> ModuleOp:
    """Its arguments are the tensors' addresses, or whatever the source computes those from."""
    addresses = {name: module.addresses.get(name, var(name)) for name in tensors}
    needed = frozenset().union(*(address.variables for address in addresses.values()))
    parameters = [name for name in dict.fromkeys([*module.addresses, *tensors, *sorted(needed)]) if name in needed]
    block = Block(arg_types=[dialects.INDEX] * len(parameters))
    code = Builder(block, {})
    for name, argument in zip(parameters, block.args, strict=True):
        code.variables[name], argument.name_hint = argument, name_hint(name)
    for name, tensor in tensors.items():
        attributes: dict[str, Attribute] = {
            "symbol_id": IntegerAttr(symbols[name], IntegerType(64, Signedness.SIGNED)),
            "meshfold.tensor": StringAttr(name),
            "meshfold.type": MemRefType(ELEMENTS[in_memory(tensor.dtype)], tensor.shape),
        }
        code.add(dialects.CreateIdOp(operands=[code.index(addresses[name])], attributes=attributes))
    block.add_ops([*(func.CallOp(name, [], []) for name in schedules), func.ReturnOp()])
    title += "_" * (title in schedules)
    named = ArrayAttr(DictionaryAttr({"meshfold.name": StringAttr(name)}) for name in parameters)
    entry = func.FuncOp(title, (block.arg_types, []), Region(block), arg_attrs=named if parameters else None)
    return ModuleOp([entry, *(func.FuncOp.external(name, [], []) for name in schedules)])


def _schedule(name: str, machine: Machine, version: Version, symbols: Mapping[str, int]) -> str:
    block, programs = Block(), []
    schedule = Schedule(version.program, machine, Units(machine, block), symbols)
    for op in version.program.engines:
        if op.engine.data.name == COMPUTE:
            programs += [
                ComputeWriter(schedule, op, unit).write() for unit in dict.fromkeys(machine.core.datapath.units)
            ]
        else:
            programs.append(MoverWriter(schedule, op, op.engine.data.name).write())
    for declaration in list(block.ops):
        if not declaration.results[0].uses:
            block.erase_op(declaration)
    block.add_ops([*programs, func.ReturnOp()])
    function = func.FuncOp(name, ([], []), Region(block))
    cores = {unit.path for unit in schedule.units.running(version.program.engines[-1].engine.data)}
    function.attributes["grid"] = ArrayAttr([IntegerAttr(len(cores), 64)])
    return "".join(f"// {plain(line)}\n" for line in version.description.splitlines()) + to_text(ModuleOp([function]))


BACKEND = Backend(
    name="dfir",
    instructions=frozenset(INSTRUCTIONS),
    obstacles=check,
    emit=emit,
    obstacles_of_plan=check_program,
    takes_resident_tensors=False,  # A symbol holds one address, so tensors stay in the home memory.
)
