"""Element-wise functions, as chains of `vectorchain` operations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xdsl.dialects import builtin
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, VectorType
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import IRDLOperation

from meshfold.backends.dfir.builder import Builder
from meshfold.backends.dfir.dialects import vectorchain
from meshfold.backends.dfir.dialects.syntax import INDEX, identity_map
from meshfold.backends.dfir.dialects.vectorchain import BinaryOperator, BinaryOperatorAttr, Comparison, ComparisonAttr
from meshfold.dtypes import DType, bf16, boolean, f16, f32, fp8, i8, i16, i32, i64
from meshfold.ir.expr import Expr, linear
from meshfold.ir.functions import identity

LANE = "lane.number"
"""The variable for a lane's place in its vector."""

ELEMENTS: dict[DType, Attribute] = {
    f32: builtin.f32,
    f16: builtin.f16,
    bf16: builtin.bf16,
    fp8: builtin.Float8E4M3FNType(),
    i8: builtin.i8,
    i16: builtin.i16,
    i32: builtin.i32,
    i64: builtin.i64,
    boolean: builtin.i1,
}
_UNARY = {
    "neg": vectorchain.NegOp,
    "floor": vectorchain.FloorOp,
    "exp": vectorchain.ExpOp,
    "log": vectorchain.LogOp,
    "recip": vectorchain.ReciprocalOp,
    "rsqrt": vectorchain.RsqrtOp,
}
_BINARY = {name: BinaryOperator(name) for name in ("add", "sub", "mul", "min", "max")}
_BINARY |= {"and": BinaryOperator.AND0, "or": BinaryOperator.OR0}
_COMPARISONS = {name: Comparison(f"compare_{name}") for name in ("eq", "lt", "le")} | {"ne": Comparison.COMPARE_NEQ}
INSTRUCTIONS = (*_UNARY, *_BINARY, *_COMPARISONS, "copy", "select")


class Inexpressible(Exception):
    """Names what the dialects have no operation for."""


class Vector(NamedTuple):
    value: SSAValue
    dtype: DType


def element_type(dtype: DType) -> Attribute:
    if dtype not in ELEMENTS:
        raise Inexpressible(f"the type {dtype}")
    return ELEMENTS[dtype]


def vector_type(dtype: DType, lanes: int) -> VectorType:
    return VectorType(element_type(dtype), [lanes])


def in_memory(dtype: DType) -> DType:
    return i8 if dtype is boolean else dtype


def accumulator(dtype: DType) -> DType:
    if dtype.is_float:
        return f32
    return dtype if dtype in (i64, boolean) else i32


def _common_type(dtypes: set[DType]) -> DType:
    if len(dtypes) > 1 and any(dtype.is_float for dtype in dtypes):
        return f32
    return max(dtypes, key=lambda dtype: (dtype.bits, dtype is i8))  # A truth takes a byte too.


class Vectors:
    def __init__(self, code: Builder, lanes: int) -> None:
        self.code, self.lanes = code, lanes

    def constant(self, number: float, dtype: DType, lanes: int = 0) -> Vector:
        return Vector(self.shuffle(self._bits([number], dtype), dtype, [0], lanes or self.lanes), dtype)

    def shuffle(
        self, source: SSAValue, dtype: DType, picks: Sequence[int], repeats: int, *scalars: SSAValue
    ) -> SSAValue:
        indices = ArrayAttr(IntegerAttr(pick, 32) for pick in picks)
        op = vectorchain.ShuffleOp(
            operands=[source, scalars, [], None],
            attributes={"indices": indices, "repetition": IntegerAttr(repeats, 32)},
            result_types=[vector_type(dtype, len(picks) * repeats)],
        )
        return self.code.pure(op)

    def cast(self, x: Vector, dtype: DType) -> Vector:
        if x.dtype is dtype:
            return x
        if dtype is boolean:
            return self.apply("ne", [x, self.constant(0, x.dtype)], boolean)
        if x.dtype is boolean:
            return self.apply("select", [x, self.constant(1, dtype), self.constant(0, dtype)], dtype)
        return self._op(vectorchain.CastOp, [x], dtype)

    def apply(self, function: str, arguments: Sequence[Vector], dtype: DType) -> Vector:
        """One of `ir.functions.FUNCTIONS`, rounded to `dtype`."""
        if function == "copy":
            return self.cast(arguments[0], dtype)
        if function == "select":
            cast = [self.cast(x, kind) for x, kind in zip(arguments, (boolean, dtype, dtype), strict=True)]
            return self._op(vectorchain.SelectionOp, cast, dtype)
        dtypes = {x.dtype for x in arguments}
        working = _common_type(dtypes if function in _COMPARISONS else dtypes | {dtype})
        return self.cast(self._call(function, *(self.cast(x, working) for x in arguments)), dtype)

    def multiply_add(self, lhs: Vector, rhs: Vector, addend: Vector) -> Vector:
        factors = [lhs, rhs] if lhs.dtype is rhs.dtype else [self.cast(x, addend.dtype) for x in (lhs, rhs)]
        return self._op(
            vectorchain.MultiplyAccumulateOp, [*factors, addend], addend.dtype, reduction_map=identity_map(1)
        )

    def combine(self, function: str, total: Vector, term: Vector) -> Vector:
        """A step of a reduction. `total` starts as the identity, and so is never a NaN that `fmax` must ignore."""
        term = self.cast(term, total.dtype)
        if function in ("fmax", "fmin"):
            term = self._unless_nan(term, self.constant(identity(function, total.dtype), total.dtype))
        return self._call(function.removeprefix("f"), total, term)

    def across_lanes(self, function: str, x: Vector) -> Vector:
        """The lanes combined, in every lane."""
        scanned = self._op(
            vectorchain.ScanOp,
            [x],
            x.dtype,
            eval_order=vectorchain.ScanOrderAttr(vectorchain.ScanOrder.LEFT_TO_RIGHT),
            gap=IntegerAttr(1, INDEX),
            reduction_op=BinaryOperatorAttr(_BINARY[function.removeprefix("f")]),
        )
        return Vector(self.shuffle(scanned.value, x.dtype, [self.lanes - 1], self.lanes), x.dtype)

    def of_position(self, value: Expr) -> Vector:
        """An expression that may depend on `LANE`, as integers or as a condition."""
        value = self.code.simplify(value)
        if LANE not in value.variables:
            if value.is_const:
                return self.constant(value.const, i32)
            return Vector(self.shuffle(self._bits([0], i32), i32, [-1], self.lanes, self.code.index(value)), i32)
        call = value.call
        if call is None:
            return self._of_sum(value)
        arguments = [self.of_position(argument) for argument in call.args]
        if call.op in ("neg", "zero"):
            return self.apply("lt" if call.op == "neg" else "eq", [*arguments, self.constant(0, i32)], boolean)
        if call.op in ("//", "%", "<<"):
            raise Inexpressible(f"'{call.op}' on the positions of a vector's lanes")
        return self.apply("mul" if call.op == "*" else call.op, arguments, boolean if call.op in ("and", "or") else i32)

    def _of_sum(self, value: Expr) -> Vector:
        """The first term that depends on `LANE`, plus all the others."""
        atom, factor = next(term for term in value.terms if LANE in linear([term]).variables)
        if atom == LANE:
            term = Vector(self._bits(range(self.lanes), i32), i32)
        else:
            term = self.of_position(linear([(atom, 1)]))
        if factor != 1:
            term = self.apply("mul", [term, self.constant(factor, i32)], i32)
        return self.apply("add", [term, self.of_position(value - linear([(atom, factor)]))], i32)

    def _call(self, function: str, *arguments: Vector) -> Vector:
        dtype = arguments[0].dtype
        if function in _BINARY:
            operator = BinaryOperatorAttr(_BINARY[function])
            return self._op(vectorchain.BinaryOp, arguments, dtype, binary_op=operator, op_specific_map=identity_map(1))
        if function in _COMPARISONS:
            return self._op(
                vectorchain.CompareOp, arguments, boolean, compare_op=ComparisonAttr(_COMPARISONS[function])
            )
        if function in _UNARY:
            return self._op(_UNARY[function], arguments, dtype)
        raise Inexpressible(f"the function {function}")

    def _unless_nan(self, x: Vector, otherwise: Vector) -> Vector:
        return self._op(vectorchain.SelectionOp, [self._call("eq", x, x), x, otherwise], x.dtype)

    def _op(
        self, kind: type[IRDLOperation], arguments: Sequence[Vector], dtype: DType, **attributes: Attribute
    ) -> Vector:
        types = [vector_type(dtype, self.lanes)]
        op = kind.create(operands=[x.value for x in arguments], attributes=attributes, result_types=types)
        return Vector(self.code.pure(op), dtype)

    def _bits(self, numbers: Sequence[float], dtype: DType) -> SSAValue:
        with np.errstate(over="ignore"):
            patterns = np.array(numbers).astype(dtype.numpy).view(f"uint{dtype.bits}").tolist()
        value = ArrayAttr(IntegerAttr(pattern, 64) for pattern in patterns)
        return self.code.pure(
            vectorchain.BitstreamOp(attributes={"value": value}, result_types=[vector_type(dtype, len(numbers))])
        )
