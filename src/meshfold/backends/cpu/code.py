"""A builder of LLVM functions, with counted loops, vectors and intrinsics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

Value: TypeAlias = Any
Type: TypeAlias = Any

BIT, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
HALF, FLOAT, POINTER, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()


class _Bfloat(ir.Type):  # type: ignore[misc]
    """llvmlite has none."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


BFLOAT = _Bfloat()


def vector(element: Type, width: int) -> Type:
    return ir.VectorType(element, width)


def element_of(kind: Type) -> Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def shaped(element: Type, model: Value) -> Type:
    """`element`, or a vector of as many as `model` has."""
    return vector(element, model.type.count) if isinstance(model.type, ir.VectorType) else element


class Splat(ir.Constant):  # type: ignore[misc]
    """Written once rather than for each lane, which makes a module several times shorter."""

    def __init__(self, kind: Type, scalar: Value) -> None:
        self.type, self.constant = kind, scalar

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


def constant(kind: Type, value: float) -> Value:
    """`value`, in every lane if `kind` is a vector."""
    element = element_of(kind)
    scalar = ir.Constant(element, int(value) if isinstance(element, ir.IntType) else float(value))
    return scalar if kind is element else Splat(kind, scalar)


def index(value: int) -> Value:
    return ir.Constant(I64, value)


def lanes(values: Sequence[int], element: Type = I32) -> Value:
    return ir.Constant(vector(element, len(values)), list(values))


def _mangled(kind: Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_mangled(kind.element)}"
    return {POINTER: "p0", FLOAT: "f32", HALF: "f16"}.get(kind, str(kind))


class Code(ir.IRBuilder):  # type: ignore[misc]
    def __init__(self, module: Any, name: str, returns: Type = VOID, **parameters: Type) -> None:
        function = ir.Function(module, ir.FunctionType(returns, list(parameters.values())), name)
        function.attributes.add("nounwind")
        for argument, label in zip(function.args, parameters, strict=True):
            argument.name = label
        self.arguments: tuple[Value, ...] = function.args
        self._entry = ir.IRBuilder(function.append_basic_block("entry"))
        super().__init__(function.append_basic_block("start"))
        self._entry.position_before(self._entry.branch(self.block))

    def local(self, kind: Type, count: int = 1) -> Value:
        """Room on the stack, which LLVM turns into registers where it can."""
        room = self._entry.alloca(kind, count if count > 1 else None)
        room.type = POINTER
        return room

    def variable(self, first: Value) -> Value:
        room = self.local(first.type)
        self.store(first, room)
        return room

    def zeros(self, nbytes: int) -> Value:
        """The address of so many constant bytes."""
        name, kind = f"zeros.{nbytes}", ir.ArrayType(I8, nbytes)
        if name not in self.module.globals:
            array = ir.GlobalVariable(self.module, kind, name)
            array.initializer = ir.Constant(kind, None)
            array.global_constant = True
            array.linkage = "private"
            array.type = POINTER
            array.align = 8
        return self.module.globals[name]

    def at(self, pointer: Value, offset: Value | int, element: Type) -> Value:
        if isinstance(offset, int) and not offset:
            return pointer
        return self.gep(pointer, [index(offset) if isinstance(offset, int) else offset], source_etype=element)

    def plus(self, value: Value, amount: int) -> Value:
        return self.add(value, constant(value.type, amount), flags=["nsw"]) if amount else value

    def times(self, value: Value, factor: int) -> Value:
        return self.mul(value, constant(value.type, factor), flags=["nsw"]) if factor != 1 else value

    def compare(self, value: Value, relation: str, other: Value | int) -> Value:
        return self.icmp_signed(relation, value, constant(value.type, other) if isinstance(other, int) else other)

    @contextmanager
    def loop(self, count: Value | int, name: str = "loop") -> Iterator[Value]:
        """Counts from 0 up to `count`."""
        if isinstance(count, int) and count == 1:
            yield index(0)
            return
        before, body, after = self.block, self.append_basic_block(name), self.append_basic_block("done")
        end = index(count) if isinstance(count, int) else count
        self.cbranch(self.compare(end, ">", 0), body, after)
        self.position_at_end(body)
        counter = self.phi(I64, name)
        counter.add_incoming(index(0), before)
        yield counter
        following = self.add(counter, index(1), flags=["nuw", "nsw"])
        counter.add_incoming(following, self.block)
        self.cbranch(self.compare(following, "<", end), body, after)
        self.position_at_end(after)

    @contextmanager
    def forever(self) -> Iterator[Value]:
        """Gives the block that follows the loop."""
        body, after = self.append_basic_block("again"), self.append_basic_block("after")
        self.branch(body)
        self.position_at_end(body)
        yield after
        self.branch(body)
        self.position_at_end(after)

    def leave_if(self, condition: Value, after: Value) -> None:
        """Breaks out of `forever`, which gave `after`."""
        with self.when(condition):
            self.branch(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self.append_basic_block("then"), self.append_basic_block("next")
        self.cbranch(condition, body, after)
        self.position_at_end(body)
        yield
        if not self.block.is_terminated:
            self.branch(after)
        self.position_at_end(after)

    def choose(self, condition: Value, *sides: Callable[[], Value]) -> Value:
        """Runs only the first side if `condition` holds, and otherwise only the second."""
        results = []
        with self.if_else(condition) as branches:
            for branch, side in zip(branches, sides, strict=True):
                with branch:
                    results.append((side(), self.block))
        chosen = self.phi(results[0][0].type)
        for result in results:
            chosen.add_incoming(*result)
        return chosen

    def any(self, mask: Value) -> Value:
        return self.intrinsic("vector.reduce.or", mask, returns=BIT, overloads=[mask.type])

    def external(self, name: str, returns: Type, *arguments: Value) -> Value:
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(returns, [each.type for each in arguments]), name)
        return self.call(self.module.globals[name], arguments)

    def intrinsic(self, name: str, *arguments: Value, returns: Type = None, overloads: Sequence[Type] = ()) -> Value:
        """By default it returns, and is overloaded on, its first argument's type."""
        returns = arguments[0].type if returns is None else returns
        return self.external(".".join(["llvm", name, *map(_mangled, overloads or [returns])]), returns, *arguments)

    def splat(self, scalar: Value, width: int) -> Value:
        single = self.insert_element(ir.Constant(vector(scalar.type, 1), ir.Undefined), scalar, index(0))
        return self.shuffle([single], [0] * width)

    def shuffle(self, sources: Sequence[Value], picks: Sequence[int]) -> Value:
        return self.shuffle_vector(sources[0], sources[-1], lanes(picks))

    def first_lanes(self, value: Value, count: int) -> Value:
        """A single lane is a scalar, as LLVM 22 can abort on a shuffle that gives a vector of one."""
        return self.extract_element(value, index(0)) if count == 1 else self.shuffle([value], range(count))

    def pointers(self, base: Value, offsets: Value, element: Type) -> Value:
        pointers = self.at(base, offsets, element)
        pointers.type = shaped(POINTER, offsets)
        return pointers

    def gather(self, base: Value, offsets: Value, element: Type, alignment: int) -> Value:
        pointers, kind = self.pointers(base, offsets, element), shaped(element, offsets)
        arguments = pointers, constant(I32, alignment), constant(shaped(BIT, offsets), 1), constant(kind, 0)
        return self.intrinsic("masked.gather", *arguments, returns=kind, overloads=[kind, pointers.type])

    def prefetch(self, pointer: Value, locality: int = 3) -> None:
        """`locality` runs from 3, for the nearest cache, down to 1."""
        reading, data = constant(I32, 0), constant(I32, 1)
        self.intrinsic("prefetch", pointer, reading, constant(I32, locality), data, returns=VOID, overloads=[POINTER])
