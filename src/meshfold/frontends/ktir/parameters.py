"""What a caller gives a KTIR function: its arguments, then the tensors whose addresses are constants."""

import keyword
import re

from meshfold.frontends.ktir.syntax import Function, Op
from meshfold.support.mlir_syntax import Constant

_VIEW = "ktdp.construct_memory_view"
_SUMS = ("arith.addi", "arith.index_cast", "arith.index_castui")


class Parameters:
    def __init__(self, function: Function) -> None:
        self.names: list[str] = []
        self.of_arguments = {use.name: self._fresh(use.name) for use, _ in function.body.arguments}
        self.addresses: dict[str, int] = {}
        """Of the tensors that are not arguments."""
        self._ops = list(function.body.walk())
        self._at_address: dict[str, str] = {}
        counted = [op.mentions for op in self._ops if not op.regions and op.name not in (*_SUMS, _VIEW)]
        self._pointers = self.of_arguments.keys() - set().union(*counted)
        """The arguments that serve for nothing but addresses."""
        self.bases = {op: self._base(op) for op in self._ops if op.name == _VIEW}
        """For each memory view, its tensor and the value of that tensor's address."""
        viewed = {name for name, _ in self.bases.values()}
        self.tensors = [name for name in self.names if name in viewed]
        self.scalars = [name for name in self.names if name not in viewed]

    def _fresh(self, value: str) -> str:
        name = re.sub(r"\W", "_", value[1:], flags=re.ASCII)
        name = f"arg{name}" if name[0].isdigit() else name
        while keyword.iskeyword(name) or name in self.names:
            name += "_"
        self.names.append(name)
        return name

    def _base(self, view: Op) -> tuple[str, int]:
        """The argument, else the constant, that a view's address is a sum with."""
        made = {name: op for op in self._ops if op.place < view.place for name in op.results}
        terms, pending = dict[str, None](), [view.operands[0].name]
        while pending:
            value = pending.pop()
            if value not in terms:
                terms[value] = None
                if value in made and made[value].name in _SUMS:
                    pending += [use.name for use in reversed(made[value].operands)]
        for value in terms:
            if value in self._pointers and value not in made:
                return self.of_arguments[value], 0
        for value in terms:
            number = made[value].settings.get("value") if value in made else None
            if isinstance(number, Constant) and type(number.value) is int:
                return self._at(number.value, view, value), number.value
        raise view.error(
            "a view's address must be a constant or an argument that serves for nothing else, perhaps plus an offset."
        )

    def _at(self, address: int, view: Op, value: str) -> str:
        """Each memory has addresses of its own."""
        key = f"{address} in {view.settings.get('memory_space')}"
        if key not in self._at_address:
            self._at_address[key] = self._fresh(value)
            self.addresses[self._at_address[key]] = address
        return self._at_address[key]
