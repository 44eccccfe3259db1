"""Instruction selection: the unit and the instruction for each operation of a compute group, before any registers."""

from dataclasses import dataclass, field, replace

import numpy as np
from xdsl.ir import Operation, SSAValue

from meshfold.dtypes import DType, bf16, boolean, fp8, i64
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import Expr
from meshfold.ir.flow import Buffer
from meshfold.ir.functions import COMBINES, GELUS
from meshfold.ir.lines import line_of, tested
from meshfold.ir.steps import MATRIX, SCALAR, UNPACKER, VECTOR, Immediate, Step, Tiles
from meshfold.ir.storage import ROWS
from meshfold.ir.tile import dtype_of
from meshfold.plan.units import Units

_BROADCASTS = {(False, False): "", (True, False): "row", (False, True): "column", (True, True): "element"}
"""What repeats, by whether an operand lacks the result's rows and its columns."""
_LEAST_SCALE = 2.0**-20
"""A fast exponential takes in only factors between this and its reciprocal."""
_LARGEST_EXACT = 256
"""Every integer up to this is a bf16."""


@dataclass(eq=False)
class Choice:
    """A step, whose operands in registers are still the choices that compute them."""

    step: Step
    source: Operation
    operands: list["Choice | Tiles | Immediate"] = field(default_factory=list)
    value: SSAValue | None = None
    """The group's value that it computes, unless it is only a part of one."""


class Selector:
    """On a core with a packer, the units hold floats and truths, and move tiles. A processor does the rest."""

    def __init__(self, units: Units, buffers: dict[str, Buffer], target: Buffer) -> None:
        self.units, self.machine, self.buffers = units, units.machine, buffers
        self.target, self.plane = target, target.layout[-2:]

    def choose(self, value: SSAValue, for_processor: bool = False) -> Choice:
        """`for_processor` says that one takes the value. It reads slots and makes constants and positions itself."""
        op = value.owner
        assert isinstance(op, Operation)
        is_leaf = not op.operands
        if self.machine.has_packer and ((is_leaf and for_processor) or self._needs_processor(op)):
            choice = self._on_processor(op)
        else:
            choice = self._on_units(op)
        choice.step, choice.value = replace(choice.step, dtype=dtype_of(value)), value
        return choice

    def _on_units(self, op: Operation) -> Choice:
        match op:
            case flow.UnpackOp():
                return Choice(self._unpacking(op), op, [_tiles(op.result)])
            case tile.ConstantOp():
                return Choice(Step("fill", VECTOR), op, [_immediate(op)])
            case tile.IndexOp():
                return self._index(op, op.index.data)
            case tile.DotOp():
                start = [self.choose(op.addend)] if op.addend else []
                return Choice(Step("dot", MATRIX), op, [_tiles(op.lhs), _tiles(op.rhs), *start])
            case tile.ReduceOp() if self._is_maximum_of_rows(op):
                return Choice(Step("reduce", MATRIX, form="row"), op, [_tiles(op.value)])
            case tile.ReduceOp():
                return Choice(self._reduction(op), op, [_tiles(op.value)])
        assert isinstance(op, tile.MapOp)
        return self._on_matrix_unit(op) or self._on_vector_unit(op)

    def _on_processor(self, op: Operation) -> Choice:
        match op:
            case flow.UnpackOp():
                return Choice(Step("unpack", SCALAR), op, [_tiles(op.result)])
            case tile.ConstantOp():
                return Choice(Step("fill", SCALAR), op, [_immediate(op)])
            case tile.IndexOp():
                return Choice(Step("index", SCALAR, position=op.index.data), op)
            case tile.DotOp() | tile.ReduceOp():
                instruction = "dot" if isinstance(op, tile.DotOp) else "reduce"
                return Choice(Step(instruction, SCALAR), op, list(map(_tiles, op.operands)))
        assert isinstance(op, tile.MapOp)
        return Choice(Step(op.function.data, SCALAR), op, [self.choose(x, for_processor=True) for x in op.arguments])

    def _needs_processor(self, op: Operation) -> bool:
        match op:
            case flow.UnpackOp():
                step = self._unpacking(op)
                moves_lanes = step.instruction == "rearrange" or (step.instruction == "transpose" and bool(step.form))
                return moves_lanes or self.buffers[op.slot.data.buffer].dtype.is_integer
            case tile.ConstantOp():
                return False
            case tile.IndexOp():
                return not _is_drawn(self._index(op, op.index.data))
            case tile.ReduceOp() if not self._reduction(op).form and not self._reduces_within_tiles(op):
                return True
        result = dtype_of(op.results[0])
        if isinstance(op, tile.MapOp) and op.function.data == "copy" and result is fp8:
            return not self.target.queue  # No unit rounds to it. A mover does, on the way out.
        return result.is_integer or any(map(self._is_exact_only_as_integer, op.operands))

    def _is_exact_only_as_integer(self, value: SSAValue) -> bool:
        """The units hold small constants, positions that they draw, and bytes that a mover has made floats."""
        op = value.owner
        assert isinstance(op, Operation)
        is_large = isinstance(op, tile.ConstantOp) and abs(op.value.data) > _LARGEST_EXACT
        return dtype_of(value).is_integer and (is_large or self._needs_processor(op))

    def _reduction(self, op: tile.ReduceOp) -> Step:
        plane = self.buffers[flow.unpacked_from(op.value)].layout[-2:]
        if self.machine.has_packer and set(plane).isdisjoint(op.over.data) and plane == self.plane:
            return Step("reduce", VECTOR, form="across")
        return Step("reduce", MATRIX if self.units.reduces_on_matrix(op.combine.data) else VECTOR)

    def _is_maximum_of_rows(self, op: tile.ReduceOp) -> bool:
        source = self.buffers[flow.unpacked_from(op.value)]
        is_along_rows = op.over.data == source.layout[-1:] and self._reduces_within_tiles(op)
        is_narrow = source.dtype is bf16 and self.units.options.accumulate == "bf16"
        return bool(self.machine.matrix.row_maximum_tiles) and op.combine.data == "max" and is_along_rows and is_narrow

    def _reduces_within_tiles(self, op: tile.ReduceOp) -> bool:
        """Whether the matrix unit can, and leaves the result as it is wanted."""
        plane = self.buffers[flow.unpacked_from(op.value)].layout[-2:]
        left = tuple(UNIT if axis in op.over.data else axis for axis in plane)
        return self.units.reduces_on_matrix(op.combine.data) and left != plane and left == self.plane

    def _unpacking(self, op: flow.UnpackOp) -> Step:
        source = self.buffers[op.slot.data.buffer]
        own = source.layout[-2:]
        if source.format != self.target.format:
            return Step("tilize" if source.format == ROWS else "untilize", UNPACKER)
        if self.machine.tile == (1, 1) or own == self.plane:
            return Step("unpack", UNPACKER)
        if set(own) - {UNIT} != set(self.plane) & set(source.axes):
            return Step("rearrange", UNPACKER)
        is_turned = any(axis not in (UNIT, wanted) for axis, wanted in zip(own, self.plane, strict=True))
        rows, columns = own[::-1] if is_turned else own
        repeated = _BROADCASTS[rows != self.plane[0], columns != self.plane[1]]
        if is_turned:
            return Step("transpose", UNPACKER, form=repeated)
        # With a packer, an operand is spread by adding it to a tile of zeros.
        adds_to_zeros = self.machine.has_packer and self.units.is_on_matrix("add")
        return Step("broadcast", MATRIX if adds_to_zeros else UNPACKER, form=repeated)

    def _on_matrix_unit(self, op: tile.MapOp) -> Choice | None:
        """It takes its operands from memory, and can broadcast only the last."""
        function = op.function.data
        unpacks = [value.owner for value in op.arguments if isinstance(value.owner, flow.UnpackOp)]
        if not self.units.is_on_matrix(function) or len(unpacks) < len(op.arguments):
            return None
        commutes = function in COMBINES
        orders = [unpacks, unpacks[::-1]] if commutes else [unpacks]
        for order in orders:
            *others, last = map(self._unpacking, order)
            if all(each.instruction == "unpack" for each in others) and last.instruction in ("unpack", "broadcast"):
                return Choice(Step(function, MATRIX, form=last.form), op, [_tiles(each.result) for each in order])
        return None

    def _on_vector_unit(self, op: tile.MapOp) -> Choice:
        function = op.function.data
        if function == "copy" and self._is_free(dtype_of(op.arguments[0]), dtype_of(op.result)):
            return Choice(Step("copy"), op, [self.no_finer_than(dtype_of(op.result), self.choose(op.arguments[0]))])
        operands: list[Choice | Tiles | Immediate] = []
        for value in op.arguments:
            if isinstance(value.owner, tile.ConstantOp) and function in self.units.immediates:
                operands.append(_immediate(value.owner))
            else:
                operands.append(self.choose(value))
        if not any(isinstance(operand, Choice) for operand in operands):  # An instruction needs a register to work on.
            operands[0] = self.choose(op.arguments[0])
        step = Step(function, VECTOR)
        if function == "exp" and self.units.options.exp == "fast":
            return self._fast_exponential(replace(step, form="fast"), op, operands[0])
        if function in GELUS:  # It would have been expanded, if the user had not asked for speed.
            step = replace(step, form="fast")
        elif function in self.machine.vector.by_faces and UNIT in self.plane:
            step = replace(step, form="column" if self.plane[1] == UNIT else "row")
        return Choice(step, op, operands)

    def no_finer_than(self, dtype: DType, choice: Choice) -> Choice:
        """For a value that is rounded to `dtype` at once."""
        is_dearer = self.units.vector_cycles("exp") > self.units.vector_cycles("exp", "narrow")
        is_wide_exponential = (choice.step.instruction, choice.step.form) == ("exp", "") and choice.step.unit == VECTOR
        if is_wide_exponential and is_dearer and dtype.is_float and dtype.significand <= bf16.significand:
            choice.step = replace(choice.step, form="narrow")
        return choice

    def _fast_exponential(self, step: Step, op: tile.MapOp, argument: "Choice | Tiles | Immediate") -> Choice:
        """It starts by scaling its argument to a power of two, so it takes in a positive factor too."""
        if self.machine.has_packer and isinstance(argument, Choice) and argument.step.instruction == "mul":
            factors = [each.value for each in argument.operands if isinstance(each, Immediate)]
            if len(factors) == 1 and _LEAST_SCALE < factors[0] < 1 / _LEAST_SCALE:
                scaled = [each for each in argument.operands if not isinstance(each, Immediate)]
                return Choice(replace(step, scale=factors[0]), op, list(scaled))
        return Choice(step, op, [argument])

    def _is_free(self, source: DType, target: DType) -> bool:
        """Unpacking and packing convert between floats. A packer's registers hold truths and positions as floats."""
        return target.is_float and (source.is_float or self.machine.has_packer)

    def _index(self, op: tile.IndexOp, position: Expr) -> Choice:
        """A core with a packer has no lane numbers. It draws straight lines, and combines those."""
        dtype = dtype_of(op.result) if position is op.index.data else _type_of(position)
        step = Step("index", VECTOR, position=position, dtype=dtype)
        if not self.machine.has_packer:
            return Choice(step, op)
        if position.variables.isdisjoint(self.plane):
            return Choice(replace(step, form="uniform"), op)
        if line_of(tested(position), self.plane):
            return Choice(replace(step, form="line"), op)
        call = position.call
        if call and call.op == "zero":
            return Choice(Step("eq", VECTOR, dtype=dtype), op, [self._index(op, call.args[0]), Immediate(0)])
        if call and call.op in ("and", "or", "min", "max"):
            return Choice(Step(call.op, VECTOR, dtype=dtype), op, [self._index(op, part) for part in call.args])
        return Choice(step, op)


def _is_drawn(choice: Choice) -> bool:
    """Whether all the positions in it are of a form that a vector unit can make."""
    is_formless = choice.step.instruction == "index" and not choice.step.form
    return not is_formless and all(_is_drawn(each) for each in choice.operands if isinstance(each, Choice))


def _type_of(part: Expr) -> DType:
    """For a part of an index expression."""
    is_test = part.call is not None and part.call.op in ("neg", "zero", "and", "or")
    return boolean if is_test else i64


def _tiles(value: SSAValue) -> Tiles:
    return Tiles(flow.unpacked_from(value))


def _immediate(op: tile.ConstantOp) -> Immediate:
    dtype = dtype_of(op.result)
    with np.errstate(over="ignore"):
        held = dtype.round(np.asarray(op.value.data))
    return Immediate(float(held) if dtype.is_float else int(held))
