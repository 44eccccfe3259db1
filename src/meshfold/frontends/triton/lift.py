"""Interprets TTIR once, symbolically, and records its data operations as a draft Kernel.

Integers and pointers stay expressions. Each load gives its dimensions fresh axes, and an operation that
lines two dimensions up makes their axes one. Tensors are still flat, and blocks are still the GPU's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from xdsl.dialects.builtin import DenseArrayBase, FileLineColLoc, IntegerAttr, StringAttr, UnregisteredOp
from xdsl.ir import Block, Operation, SSAValue

from meshfold.dtypes import DType, boolean
from meshfold.errors import Error
from meshfold.frontends.draft import Draft
from meshfold.frontends.triton import operations
from meshfold.frontends.triton.values import (
    Data,
    Known,
    Symbolic,
    element_name,
    element_of,
    lane,
    parse_number,
    shape_of,
)
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import like
from meshfold.ir.expr import FALSE, TRUE, Expr, ceil_div, expr, maximum, var
from meshfold.ir.functions import COMBINES
from meshfold.ir.ranges import bounds, simplify
from meshfold.ir.simplify import constant_of

Op = TypeVar("Op", bound=Operation)
_IGNORED = ("tt.return", "scf.yield", "tt.print", "llvm.intr.assume", "ttg.barrier", "gpu.barrier")


def lift(function: Operation, arguments: Mapping[str, Any], tensors: Mapping[str, str], grid: Sequence[int]) -> Draft:
    return _Lifter(function, (*grid, 1, 1)[:3]).lift(arguments, tensors)


def _name(op: Operation) -> str:
    return op.op_name.data if isinstance(op, UnregisteredOp) else op.name


def _setting(op: Operation, key: str) -> Any:
    held = op.properties[key]
    if isinstance(held, DenseArrayBase):
        return held.get_values()
    return held.value.data if isinstance(held, IntegerAttr) else held.data if isinstance(held, StringAttr) else held


class _Lifter:
    def __init__(self, function: Operation, grid: Sequence[int]) -> None:
        self.function = self.source = function
        self.block = Block()
        self.draft = Draft(_setting(function, "sym_name"), self.block, function.location)
        self.ids = [self.draft.new_axis(f"program{axis}", count) for axis, count in enumerate(grid)]
        self.draft.grid += self.ids
        self.known: dict[SSAValue, Known] = {}
        self.reached = TRUE
        """The condition under which the current operation runs."""

    def lift(self, arguments: Mapping[str, Any], tensors: Mapping[str, str]) -> Draft:
        body = self.function.regions[0].blocks[0]
        for value in body.args:
            name = str(value.name_hint)
            self.known[value] = (
                Symbolic(expr(0), tensors[name]) if name in tensors else self._constant(arguments[name], value)
            )
        self._run(body)
        return self.draft

    def _run(self, block: Block) -> list[Known]:
        for op in block.ops:
            if isinstance(op.location, FileLineColLoc):
                self.source = op
            if _name(op) in _IGNORED:
                continue
            operands = [self.known[operand] for operand in op.operands]
            handler = getattr(self, "_" + _name(op).replace(".", "_"), self._elementwise)
            results = handler(op, *operands)
            self.known.update(zip(op.results, results if isinstance(results, list) else [results], strict=True))
            for value in op.results:
                if isinstance(known := self.known[value], Symbolic) and not known.tensor and not shape_of(value):
                    self.draft.scalars[known.expr] = value.name_hint or self.draft.scalars.get(known.expr, "")
        assert block.last_op
        return [self.known[operand] for operand in block.last_op.operands]

    def _arith_constant(self, op: Operation) -> Known:
        text = _setting(op, "value")
        if "[" in text:
            raise self._refuse("a constant with differing elements is not supported.")
        return self._constant(parse_number(text, self._dtype(op.results[0])), op.results[0])

    def _constant(self, number: float, value: SSAValue) -> Known:
        if not self._dtype(value).is_float:
            return Symbolic(expr(int(number)))
        return Data(self._emit(tile.ConstantOp(float(number), self._dtype(value))).result, ("",) * len(shape_of(value)))

    def _tt_get_program_id(self, op: Operation) -> Known:
        return Symbolic(self._simple(var(self.ids[_setting(op, "axis")])))

    def _tt_get_num_programs(self, op: Operation) -> Known:
        return Symbolic(expr(self.draft.extents[self.ids[_setting(op, "axis")]]))

    def _tt_make_range(self, op: Operation) -> Known:
        return Symbolic(self._simple(var(lane(0)) + _setting(op, "start"), op.results[0]))

    def _tt_splat(self, op: Operation, scalar: Known) -> Known:
        return self._rearranged(scalar, {}, op)

    def _tt_broadcast(self, op: Operation, value: Known) -> Known:
        return value

    def _tt_expand_dims(self, op: Operation, value: Known) -> Known:
        axis = _setting(op, "axis")
        return self._rearranged(value, {d: d + (d >= axis) for d in range(len(shape_of(op.operands[0])))}, op)

    def _tt_trans(self, op: Operation, value: Known) -> Known:
        return self._rearranged(value, {old: new for new, old in enumerate(_setting(op, "order"))}, op)

    def _tt_reshape(self, op: Operation, value: Known) -> Known:
        old, new = ({d: n for d, n in enumerate(shape_of(side)) if n > 1} for side in (op.operands[0], op.results[0]))
        if list(old.values()) != list(new.values()):
            raise self._refuse("a reshape that splits or joins dimensions is not supported.")
        return self._rearranged(value, dict(zip(old, new, strict=True)), op)

    def _rearranged(self, value: Known, places: dict[int, int], op: Operation) -> Known:
        if isinstance(value, Symbolic):
            return value.moved(places)
        moved = {new: value.dims[old] for old, new in places.items()}
        return Data(value.value, tuple(moved.get(d, "") for d in range(len(shape_of(op.results[0])))))

    def _tt_addptr(self, op: Operation, pointer: Symbolic, offset: Known) -> Known:
        return replace(pointer, expr=pointer.expr + self._index(offset, "an address"))

    def _tt_load(
        self, op: Operation, pointer: Symbolic, mask: Known | None = None, other: Known | None = None
    ) -> Known:
        access, dims = self._access(pointer, mask, op.operands[0])
        fill = 0.0 if other is None else self._number(other)
        loaded = Data(
            self._emit(tile.LoadOp(replace(access, fill=fill or 0.0), self._dtype(op.results[0]))).result, dims
        )
        return (
            loaded
            if fill is not None
            else self._map(
                "select", [mask, loaded, other], [*op.operands[1:2], *op.results, *op.results], op.results[0]
            )
        )

    def _tt_store(self, op: Operation, pointer: Symbolic, value: Known, mask: Known | None = None) -> list[Known]:
        access, dims = self._access(pointer, mask, op.operands[0])
        data = self._data(value, op.operands[1])
        self._line_up([dims, data.dims])
        self._emit(tile.StoreOp(data.value, access))
        return []

    def _access(self, pointer: Symbolic, mask: Known | None, like_value: SSAValue) -> tuple[Access, tuple[str, ...]]:
        valid = self.reached & (TRUE if mask is None else self._index(mask, "a mask"))
        (offset, valid), dims = self._on_axes([pointer.expr, valid], like_value)
        return Access(pointer.tensor, (offset,), valid), dims

    def _tt_bitcast(self, op: Operation, value: Known) -> Known:
        """Triton reads and writes booleans as bytes."""
        if not (isinstance(value, Symbolic) and value.tensor and element_name(op.operands[0]) == "i1"):
            raise self._refuse("reinterpreting bits is not supported.")
        return value

    def _tt_dot(self, op: Operation, *operands: Known) -> Known:
        lhs, rhs, addend = (self._data(known, value) for known, value in zip(operands, op.operands, strict=True))
        lhs, rhs = self._varying(lhs, -1, op.operands[0]), self._varying(rhs, -2, op.operands[1])
        (depth,) = self._line_up([lhs.dims[-1:], rhs.dims[-2:-1]])
        dims = self._line_up([(*lhs.dims[:-1], ""), (*rhs.dims[:-2], "", rhs.dims[-1]), addend.dims])
        self.draft.distinct.append(((*dims, depth), self.source))
        return Data(
            self._emit(tile.DotOp(lhs.value, rhs.value, [depth], self._dtype(op.results[0]), addend.value)).result, dims
        )

    def _tt_reduce(self, op: Operation, *operands: Known) -> Known:
        step, *rest = op.regions[0].block.ops
        combine = operations.FUNCTIONS.get(_name(step), "")
        if len(operands) > 1 or len(rest) > 1 or combine not in COMBINES:
            raise self._refuse("only sums, products, maxima and minima can be reduced; this combine is not one.")
        axis = _setting(op, "axis")
        data = self._varying(self._data(operands[0], op.operands[0]), axis, op.operands[0])
        reduced = self._emit(tile.ReduceOp(combine, data.value, [data.dims[axis]], self._dtype(op.results[0])))
        return Data(reduced.result, data.dims[:axis] + data.dims[axis + 1 :])

    def _math_fma(self, op: Operation, a: Known, b: Known, c: Known) -> Known:
        same = [op.results[0]] * 2
        return self._map("add", [self._map("mul", [a, b], same, same[0]), c], same, same[0])

    def _tt_clampf(self, op: Operation, x: Known, low: Known, high: Known) -> Known:
        same, prefix = [op.results[0]] * 2, "" if _setting(op, "propagateNan") else "f"
        return self._map(f"{prefix}min", [self._map(f"{prefix}max", [x, low], same, same[0]), high], same, same[0])

    def _scf_if(self, op: Operation, condition: Known) -> list[Known]:
        """Both branches run, with the condition as a mask on their loads and stores."""
        test = self._index(condition, "a condition")
        if test.is_const:
            return self._branch(op.regions[0 if test == TRUE else 1].blocks, TRUE)
        taken, other = (self._branch(region.blocks, c) for region, c in zip(op.regions, (test, ~test), strict=True))
        choices = [([condition, *pair], value) for *pair, value in zip(taken, other, op.results, strict=True)]
        return [
            self._on_indices("select", operands, value)
            or self._map("select", operands, [op.operands[0], value, value], value)
            for operands, value in choices
        ]

    def _cf_cond_br(self, op: Operation, condition: Known, *passed: Known) -> list[Known]:
        """An early return."""
        if passed or any(
            not block.last_op or _name(block.last_op) not in ("tt.return", "cf.cond_br") for block in op.successors
        ):
            raise self._refuse("this control flow is not supported. Return early only at the top of the kernel.")
        test = self._index(condition, "a condition")
        for block, reached in zip(op.successors, (test, ~test), strict=True):
            self._branch([block], reached)
        return []

    def _branch(self, blocks: Sequence[Block], condition: Expr) -> list[Known]:
        outer, self.reached = self.reached, self.reached & condition
        results = self._run(blocks[0]) if blocks and self.reached != FALSE else []
        self.reached = outer
        return results

    def _scf_for(self, op: Operation, *operands: Known) -> list[Known]:
        start, end, stride = (self._index(bound, "a loop's bound") for bound in operands[:3])
        if not stride.is_const or stride.const < 1:
            raise self._refuse("a loop's step must be the same positive number in every program.")
        body, initial = op.regions[0].block, list(operands[3:])
        trips = self._simple(maximum(ceil_div(end - start, stride), 0))
        if trips.is_const and trips.const <= 1:
            self.known.update(zip(body.args, [Symbolic(start), *initial], strict=True))
            return self._run(body) if trips.const else initial
        if (program := next((i for i in self.ids if start == var(i)), None)) and self._strides_over_grid(
            op, program, end, stride
        ):
            self.known[body.args[0]] = Symbolic(
                self.draft.extend_grid(program, body.args[0].name_hint or "i", end.const)
            )
            return self._run(body)
        axis = self.draft.new_axis(body.args[0].name_hint or "i", max(1, bounds(trips, self.draft.extents)[1]))
        self.known[body.args[0]] = Symbolic(start + var(axis) * stride)
        return self._loop(op, axis, trips, initial)

    def _strides_over_grid(self, op: Operation, program: str, end: Expr, stride: Expr) -> bool:
        """Whether a persistent kernel's loop only stands in for more programs."""
        stores = [sum(_name(each) == "tt.store" for each in root.walk()) for root in (op, self.function)]
        is_whole_kernel = op.parent_op() is self.function and not op.results and stores[0] == stores[1]
        return is_whole_kernel and end.is_const and end.const > 0 and stride == expr(self.draft.extents[program])

    def _loop(self, op: Operation, axis: str, trips: Expr, initial: list[Known]) -> list[Known]:
        body = op.regions[0].block
        steps = self._steps(body, axis, initial)
        carried = {n: self._carried(first, body.args[n + 1]) for n, first in enumerate(initial) if n not in steps}
        block, yielded = self._trace_body(body, initial, {n: step * var(axis) for n, step in steps.items()}, carried)
        self.source = op
        loop = self._emit(tile.ForOp(axis, trips, [first.value for first in carried.values()], block))
        finals = {n: Data(final, dims) for n, final, dims in zip(carried, loop.final, yielded, strict=True)}
        for n, final in finals.items():
            final.value.name_hint = op.results[n].name_hint
        return [finals.get(n) or _advanced(first, steps[n] * trips) for n, first in enumerate(initial)]

    def _steps(self, body: Block, axis: str, initial: list[Known]) -> dict[int, Expr]:
        """Runs the body on trial, to find the integers and pointers that advance by a fixed amount."""
        marks = {n: var(f"carried.c{id(body)}_{n}") for n, first in enumerate(initial) if isinstance(first, Symbolic)}
        if not marks:
            return {}
        outer, self.block = self.block, Block()
        for n, (value, first) in enumerate(zip(body.args[1:], initial, strict=True)):
            self.known[value] = replace(first, expr=marks[n]) if isinstance(first, Symbolic) else first
        with self.draft.on_trial():
            results = self._run(body)
        self.block.erase(safe_erase=False)
        self.block, varying = outer, {axis}.union(*(mark.variables for mark in marks.values()))
        steps = {}
        for n, mark in marks.items():
            first, following = initial[n], results[n]
            assert isinstance(first, Symbolic)
            if (
                isinstance(following, Symbolic)
                and following.tensor == first.tensor
                and not (following.expr - mark).variables & varying
            ):
                steps[n] = following.expr - mark
            elif first.tensor:
                raise self._refuse("a pointer that is carried round a loop must advance by the same amount each time.")
        return steps

    def _carried(self, first: Known, like_value: SSAValue) -> Data:
        data = self._data(first, like_value)
        dims = tuple(
            dim or (self.draft.new_axis("lane", size) if size > 1 else "")
            for dim, size in zip(data.dims, shape_of(like_value), strict=True)
        )
        number = constant_of(data.value)
        return Data(
            data.value
            if number is None
            else self._emit(tile.ConstantOp(number, self._dtype(like_value), filter(None, dims))).result,
            dims,
        )

    def _trace_body(
        self, body: Block, initial: list[Known], advances: dict[int, Expr], carried: dict[int, Data]
    ) -> tuple[Block, list[tuple[str, ...]]]:
        outer, self.block = self.block, Block(arg_types=[first.value.type for first in carried.values()])
        for n, advance in advances.items():
            self.known[body.args[n + 1]] = _advanced(initial[n], advance)
        for (n, first), argument in zip(carried.items(), self.block.args, strict=True):
            self.known[body.args[n + 1]] = Data(argument, first.dims)
        results = self._run(body)
        following = [self._data(results[n], body.args[n + 1]) for n in carried]
        dims = [self._line_up([first.dims, then.dims]) for first, then in zip(carried.values(), following, strict=True)]
        self._emit(tile.YieldOp([data.value for data in following]))
        block, self.block = self.block, outer
        return block, dims

    def _elementwise(self, op: Operation, *known: Known) -> Known:
        name, operands, values = _name(op), list(known), list(op.operands)
        if name == "tt.extern_elementwise":
            name = _setting(op, "symbol")
        function = operations.FUNCTIONS.get(name)
        if name in operations.COMPARISONS:
            function = operations.COMPARISONS[name].get(_setting(op, "predicate"))
        elif name in operations.FROM_UNSIGNED and element_name(values[0]) == "i1":
            function = "copy"
        if function is None or ("rounding" in op.properties and _setting(op, "rounding") != 1):
            raise self._refuse(f"Triton's {name} is not supported here. See docs/triton.md for what is.")
        if function in operations.SWAPPED:
            function, operands, values = operations.SWAPPED[function], operands[::-1], values[::-1]
        return self._on_indices(function, operands, op.results[0]) or self._map(
            function, operands, values, op.results[0]
        )

    def _on_indices(self, function: str, operands: Sequence[Known], result: SSAValue) -> Symbolic | None:
        symbolic = [operand for operand in operands if isinstance(operand, Symbolic)]
        if any(operand.tensor for operand in symbolic):
            raise self._refuse("pointers can only be offset, loaded from and stored to.")
        dtype = self._dtype(result)
        table = operations.ON_INDICES | (operations.ON_CONDITIONS if dtype is boolean else {}) | {"copy": lambda x: x}
        if len(symbolic) < len(operands) or dtype.is_float or function not in table:
            return None
        value = self._simple(table[function](*(operand.expr for operand in symbolic)), result)
        # Expressions do not wrap round, so what overflows its type is computed as data.
        low, high = bounds(value, self._extents(result))
        overflows = dtype is not boolean and 2 ** (dtype.bits - 1) <= max(high, -low - 1) < 2**61
        return None if overflows else Symbolic(value)

    def _map(self, function: str, operands: Sequence[Any], values: Sequence[SSAValue], result: SSAValue) -> Data:
        if (
            function == "select"
            and isinstance(operands[0], Symbolic)
            and (fill := self._number(operands[2])) is not None
        ):
            (keep,), dims = self._on_axes([operands[0].expr], result)
            kept = self._data(operands[1], result)
            return Data(self._emit(tile.MaskOp(kept.value, keep, fill)).result, self._line_up([dims, kept.dims]))
        data = [self._data(operand, value) for operand, value in zip(operands, values, strict=True)]
        dims = self._line_up([each.dims for each in data if each.dims] or [()])
        return Data(self._emit(tile.MapOp(function, [each.value for each in data], self._dtype(result))).result, dims)

    def _data(self, known: Known, like_value: SSAValue) -> Data:
        if isinstance(known, Data):
            return known
        (index,), dims = self._on_axes([known.expr], like_value)
        dtype = self._dtype(like_value)
        return Data(
            self._emit(tile.ConstantOp(index.const, dtype) if index.is_const else tile.IndexOp(index, dtype)).result,
            dims,
        )

    def _varying(self, data: Data, dimension: int, like_value: SSAValue) -> Data:
        """`data` with an axis along a dimension that is about to be summed over."""
        if data.dims[dimension]:
            return data
        dims = list(data.dims)
        dims[dimension] = self.draft.new_axis("lane", shape_of(like_value)[dimension])
        everywhere = self._emit(tile.ConstantOp(1, boolean, [dims[dimension]])).result
        return Data(
            self._emit(tile.MapOp("select", [everywhere, data.value, data.value], tile.dtype_of(data.value))).result,
            tuple(dims),
        )

    def _on_axes(self, exprs: list[Expr], like_value: SSAValue) -> tuple[list[Expr], tuple[str, ...]]:
        used = frozenset().union(*(each.variables for each in exprs))
        dims = tuple(
            self.draft.new_axis("lane", size) if lane(d) in used else "" for d, size in enumerate(shape_of(like_value))
        )
        return [each.substitute({lane(d): var(dim) for d, dim in enumerate(dims) if dim}) for each in exprs], dims

    def _line_up(self, all_dims: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
        dims = tuple(self.draft.unite(list(filter(None, column))) for column in zip(*all_dims, strict=True))
        self.draft.distinct.append((dims, self.source))
        return dims

    def _index(self, known: Known, role: str) -> Expr:
        if isinstance(known, Data):
            raise self._refuse(
                f"{role} here depends on loaded data, on bit operations, or on arithmetic that overflows its type, "
                "which is not supported. Build it from program ids, ranges and scalar arguments."
            )
        return known.expr

    def _number(self, known: Known) -> float | None:
        return (
            constant_of(known.value) if isinstance(known, Data) else known.expr.const if known.expr.is_const else None
        )

    def _extents(self, like_value: SSAValue | None) -> dict[str, int]:
        return self.draft.extents | {lane(d): size for d, size in enumerate(shape_of(like_value) if like_value else ())}

    def _simple(self, value: Expr, like_value: SSAValue | None = None) -> Expr:
        return simplify(value, self._extents(like_value))

    def _dtype(self, value: SSAValue) -> DType:
        if dtype := element_of(value):
            return dtype
        raise self._refuse(f"the type {element_name(value)} is not supported. Use f32, f16, bf16, fp8, i8, i32 or i64.")

    def _emit(self, op: Op) -> Op:
        self.block.add_op(like(self.source, op))
        return op

    def _refuse(self, message: str) -> Error:
        return tile.refuse(self.source, message)


def _advanced(first: Known, by: Expr) -> Known:
    assert isinstance(first, Symbolic)
    return replace(first, expr=first.expr + by)
