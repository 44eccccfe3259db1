"""The table of a core's units, as its machine file gives it: which can do what, and in how many cycles a tile.

`assign-registers` chooses units by it, and the pricing adds up steps by it.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from meshfold.dtypes import DType, as_dtype
from meshfold.ir.costs import function_cycles
from meshfold.ir.flow import Options
from meshfold.ir.functions import FUNCTIONS, GELUS
from meshfold.machine.machine import Machine
from meshfold.machine.schema import for_type

_IMMEDIATES_WITH_PACKER = ("add", "sub", "mul", "max", "min", "fmax", "fmin", "lt", "le", "eq", "ne")
"""Tensix's, for a file that does not list its own."""


@dataclass(frozen=True)
class Units:
    machine: Machine
    options: Options

    @property
    def registers(self) -> int:
        """How many of the matrix unit's result tiles fit in the registers."""
        machine = self.machine
        elements = max(math.prod(machine.matrix.shape[:2]), math.prod(machine.tile))
        return max(1, machine.core.datapath.registers // as_dtype(self.options.accumulate).nbytes(elements))

    @property
    def immediates(self) -> Collection[str]:
        """The functions whose instruction can hold a constant operand. For the others it takes a register."""
        listed = self.machine.vector.immediates
        if listed is not None:
            return listed
        return _IMMEDIATES_WITH_PACKER if self.machine.has_packer else FUNCTIONS

    @property
    def passes(self) -> int:
        return self.machine.matrix.passes(self.options.fidelity)

    def is_on_matrix(self, function: str) -> bool:
        """The matrix unit is quickest at the functions that it offers, but reads their operands only from memory."""
        return function in self.machine.matrix.elementwise

    def reduces_on_matrix(self, combine: str) -> bool:
        return combine in self.machine.matrix.reductions

    def product_cycles(self, lhs: DType, rhs: DType) -> float:
        """One step of the matrix unit at its peak."""
        return max(for_type(self.machine.matrix.cycles, side) for side in (lhs, rhs)) * self.passes

    def matrix_cycles(self, function: str) -> float:
        return self._at_fidelity(self.machine.matrix.elementwise[function], multiplies=function == "mul")

    def reduction_cycles(self, combine: str, along_rows: bool, down_columns: bool) -> float:
        """The matrix unit sums by multiplying with ones."""
        rows, columns = self.machine.matrix.reductions, self.machine.matrix.column_reductions
        tables = [rows]
        if down_columns and combine in columns:
            tables = [rows, columns] if along_rows else [columns]
        return sum(self._at_fidelity(table[combine], multiplies=combine == "add") for table in tables)

    def _at_fidelity(self, cycles: float | tuple[float, ...], multiplies: bool) -> float:
        if isinstance(cycles, tuple):
            return cycles[min(self.passes, len(cycles)) - 1]
        return cycles * (self.passes if multiplies else 1)

    def vector_cycles(self, instruction: str, form: str = "") -> float:
        vector = self.machine.vector
        is_wide = self.options.accumulate == "f32" and form != "narrow"
        listed = vector.cycles | vector.f32_cycles if is_wide else vector.cycles
        fast_form = "gelu_fast" if instruction in GELUS else "exp_fast"
        if form == "fast" and fast_form in listed:
            each = listed[fast_form]
        elif instruction in FUNCTIONS:
            each = function_cycles(instruction, listed)
        else:  # `fill` and `index` are simple operations.
            each = listed.get(instruction, listed["default"])
        faces = 1 / 2 if form in ("row", "column") else 1  # A tile's first row or column is in two of its four faces.
        return each * faces * math.prod(self.machine.tile) / vector.lanes
