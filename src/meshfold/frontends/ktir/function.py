"""A KTIR function as a source: called with its tensors and scalars, it launches its kernels."""

import inspect
import itertools
import keyword
import math
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.ir import Block

from meshfold import dtypes
from meshfold.dtypes import Array, i64
from meshfold.errors import Error, unknown
from meshfold.files import read_text
from meshfold.frontends.draft import Draft
from meshfold.frontends.ktir import control, elementwise, launches, memory, programs, shapes, structured
from meshfold.frontends.ktir.lifter import Lifter, Memory, Trace
from meshfold.frontends.ktir.syntax import Function, Op, read_functions
from meshfold.frontends.ktir.values import ARGUMENT, Asking, Element, Index, Site, Tensor, dtype_of, missing
from meshfold.frontends.launching import as_array, current_launcher, describe, is_tensor
from meshfold.frontends.recover import Strided
from meshfold.ir.attributes import location
from meshfold.ir.expr import FALSE, Expr, expr, var
from meshfold.ir.tile import Kernel
from meshfold.mlir_syntax import Constant, Type

MAX_PROGRAMS = 1 << 24
_MOST_SWIZZLED = 1 << 12
_DEEPEST_RECURSION = 20_000
_SUMS = ("arith.addi", "arith.index_cast", "arith.index_castui")
_HANDLERS = {
    name: handler
    for module in (control, elementwise, memory, programs, shapes, structured)
    for name, handler in module.HANDLERS.items()
}


def read_ktir(path: Path, name: str = "") -> "KtirFunction":
    """The function of that name, or the file's only one."""
    functions = {each.name: each for each in read_functions(read_text(path), str(path), _HANDLERS)}
    if name and name not in functions:
        raise unknown("function", name, functions, str(path))
    first, *others = functions.values()
    if others and not name:
        raise Error(f"{others[0].place}: this file has several functions. Name one, as in {path}:{first.name}.")
    return KtirFunction(functions[name] if name else first)


class KtirFunction:
    """Its parameters are the function's arguments, then the tensors whose addresses are constants."""

    def __init__(self, function: Function) -> None:
        self.__name__, self.function = function.name, function
        self.op = Op("func.func", function.place, [])
        self.names: dict[str, str] = {}
        """The parameter for each of the function's arguments, and for each constant that is an address."""
        for argument, _ in function.body.arguments:
            self._name(argument.name)
        self.addresses: dict[str, int] = {}
        self.bases = {op: self._base(op) for op in function.body.walk() if op.name == "ktdp.construct_memory_view"}
        self.tensors = [name for name in self.names.values() if name in {base for base, _ in self.bases.values()}]
        self.__signature__ = inspect.Signature(
            [
                inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
                for name in self.names.values()
            ]
        )
        self.may_shift = False
        """Whether an integer argument may go without a value, if all that it does is move addresses."""
        self._traces: dict[str, Trace] = {}
        self._kernels: dict[str, list[Kernel]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.__signature__.bind(*args, **kwargs).arguments
        tensors, launcher = self.tensors_for(arguments), current_launcher()
        assert launcher
        arrays = {name: self._array(name, arguments.get(name), tensor) for name, tensor in tensors.items()}
        kernels = self.kernels(arguments)
        written = [name for name in arrays if any(name in kernel.outputs for kernel in kernels)]
        for name in written:
            for other in (
                other for other in arrays if other != name and np.may_share_memory(arrays[name], arrays[other])
            ):
                raise self.op.error(f"{name} is written, and shares its memory with {other}. Pass a copy of one.")
            if not arrays[name].flags.writeable:
                raise self.op.error(f"{name} is written by the kernel, but its array is read-only. Pass a copy.")
        for kernel in kernels:
            launcher(kernel, {name: arrays[name].reshape(tensor.shape) for name, tensor in kernel.tensors.items()})
        results = tuple(arguments[name] if is_tensor(arguments.get(name)) else arrays[name] for name in written)
        return results[0] if len(results) == 1 else results

    def kernels(self, arguments: Mapping[str, Any]) -> list[Kernel]:
        trace, arrays = self.trace(arguments), {}
        for name, tensor in self.tensors_for(arguments).items():
            own = _shape(trace.memories[name])
            shape = own if tensor.size == math.prod(own) else tensor.shape
            arrays[name] = Strided((), (), tensor.dtype).with_shape(shape)
        if (key := repr((self._scalars(arguments), arrays))) not in self._kernels:
            with self._deep_recursion():
                self._kernels[key] = launches.kernels(trace, arrays)
        return self._kernels[key]

    def tensors_for(self, arguments: Mapping[str, Any]) -> dict[str, dtypes.Tensor]:
        """As the caller gives them, else as their views describe them."""
        found = {}
        for name, memory_ in (
            (name, known) for name in self.tensors if (known := self.trace(arguments).memories.get(name))
        ):
            found[name] = own = dtypes.Tensor(_shape(memory_), memory_.dtype)
            if (given := arguments.get(name)) is not None:
                found[name] = describe(given) if is_tensor(given) else dtypes.Tensor((0,), own.dtype)
                if found[name].dtype is not own.dtype or found[name].size < (
                    1 if memory_.is_gathered else memory_.reach
                ):
                    shown = found[name] if is_tensor(given) else given
                    raise self.op.error(
                        f"{name} is {shown}, but its views make it the tensor {own}. Give that, or leave it out."
                    )
        return found

    def inputs(self, arguments: Mapping[str, Any]) -> dict[str, tuple[dtypes.Tensor, int]]:
        """The tensors that are read but not given. With each, the size of what it indexes, or 0."""
        memories = self.trace(arguments).memories
        return {
            name: (tensor, memories[name].indexes)
            for name, tensor in self.tensors_for(arguments).items()
            if memories[name].is_read and arguments.get(name) is None
        }

    def in_scratchpads(self, arguments: Mapping[str, Any]) -> list[str]:
        return [name for name, known in self.trace(arguments).memories.items() if known.is_local]

    def start_addresses(self, arguments: Mapping[str, Any]) -> dict[str, Expr]:
        """In elements, as expressions of the arguments. An address in a scratchpad is not kept."""
        memories, plain = self.trace(arguments).memories, {ARGUMENT + name: var(name) for name in self.names.values()}
        return {
            name: (expr(self.addresses[name]) if name in self.addresses and not memories[name].is_local else var(name))
            + (FALSE if (shift := memories[name].shift) is None else shift.substitute(plain))
            for name in self.tensors_for(arguments)
        }

    def trace(self, arguments: Mapping[str, Any]) -> Trace:
        if (key := self._scalars(arguments)) not in self._traces:
            with self._deep_recursion():
                self._traces[key] = self._lift(arguments)
        return self._traces[key]

    def _scalars(self, arguments: Mapping[str, Any]) -> str:
        return repr([(name, arguments.get(name)) for name in self.names.values() if name not in self.tensors])

    def _lift(self, arguments: Mapping[str, Any]) -> Trace:
        function, place = self.function, self.function.place
        draft = Draft(function.name, Block(), location(place.file, place.line), most_programs=_MOST_SWIZZLED)
        draft.grid += [draft.new_axis("", count) for count in self._grid()]
        trace, start = Trace(draft, self.bases), Site(self.op, ())
        trace.body.append(start)
        lifter = Lifter(trace, _HANDLERS, start, trace.body)
        values = [
            self._argument(lifter, self.names[use.name], kind, arguments) for use, kind in function.body.arguments
        ]
        lifter.run(function.body, values, self.op)
        if not trace.stores:
            raise self.op.error(f"{function.name} stores nothing, so there is nothing to plan.")
        for known in trace.memories.values():
            if not self.may_shift and known.shift is not None and known.shift.variables:
                raise missing(self.op, min(known.shift.variables).removeprefix(ARGUMENT))
        return trace

    def _grid(self) -> list[int]:
        given = self.function.attributes.get("grid", (1,))
        counts = (
            [each.value if isinstance(each, Constant) else each for each in given] if isinstance(given, tuple) else []
        )
        if not counts or not all(type(each) is int and each > 0 for each in counts) or math.prod(counts) > MAX_PROGRAMS:
            raise self.op.error(
                f"the grid must be a list of positive counts, of at most {MAX_PROGRAMS:,} programs in all."
            )
        return counts

    def _argument(self, lifter: Lifter, name: str, kind: Type | None, arguments: Mapping[str, Any]) -> Tensor:
        assert kind
        dtype, given = dtype_of(kind, self.op), arguments.get(name)
        if kind.element:
            raise self.op.error(f"the argument {name} is a {kind.name}. Pass an address, and make a view of it.")
        if name in self.tensors:
            return lifter.scalar(FALSE, i64)
        if given is None:

            def refuse(index: Index, ask: Asking) -> Element:
                raise missing(self.op, name)

            return lifter.tensor((), dtype, refuse) if dtype.is_float else lifter.scalar(var(ARGUMENT + name), dtype)
        fits = isinstance(given, int | np.integer) and abs(int(given)) < 1 << (64 if dtype.is_float else dtype.bits) - 1
        if not fits and not (dtype.is_float and isinstance(given, float | np.floating)):
            shown = describe(given) if is_tensor(given) else repr(given)
            raise self.op.error(f"{name} is {shown}, which is no {kind}.")
        return elementwise.constant(lifter, given, dtype)

    def _array(self, name: str, given: Any, tensor: dtypes.Tensor) -> Array:
        array = np.zeros(tensor.shape, tensor.dtype.numpy) if given is None else as_array(given)
        if not array.flags.c_contiguous:
            raise self.op.error(
                f"{name} stands for memory, which its views give the strides of. Pass a contiguous copy."
            )
        return array

    def _name(self, value: str, key: str = "") -> str:
        if (key := key or value) not in self.names:
            name = re.sub(r"\W", "_", value[1:], flags=re.ASCII)
            name = f"arg{name}" if name[0].isdigit() else name
            while keyword.iskeyword(name) or name in self.names.values():
                name += "_"
            self.names[key] = name
        return self.names[key]

    def _base(self, view: Op) -> tuple[str, int]:
        """The tensor that a view lies in: the argument, else the constant, that its address is a sum with."""
        ops = list(self.function.body.walk())
        made = {name: op for op in ops if op.place < view.place for name in op.results}
        terms, pending = dict[str, None](), [view.operands[0].name]
        while pending:
            if (value := pending.pop()) not in terms:
                terms[value] = None
                if value in made and made[value].name in _SUMS:
                    pending += [use.name for use in reversed(made[value].operands)]
        counted = {name for op in ops if not op.regions and op.name not in (*_SUMS, view.name) for name in op.mentions}
        pointers = {use.name for use, _ in self.function.body.arguments} - counted
        for value in (value for value in terms if value in pointers and value not in made):
            return self._name(value), 0
        for value in terms:
            number = made[value].settings.get("value") if value in made else None
            if isinstance(number, Constant) and type(number.value) is int:
                return self._constant_base(view, value, number.value), number.value
        raise view.error(
            "a view's address must be a constant or an argument that serves for nothing else, perhaps plus an offset."
        )

    def _constant_base(self, view: Op, value: str, address: int) -> str:
        """Each memory has addresses of its own."""
        key = f"{address} in {view.settings.get('memory_space')}"
        if key not in self.names:
            self.addresses[self._name(value, key)] = address
        return self.names[key]

    @contextmanager
    def _deep_recursion(self) -> Iterator[None]:
        """Asking for an element goes as deep as the chain of operations that it comes of."""
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _DEEPEST_RECURSION))
        try:
            yield
        except RecursionError:
            raise self.op.error(
                "a chain of operations in this function is too long. Split the kernel in two."
            ) from None
        finally:
            sys.setrecursionlimit(limit)


def _shape(known: Memory) -> tuple[int, ...]:
    """A tensor's dimensions in the order of memory, if its first view's strides nest. Else it is flat."""
    strides = [stride for stride in known.strides if stride]
    pairs = list(itertools.pairwise(strides))
    if not strides or strides[-1] != 1 or any(outer % inner for outer, inner in pairs):
        return (known.reach,)
    return (-(-known.reach // strides[0]), *(outer // inner for outer, inner in pairs))
