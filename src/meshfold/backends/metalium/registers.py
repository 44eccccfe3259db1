"""A compute group's tree as a list of steps on banks of DST, each bank holding one subblock."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xdsl.ir import Operation, SSAValue

from meshfold.backends.metalium import functions
from meshfold.backends.metalium.functions import float_bits
from meshfold.backends.metalium.lines import first_lane, line_of
from meshfold.backends.metalium.resources import CONSTANTS, tile_stride
from meshfold.dtypes import boolean
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import Expr
from meshfold.ir.flow import Slot

if TYPE_CHECKING:
    from meshfold.backends.metalium.compute import ComputeWriter

_POOLS = {"add": "SUM", "max": "MAX", "fmax": "MAX"}
_BROADCASTS = {(True, False): "rows", (False, True): "cols", (True, True): "scalar"}


@dataclass(frozen=True)
class Place:
    """Where a step is: at a tile of the result."""

    position: Mapping[str, Expr]
    register: Callable[[int], str]
    """The index in DST of this tile, in each bank."""


@dataclass(frozen=True)
class Step:
    init: str
    """May mention `{height}` and `{width}`, of the subblock. Empty if `call` makes its own."""
    call: Callable[[Place], str]
    sources: tuple[str, ...] = ()
    """The buffers that go to SrcA and to SrcB."""
    over: tuple[str, ...] = ()
    """The axes along which it repeats, accumulating."""
    covers_subblock: bool = False
    """Whether one call does a whole subblock, rather than one tile."""
    uninit: str = ""
    """Undoes a part of `init` that later steps would not."""


class Tree:
    def __init__(self, op: flow.ComputeOp, writer: "ComputeWriter") -> None:
        self.op, self.writer, self.buffers = op, writer, writer.buffers
        self.target = self.buffers[op.pack.slot.data.buffer]
        self.plane = self.target.layout[-2:]
        self.steps: list[Step] = []
        self.used: set[int] = set()
        self._evaluate(op.pack.value, 0)

    def _evaluate(self, value: SSAValue, bank: int) -> None:
        """Leaves `value` in `bank`, and may overwrite the banks above."""
        op = value.owner
        assert isinstance(op, Operation)
        dtype = tile.dtype_of(value)
        if not (dtype.is_float or dtype is boolean or isinstance(op, tile.ConstantOp | tile.IndexOp)):
            raise tile.refuse(op, f"the Metalium back end does not compute with {dtype}. Use floats.")
        match op:
            case flow.UnpackOp():
                self._unpack(op, bank)
            case tile.ConstantOp():
                self._fill(op.value.data, bank)
            case tile.IndexOp():
                self._index(op, op.index.data, bank)
            case tile.DotOp():
                self._dot(op, bank)
            case tile.ReduceOp():
                self._reduce(op, bank)
            case tile.MapOp():
                self._map(op, bank)
            case _:
                raise tile.refuse(op, f"the Metalium back end has no {op.name}. Write it with other operations.")
        self.used.add(bank)

    def _unpack(self, op: flow.UnpackOp, bank: int) -> None:
        slot = op.slot.data
        cb, plane = self.writer.cb(slot.buffer), self.buffers[slot.buffer].layout[-2:]
        if plane != self.plane and plane == self.plane[::-1]:
            kind = "transpose"
        elif broadcast := self._broadcast(op):
            # Adding to a tile of zeros spreads the operand, whatever its type.
            self._on_matrix_unit("add", None, slot, broadcast, bank)
            return
        else:
            kind = "copy"
        self._include("transpose.h" if kind == "transpose" else "tile_move_copy.h")
        self.steps.append(
            Step(
                f"{kind}_init({cb});",
                lambda at: f"{kind}_tile({cb}, {self._tile(slot, at)}, {at.register(bank)});",
                (slot.buffer,),
            )
        )

    def _broadcast(self, op: flow.UnpackOp) -> str:
        """Metalium's name for how an operand repeats within the result's tiles, or '' if it does not."""
        buffer = self.buffers[op.slot.data.buffer]
        sides = list(zip(buffer.layout[-2:], self.plane, strict=True))
        if any(own not in (UNIT, wanted) for own, wanted in sides) or set(buffer.layout[:-2]) & set(self.plane):
            raise tile.refuse(
                self.op,
                f"a value laid out as {list(buffer.layout)} is needed as {list(self.target.layout)}, and Metalium only "
                "transposes within tiles. Keep the same two axes last in every tensor.",
            )
        return _BROADCASTS.get((sides[0][0] != sides[0][1], sides[1][0] != sides[1][1]), "")

    def _on_matrix_unit(self, function: str, left: Slot | None, right: Slot, broadcast: str, bank: int) -> None:
        if function == "mul" and bank in self.used:
            self._fill(0, bank)  # The matrix unit adds its products to what is there.
        self._include("bcast.h" if broadcast else "eltwise_binary.h")
        sources = (left.buffer if left else CONSTANTS, right.buffer)
        cbs = ", ".join(map(self.writer.cb, sources))
        kind = f"_bcast_{broadcast}" if broadcast else ""

        def call(at: Place) -> str:
            tiles = f"{self._tile(left, at) if left else 'ZEROS_TILE'}, {self._tile(right, at)}"
            return f"{function}_tiles{kind}({cbs}, {tiles}, {at.register(bank)});"

        self.steps.append(Step(f"{function}{kind}_init({cbs});", call, sources))

    def _index(self, op: tile.IndexOp, value: Expr, bank: int) -> None:
        def at_first_lane(number: Expr) -> Callable[[Place], str]:
            span, code = self.op.span.data, self.writer.code
            return lambda at: f"bits_of({code.text(number.substitute(first_lane(self.target, span, at.position)))})"

        kind, operands = (value.call.op, value.call.args) if value.call else ("", (value,))
        if value.variables.isdisjoint(self.plane):
            self._on_vector_unit(functions.FILL, [bank], at_first_lane(value))
        elif len(operands) == 1 and (line := line_of(operands[0], self.target)):
            draw = f"draw_line{line}({self.writer.cb(CONSTANTS)}"
            self.steps.append(
                Step("", lambda at: f"{draw}, {at.register(bank)}, {at.register(bank + 1)});", (CONSTANTS, CONSTANTS))
            )
            self.used.add(bank + 1)
            call, number = (
                (functions.INDEX_TESTS[kind], -operands[0]) if kind else (functions.WITH_SCALAR["add"], value)
            )
            self._on_vector_unit(call, [bank], at_first_lane(number))
        elif kind == "zero":
            self._index(op, operands[0], bank)
            self._on_vector_unit(functions.INDEX_TESTS[kind], [bank], float_bits(0))
        elif kind in functions.BINARY:
            for held, operand in enumerate(operands):
                self._index(op, operand, bank + held)
            self._on_vector_unit(functions.BINARY[kind], [bank, bank + 1, bank])
        else:
            raise tile.refuse(op, f"the Metalium back end cannot make `{value}` as data. Pass it as a tensor.")
        self.used.add(bank)

    def _dot(self, op: tile.DotOp, bank: int) -> None:
        left, right = _slot(op.lhs), _slot(op.rhs)
        lhs, rhs = self.buffers[left.buffer], self.buffers[right.buffer]
        (rows, depth), columns = lhs.layout[-2:], self.plane[1]
        transposed = rhs.layout[-2:] != (depth, columns)
        if depth not in op.over.data or rows != self.plane[0] or (transposed and rhs.layout[-2:] != (columns, depth)):
            raise tile.refuse(
                op,
                f"the matrix unit cannot multiply {list(lhs.layout)} by {list(rhs.layout)} into "
                f"{list(self.target.layout)}. Sum over one of the last two dimensions of each side.",
            )
        assert bank not in self.used
        self._include("matmul.h")
        cbs = f"{self.writer.cb(left.buffer)}, {self.writer.cb(right.buffer)}"
        # One call takes the right operand's tiles from consecutive places.
        whole = tile_stride(rhs, columns) <= 1
        shape = f"{int(transposed)}, {'{width}, {height}' if whole else '1, 1'}, {max(1, tile_stride(lhs, rows))}"

        def call(at: Place) -> str:
            return (
                f"matmul_block({cbs}, {self._tile(left, at)}, {self._tile(right, at)}, {at.register(bank)}, {shape});"
            )

        self.steps.append(Step(f"matmul_block_init({cbs}, {shape});", call, (rhs.name, lhs.name), op.over.data, whole))

    def _reduce(self, op: tile.ReduceOp, bank: int) -> None:
        slot, over = _slot(op.value), op.over.data
        rows, columns = self.buffers[slot.buffer].layout[-2:]
        dimension = {(False, True): "ROW", (True, False): "COL", (True, True): "SCALAR"}.get(
            (rows in over, columns in over)
        )
        if op.combine.data not in _POOLS:
            raise tile.refuse(op, f"the matrix unit cannot reduce by {op.combine.data}. It has sum and max.")
        if not dimension or self.plane != tuple(UNIT if axis in over else axis for axis in (rows, columns)):
            raise tile.refuse(
                op, f"the matrix unit reduces within tiles, not over {tile.names(over)}. Make that a last dimension."
            )
        assert bank not in self.used
        self._include("reduce.h")
        pool = _POOLS[op.combine.data]
        kind, cbs = f"<PoolType::{pool}, ReduceDim::REDUCE_{dimension}>", (slot.buffer, CONSTANTS)
        named = ", ".join(map(self.writer.cb, cbs))
        self.steps.append(
            Step(
                f"reduce_init{kind}({named}, {self.writer.cb(self.target.name)});",
                lambda at: f"reduce_tile{kind}({named}, {self._tile(slot, at)}, SCALER_TILE, {at.register(bank)});",
                cbs[::-1] if (pool, dimension) == ("SUM", "ROW") else cbs,
                over,
                uninit="reduce_uninit();",
            )
        )

    def _map(self, op: tile.MapOp, bank: int) -> None:
        function, operands = op.function.data, list(op.arguments)
        if function == "div" and _constant(operands[0]) == 1:
            function, operands = "recip", operands[1:]
        elif function == "div" and (divisor := _constant(operands[1])):
            self._evaluate(operands[0], bank)
            self._on_vector_unit(functions.WITH_SCALAR["mul"], [bank], float_bits(1 / divisor))
            return
        if function == "copy" and tile.dtype_of(op.result).is_float:
            self._evaluate(operands[0], bank)
        elif function == "copy" and tile.dtype_of(op.result) is boolean:
            self._evaluate(operands[0], bank)
            self._on_vector_unit(functions.TO_TRUTH, [bank])
        elif function in functions.UNARY:
            fast = function == "exp" and self.writer.options.exp == "fast"
            self._evaluate(operands[0], bank)
            self._on_vector_unit(functions.FAST_EXP if fast else functions.UNARY[function], [bank])
        elif function == "select":
            call, held = functions.SELECT, "Float32" if self.writer.options.accumulate == "f32" else "Float16_b"
            self._of_several(call._replace(function=call.function.format(held)), operands, bank)
        elif function in functions.BINARY:
            self._binary(function, *operands, bank=bank)
        else:
            known = ", ".join(sorted({*functions.UNARY, *functions.BINARY, "select"} - {"rsub"}))
            raise tile.refuse(op, f"the Metalium back end has no {function}. Write it with these: {known}.")

    def _binary(self, function: str, left: SSAValue, right: SSAValue, *, bank: int) -> None:
        if function in ("add", "sub", "mul"):
            for first, second in [(left, right), (right, left)][: 1 if function == "sub" else 2]:
                one, other = first.owner, second.owner
                if isinstance(one, flow.UnpackOp) and isinstance(other, flow.UnpackOp) and not self._broadcast(one):
                    self._on_matrix_unit(function, one.slot.data, other.slot.data, self._broadcast(other), bank)
                    return
        if function in functions.SWAPPED and _priority(right) > _priority(left):
            function, left, right = functions.SWAPPED[function], right, left
        if (scalar := _constant(right)) is not None and function in functions.WITH_SCALAR:
            self._evaluate(left, bank)
            self._on_vector_unit(functions.WITH_SCALAR[function], [bank], float_bits(scalar))
        else:
            self._of_several(functions.BINARY[function], [left, right], bank)

    def _of_several(self, call: functions.Call, operands: Sequence[SSAValue], bank: int) -> None:
        """A contraction goes first, because it adds to what its bank holds."""
        order = sorted(range(len(operands)), key=lambda position: not _contracts(operands[position]))
        for held, position in enumerate(order):
            self._evaluate(operands[position], bank + held)
        self._on_vector_unit(call, [*(bank + order.index(position) for position in range(len(operands))), bank])

    def _fill(self, value: float, bank: int) -> None:
        self._on_vector_unit(functions.FILL, [bank], float_bits(value))

    def _on_vector_unit(self, call: functions.Call, banks: Sequence[int], *more: str | Callable[[Place], str]) -> None:
        def spelled(at: Place) -> str:
            numbers = [each if isinstance(each, str) else each(at) for each in (*more, *call.constants)]
            return f"{call.function}({', '.join([*map(at.register, banks), *numbers])});"

        self.writer.includes.append(call.header)
        self.steps.append(Step(f"{call.init}();", spelled))

    def _tile(self, slot: Slot, at: Place) -> str:
        return self.writer.code.text(self.writer.unpack_index(slot, at.position))

    def _include(self, header: str) -> None:
        self.writer.includes.append(f"api/compute/{header}")


def _slot(value: SSAValue) -> Slot:
    assert isinstance(value.owner, flow.UnpackOp)
    return value.owner.slot.data


def _constant(value: SSAValue) -> float | None:
    return value.owner.value.data if isinstance(value.owner, tile.ConstantOp) else None


def _operands(value: SSAValue) -> Sequence[SSAValue]:
    return value.owner.operands if isinstance(value.owner, tile.MapOp) else ()


def _contracts(value: SSAValue) -> bool:
    return isinstance(value.owner, tile.DotOp | tile.ReduceOp) or any(map(_contracts, _operands(value)))


def _banks(value: SSAValue) -> int:
    """No fewer than evaluating `value` takes."""
    return max((held + _banks(operand) for held, operand in enumerate(_operands(value))), default=1)


def _priority(value: SSAValue) -> tuple[bool, bool, int]:
    return _contracts(value), _constant(value) is None, _banks(value)
