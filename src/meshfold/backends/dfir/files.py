"""The two kinds of file: the entry point, which binds addresses to symbols, and a launch's schedule."""

from collections.abc import Mapping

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

from meshfold.backends.dfir.builder import Builder, name_hint
from meshfold.backends.dfir.compute import ComputeWriter
from meshfold.backends.dfir.dialects import symbol
from meshfold.backends.dfir.dialects.syntax import INDEX
from meshfold.backends.dfir.engine import Schedule
from meshfold.backends.dfir.movement import MoverWriter
from meshfold.backends.dfir.text import to_text
from meshfold.backends.dfir.units import Units
from meshfold.backends.dfir.vectors import ELEMENTS, in_memory
from meshfold.backends.names import plain
from meshfold.backends.request import Version
from meshfold.dtypes import Tensor
from meshfold.ir.expr import var
from meshfold.ir.module import Module
from meshfold.machine.machine import COMPUTE, Machine


def entry_text(module: Module, tensors: Mapping[str, Tensor], symbols: Mapping[str, int], schedules: list[str]) -> str:
    """Its arguments are the tensors' addresses, or whatever the source computes those from."""
    addresses = {name: module.addresses.get(name, var(name)) for name in tensors}
    needed = frozenset().union(*(address.variables for address in addresses.values()))
    parameters = [name for name in dict.fromkeys([*module.addresses, *tensors, *sorted(needed)]) if name in needed]
    block = Block(arg_types=[INDEX] * len(parameters))
    code = Builder(block, {})
    for name, argument in zip(parameters, block.args, strict=True):
        code.variables[name] = argument
        argument.name_hint = name_hint(name)
    for name, tensor in tensors.items():
        attributes: dict[str, Attribute] = {
            "symbol_id": IntegerAttr(symbols[name], IntegerType(64, Signedness.SIGNED)),
            "meshfold.tensor": StringAttr(name),
            "meshfold.type": MemRefType(ELEMENTS[in_memory(tensor.dtype)], tensor.shape),
        }
        code.add(symbol.CreateIdOp(operands=[code.index(addresses[name])], attributes=attributes))
    block.add_ops([*(func.CallOp(name, [], []) for name in schedules), func.ReturnOp()])
    title = f"{module.name}_" if module.name in schedules else module.name
    named = ArrayAttr(DictionaryAttr({"meshfold.name": StringAttr(name)}) for name in parameters)
    entry = func.FuncOp(title, (block.arg_types, []), Region(block), arg_attrs=named if parameters else None)
    return to_text(ModuleOp([entry, *(func.FuncOp.external(name, [], []) for name in schedules)]))


def schedule_text(name: str, machine: Machine, version: Version, symbols: Mapping[str, int]) -> str:
    block, programs = Block(), []
    schedule = Schedule(version.program, machine, Units(machine, block), symbols)
    for op in version.program.engines:
        if op.engine.data.name == COMPUTE:
            types = dict.fromkeys(machine.core.datapath.units)
            programs += [ComputeWriter(schedule, op, each).write() for each in types]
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
