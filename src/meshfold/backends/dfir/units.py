"""The hardware units that a Program runs on, named as IBM's scheduler names them."""

import itertools
from typing import NamedTuple

from xdsl.dialects.builtin import IntegerAttr, StringAttr
from xdsl.ir import Attribute, Block, SSAValue

from meshfold.backends.dfir.builder import name_hint
from meshfold.backends.dfir.dialects import dataflow
from meshfold.backends.dfir.dialects.syntax import INDEX
from meshfold.errors import Error
from meshfold.ir.flow import Engine
from meshfold.machine.machine import COMPUTE, Machine


class Unit(NamedTuple):
    """An engine or a memory."""

    type: str
    path: tuple[int, ...]
    """For each level below the outermost, the place in its array of the instance that holds this unit."""
    corelet: int | None = None

    def is_beside(self, other: "Unit") -> bool:
        """Whether one's instance is, or holds, the other's."""
        return all(mine == theirs for mine, theirs in zip(self.path, other.path, strict=False))


def check_names(machine: Machine) -> None:
    """A unit is known only by its type and its place, so two of one name would become one."""
    for name, level in machine.levels.items():
        types = [*level.movers, *([level.memory.name.lower()] if level.memory else [])]
        if name == machine.leaf:
            types += [*dict.fromkeys(level.datapath.units), level.datapath.register_file.lower()]
        for type in types:
            if types.count(type) > 1:
                raise Error(
                    f"each {name} of {machine.name} has two units or memories named {type}, which Dataflow IR could "
                    "not tell apart. Rename one, or in a device file give it another kind."
                )


class Units:
    """Declares each unit in `block`, when it is first named."""

    def __init__(self, machine: Machine, block: Block) -> None:
        self.machine, self.block = machine, block
        self._handles: dict[Unit, SSAValue] = {}

    def running(self, engine: Engine, type: str = "") -> list[Unit]:
        """The units of one type that run an engine; by default, those that exchange its signals."""
        machine, is_compute = self.machine, engine.name == COMPUTE
        type = type or (machine.core.datapath.units[0] if is_compute else engine.name)
        corelets = range(engine.datapaths) if is_compute and machine.core.datapath.count > 1 else [None]
        arrays = (range(machine.array(level).count) for level in machine.names[1 : machine.depth(engine.level) + 1])
        paths = (path for path in itertools.product(*arrays) if engine.active.at(self.coordinates(path)))
        return [Unit(type, path, corelet) for path in paths for corelet in corelets]

    def coordinates(self, path: tuple[int, ...]) -> dict[str, int]:
        found = {}
        for level, place in zip(self.machine.names[1:], path, strict=False):
            found[f"{level}.y"], found[f"{level}.x"] = divmod(place, self.machine.array(level).shape[0])
        return found

    def number(self, path: tuple[int, ...]) -> int:
        """Among all the instances of its level."""
        number = 0
        for level, place in zip(self.machine.names[1:], path, strict=False):
            number = number * self.machine.array(level).count + place
        return number

    def memory(self, level: str, user: Unit) -> Unit:
        return Unit(self.machine.memory(level).name.lower(), user.path[: self.machine.depth(level)])

    def handle(self, unit: Unit) -> SSAValue:
        if unit not in self._handles:
            op = dataflow.GetUnitOp(attributes=self._attributes(unit), result_types=[[INDEX]])
            self.block.add_op(op)
            self._handles[unit] = op.units[0]
            op.units[0].name_hint = name_hint(op.unit_name.data)
        return self._handles[unit]

    def _attributes(self, unit: Unit) -> dict[str, Attribute]:
        level, number = self.machine.names[len(unit.path)], self.number(unit.path)
        places, name = {}, unit.type
        if level == self.machine.leaf:
            places["core"], name = number, f"C{number}-{name}"
        elif unit.path:
            name = f"{level}{number}-{name}"
        if unit.corelet is not None:
            places["corelet"], name = unit.corelet, f"{name}-CL{unit.corelet}"
        numbers = {key: IntegerAttr(place, 32) for key, place in places.items()}
        return {**numbers, "name": StringAttr(name), "type": StringAttr(unit.type)}
