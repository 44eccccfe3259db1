"""A Program's steps as calls of Metalium's compute API. A Program's register is a bank of DST, of one subblock."""

from collections.abc import Mapping
from typing import NamedTuple

from meshfold.backends.metalium import functions
from meshfold.backends.metalium.functions import float_bits
from meshfold.backends.metalium.resources import first_lane, tile_count, tile_stride
from meshfold.backends.metalium.unpacker import UnpackingWriter
from meshfold.ir import flow, tile
from meshfold.ir.expr import FALSE, Expr
from meshfold.ir.lines import Line, line_of, tested
from meshfold.ir.steps import CONSTANTS, MATRIX, UNPACKER, Immediate, Register, Step

POOLS = {"add": "SUM", "max": "MAX", "fmax": "MAX"}
ON_MATRIX = ("add", "sub", "mul")
_BROADCASTS = {"": "", "row": "_bcast_rows", "column": "_bcast_cols", "element": "_bcast_scalar"}
_REDUCED = {(False, True): "ROW", (True, False): "COL", (True, True): "SCALAR"}
"""By whether a tile's rows and its columns are among the reduced axes."""
_LINES = {"neg": "line_below", "zero": "line_equals"}


class Spot(NamedTuple):
    """One tile of a group's result."""

    position: Mapping[str, Expr]
    place: Expr
    """Within its subblock."""


class Spelling:
    """Of one step."""

    def __init__(self, step: Step, group: flow.ComputeOp, writer: UnpackingWriter) -> None:
        self.step, self.group, self.writer, self.code = step, group, writer, writer.code
        self.target = writer.buffers[group.pack.slot.data.buffer]
        self.plane = self.target.layout[-2:]
        self.over: tuple[str, ...] = ()
        """The axes along which it repeats, accumulating."""
        self.covers_subblock = False
        """Whether one call does a whole subblock, rather than one tile."""
        self.ending: list[str] = []

    def init(self, height: Expr, width: Expr) -> str:
        """Sets the unit's mode, for a subblock of this shape."""
        raise NotImplementedError

    def call(self, at: Spot, height: Expr, width: Expr) -> str:
        raise NotImplementedError

    def _include(self, header: str) -> None:
        self.writer.includes.append(f"api/compute/{header}")

    def _cbs(self, *names: str) -> str:
        return ", ".join(map(self.writer.cb, names))

    def _tile(self, buffer: str, at: Spot) -> str:
        return self.code.text(self.writer.unpack_index(self.group.sources[buffer], at.position))

    def _register(self, number: int, at: Spot) -> str:
        height, width = self.group.subblock.data
        return self.code.text(at.place + number * height * width)


def spelling_of(step: Step, group: flow.ComputeOp, writer: UnpackingWriter) -> Spelling:
    return _kind_of(step)(step, group, writer)


def _kind_of(step: Step) -> type[Spelling]:
    if step.instruction == "dot":
        return _Dot
    if step.instruction == "reduce":
        return {"across": _Across, "row": _RowMaximum}.get(step.form, _Reduction)
    if step.unit == UNPACKER:
        return _Copy
    if step.unit == MATRIX:
        return _OnMatrix
    return _Line if step.draws_line else _OnVector


def template_of(line: Line | None) -> str:
    assert line
    return f"<{line.down}, {line.across}>"


class _Copy(Spelling):
    def __init__(self, step: Step, group: flow.ComputeOp, writer: UnpackingWriter) -> None:
        super().__init__(step, group, writer)
        self.kind = "transpose" if step.instruction == "transpose" else "copy"
        self._include("transpose.h" if self.kind == "transpose" else "tile_move_copy.h")

    def init(self, height: Expr, width: Expr) -> str:
        return f"{self.kind}_init({self._cbs(*self.step.buffers)});"

    def call(self, at: Spot, height: Expr, width: Expr) -> str:
        (source,), result = self.step.buffers, self._register(self.step.result, at)
        return f"{self.kind}_tile({self._cbs(source)}, {self._tile(source, at)}, {result});"


class _OnMatrix(Spelling):
    def __init__(self, step: Step, group: flow.ComputeOp, writer: UnpackingWriter) -> None:
        super().__init__(step, group, writer)
        adds_to_zeros = step.instruction == "broadcast"
        self.function = "add" if adds_to_zeros else step.instruction
        self.sources = (CONSTANTS, *step.buffers) if adds_to_zeros else step.buffers
        self.kind = _BROADCASTS[step.form]
        self._include("bcast.h" if self.kind else "eltwise_binary.h")

    def init(self, height: Expr, width: Expr) -> str:
        return f"{self.function}{self.kind}_init({self._cbs(*self.sources)});"

    def call(self, at: Spot, height: Expr, width: Expr) -> str:
        tiles = ", ".join("ZEROS_TILE" if name == CONSTANTS else self._tile(name, at) for name in self.sources)
        result = self._register(self.step.result, at)
        return f"{self.function}_tiles{self.kind}({self._cbs(*self.sources)}, {tiles}, {result});"


class _Dot(Spelling):
    def __init__(self, step: Step, group: flow.ComputeOp, writer: UnpackingWriter) -> None:
        super().__init__(step, group, writer)
        assert group.contraction
        self.lhs, self.rhs = (writer.buffers[name] for name in step.buffers)
        self.over = group.contraction.over.data
        # One call takes the right operand's tiles from consecutive places.
        self.covers_subblock = tile_stride(self.rhs, self.plane[1]) <= 1
        self._include("matmul.h")

    def init(self, height: Expr, width: Expr) -> str:
        return f"matmul_block_init({self._cbs(*self.step.buffers)}, {self._shape(height, width)});"

    def call(self, at: Spot, height: Expr, width: Expr) -> str:
        tiles = ", ".join(self._tile(name, at) for name in self.step.buffers)
        result = self._register(self.step.result, at)
        return f"matmul_block({self._cbs(*self.step.buffers)}, {tiles}, {result}, {self._shape(height, width)});"

    def _shape(self, height: Expr, width: Expr) -> str:
        rows, depth = self.lhs.layout[-2:]
        is_transposed = self.rhs.layout[-2:] != (depth, self.plane[1])
        covered = f"{self.code.text(width)}, {self.code.text(height)}" if self.covers_subblock else "1, 1"
        return f"{int(is_transposed)}, {covered}, {max(1, tile_stride(self.lhs, rows))}"


class _Reduction(Spelling):
    def __init__(self, step: Step, group: flow.ComputeOp, writer: UnpackingWriter) -> None:
        super().__init__(step, group, writer)
        reduction = group.contraction
        assert isinstance(reduction, tile.ReduceOp)
        (self.source,), self.over = step.buffers, reduction.over.data
        rows, columns = writer.buffers[self.source].layout[-2:]
        dimension = _REDUCED[rows in self.over, columns in self.over]
        self.kind = f"<PoolType::{POOLS[reduction.combine.data]}, ReduceDim::REDUCE_{dimension}>"
        self.ending = ["reduce_uninit();"]
        self._include("reduce.h")

    def init(self, height: Expr, width: Expr) -> str:
        return f"reduce_init{self.kind}({self._cbs(self.source, CONSTANTS, self.target.name)});"

    def call(self, at: Spot, height: Expr, width: Expr) -> str:
        tiles, result = f"{self._tile(self.source, at)}, SCALER_TILE", self._register(self.step.result, at)
        return f"reduce_tile{self.kind}({self._cbs(self.source, CONSTANTS)}, {tiles}, {result});"


class _RowMaximum(Spelling):
    def __init__(self, step: Step, group: flow.ComputeOp, writer: UnpackingWriter) -> None:
        super().__init__(step, group, writer)
        (self.source,) = step.buffers
        self.columns = writer.buffers[self.source].layout[-1]
        self.ending = [f"reduce_block_max_row_uninit_runtime({self._cbs(self.source)});"]
        self._include("reduce_custom.h")

    def init(self, height: Expr, width: Expr) -> str:
        count = self.code.text(tile_count(self.writer.buffers[self.source], self.columns, self.group.span.data))
        sources = self._cbs(self.source, CONSTANTS)
        return f"reduce_block_max_row_init_runtime({self._cbs(self.target.name)}, {count}, {sources});"

    def call(self, at: Spot, height: Expr, width: Expr) -> str:
        first = self._tile(self.source, at._replace(position={**at.position, self.columns: FALSE}))
        sources, result = self._cbs(self.source, CONSTANTS), self._register(self.step.result, at)
        return f"reduce_block_max_row_runtime({sources}, {first}, {result});"


class _Across(Spelling):
    """The first tile is copied to the result, and each later one is combined with that."""

    def __init__(self, step: Step, group: flow.ComputeOp, writer: UnpackingWriter) -> None:
        super().__init__(step, group, writer)
        assert isinstance(group.contraction, tile.ReduceOp)
        self.over, self.function = group.contraction.over.data, functions.BINARY[group.contraction.combine.data]
        self._include("tile_move_copy.h")
        writer.includes.append(self.function.header)

    def init(self, height: Expr, width: Expr) -> str:
        return f"copy_init({self._cbs(*self.step.buffers)}), {self.function.init}();"

    def call(self, at: Spot, height: Expr, width: Expr) -> str:
        (source,) = self.step.buffers
        is_later = self.code.text(sum((at.position[axis] for axis in self.over), FALSE) > 0)
        result, spare = (self._register(self.step.result + number, at) for number in (0, 1))
        return (
            f"copy_tile({self._cbs(source)}, {self._tile(source, at)}, {is_later} ? {spare} : {result});\n"
            f"if ({is_later}) {self.function.function}({result}, {spare}, {result});"
        )


class _OnVector(Spelling):
    def __init__(self, step: Step, group: flow.ComputeOp, writer: UnpackingWriter) -> None:
        super().__init__(step, group, writer)
        found = functions.call_for(step, writer.resources.program.options.data.accumulate)
        assert found
        self.function = found
        writer.includes.append(found.header)

    def init(self, height: Expr, width: Expr) -> str:
        return f"{self.function.init}();"

    def call(self, at: Spot, height: Expr, width: Expr) -> str:
        step = self.step
        read = [operand.number for operand in step.operands if isinstance(operand, Register)]
        registers = [*read, step.result] if len(read) > 1 else [step.result]  # One operand is changed in place.
        numbers = [float_bits(operand.value) for operand in step.operands if isinstance(operand, Immediate)]
        if step.from_packer and step.is_relu:  # Its zero is built in.
            numbers.clear()
        if step.instruction == "index":
            numbers.append(_at_first_lane(self, step.position, at))
        arguments = [*(self._register(number, at) for number in registers), *numbers, *self.function.constants]
        return f"{self.function.function}({', '.join(arguments)});"


class _Line(Spelling):
    """`meshfold_lines.h` has these. Each sets the units' modes for itself."""

    def call(self, at: Spot, height: Expr, width: Expr) -> str:
        position, line = self.step.position, tested(self.step.position)
        is_test = line is not position
        name = _LINES[position.call.op] if is_test and position.call else "line_plus"
        registers = ", ".join(self._register(self.step.result + spare, at) for spare in (0, 1))
        number = _at_first_lane(self, -line if is_test else line, at)
        return f"{name}{template_of(line_of(line, self.plane))}({self._cbs(CONSTANTS)}, {registers}, {number});"


def _at_first_lane(spelling: Spelling, value: Expr, at: Spot) -> str:
    corner = first_lane(spelling.target, spelling.group.span.data, at.position)
    return f"bits_of({spelling.code.text(value.substitute(corner))})"
