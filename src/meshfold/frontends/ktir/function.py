"""A KTIR function as a source: called with its tensors and scalars, it launches its kernels."""

import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.ir import Block

from meshfold import dtypes
from meshfold.dtypes import Array, DType, boolean, i64
from meshfold.errors import Error, unknown
from meshfold.frontends.draft import MAX_PROGRAMS, Draft
from meshfold.frontends.ktir import control, elementwise, launches, memory, programs, shapes, structured, tiles, views
from meshfold.frontends.ktir.lifter import Lifter, Trace
from meshfold.frontends.ktir.parameters import Parameters
from meshfold.frontends.ktir.syntax import Function, Op, read_functions
from meshfold.frontends.ktir.values import ARGUMENT, Asking, Element, Index, Site, Tensor, dtype_of, missing
from meshfold.frontends.launching import as_array, check_written, current_launcher, describe, is_tensor
from meshfold.frontends.strided import Strided
from meshfold.ir.attributes import location
from meshfold.ir.expr import FALSE, Expr, expr, var
from meshfold.ir.module import Launch, Module, View, variables_for
from meshfold.ir.tile import Kernel
from meshfold.support.files import read_text
from meshfold.support.mlir_syntax import Constant, Type

_MOST_SWIZZLED = 1 << 12
_DEEPEST_RECURSION = 20_000
_HANDLERS = {
    name: handler
    for module in (control, elementwise, memory, programs, shapes, structured, tiles, views)
    for name, handler in module.HANDLERS.items()
}
Arguments = Mapping[str, Any]


def read_ktir(path: Path, name: str = "", may_shift: bool = False) -> "KtirFunction":
    """The function of that name, or the file's only one."""
    functions = {each.name: each for each in read_functions(read_text(path), str(path), _HANDLERS)}
    if name and name not in functions:
        raise unknown("function", name, functions, str(path))
    first, *others = functions.values()
    if others and not name:
        raise Error(f"{others[0].place}: this file has several functions. Name one, as in {path}:{first.name}.")
    return KtirFunction(functions[name] if name else first, may_shift)


class KtirFunction:
    """Any argument may be left out. A scalar is missed only when its value is needed.

    With `may_shift`, an integer argument may go without a value if all that it does is move addresses.
    """

    def __init__(self, function: Function, may_shift: bool = False) -> None:
        self.function, self.parameters = function, Parameters(function)
        self.op = Op("func.func", function.place, [])
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        optional = [inspect.Parameter(name, kind, default=None) for name in self.parameters.names]
        self.__signature__ = inspect.Signature(optional)
        self.__name__ = function.name
        self._may_shift = may_shift
        self._traces: dict[str, Trace] = {}
        self._kernels: dict[str, list[Kernel]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the tensors that are written."""
        arguments, launcher = self.__signature__.bind(*args, **kwargs).arguments, current_launcher()
        assert launcher
        arrays = {}
        for name, tensor in self.tensors_for(arguments).items():
            given = arguments.get(name)
            arrays[name] = np.zeros(tensor.shape, tensor.dtype.numpy) if given is None else as_array(given)
        kernels = self.kernels(arguments)
        written = [name for name in arrays if any(name in kernel.outputs for kernel in kernels)]
        self._check_arrays(arrays, written)
        for kernel in kernels:
            launcher(kernel, {name: arrays[name].reshape(tensor.shape) for name, tensor in kernel.tensors.items()})
        results = tuple(arguments[name] if is_tensor(arguments.get(name)) else arrays[name] for name in written)
        return results[0] if len(results) == 1 else results

    def kernels(self, arguments: Arguments) -> list[Kernel]:
        trace, arrays = self._trace(arguments), {}
        for name, tensor in self.tensors_for(arguments).items():
            own = trace.memories[name].tensor
            arrays[name] = Strided.dense(own.shape if tensor.size == own.size else tensor.shape, own.dtype)
        key = self._scalars(arguments) + repr(arrays)
        if key not in self._kernels:
            with self._deep_recursion():
                self._kernels[key] = launches.kernels(trace, arrays)
        return self._kernels[key]

    def tensors_for(self, arguments: Arguments) -> dict[str, dtypes.Tensor]:
        """As the caller gives them, else as their views describe them."""
        memories, found = self._trace(arguments).memories, {}
        for name in (name for name in self.parameters.tensors if name in memories):
            known, given = memories[name], arguments.get(name)
            if given is None:
                given = known.tensor
            elif is_tensor(given):
                given = describe(given)
            least = 1 if known.is_gathered else known.reach
            if not isinstance(given, dtypes.Tensor) or given.dtype is not known.dtype or given.size < least:
                raise self.op.error(
                    f"{name} is {given}, but its views make it the tensor {known.tensor}. Give that, or leave it out."
                )
            found[name] = given
        return found

    def inputs(self, arguments: Arguments) -> dict[str, tuple[dtypes.Tensor, int]]:
        """The tensors that are read but not given. With each, the size of what it indexes, or 0."""
        memories = self._trace(arguments).memories
        return {
            name: (tensor, memories[name].indexes)
            for name, tensor in self.tensors_for(arguments).items()
            if memories[name].is_read and arguments.get(name) is None
        }

    def to_module(self, given: Arguments) -> Module:
        """`given` has a Tensor for each tensor that the caller passes. The Module returns those that are written."""
        tensors, kernels = self.tensors_for(given), self.kernels(given)
        outputs = {name for kernel in kernels for name in kernel.outputs}
        written = [View(name, tensor.shape) for name, tensor in tensors.items() if name in outputs]
        variables = variables_for(given, {name: tensors[name] for name in tensors if name not in given}, written)
        for name, known in self._trace(given).memories.items():
            if known.is_local and name in variables:
                variables[name] = replace(variables[name], layout="l1")
        return Module(
            name=self.__name__,
            parameters=given,
            variables=variables,
            launches=list(map(Launch.by_name, kernels)),
            returned=written if len(written) > 1 else written[0],
            addresses=self._start_addresses(given),
        )

    def _start_addresses(self, arguments: Arguments) -> dict[str, Expr]:
        """In elements, as expressions of the arguments. An address in a scratchpad is not kept."""
        memories, fixed = self._trace(arguments).memories, self.parameters.addresses
        plain = {ARGUMENT + name: var(name) for name in self.parameters.scalars}
        starts = {}
        for name in self.tensors_for(arguments):
            start = expr(fixed[name]) if name in fixed and not memories[name].is_local else var(name)
            shift = memories[name].shift
            starts[name] = start if shift is None else start + shift.substitute(plain)
        return starts

    def _check_arrays(self, arrays: Mapping[str, Array], written: list[str]) -> None:
        for name, array in arrays.items():
            if not array.flags.c_contiguous:
                raise self.op.error(f"{name} stands for memory, whose strides its views give. Pass a contiguous copy.")
        for name in written:
            check_written(name, arrays, str(self.op.place))

    def _scalars(self, arguments: Arguments) -> str:
        return repr([arguments.get(name) for name in self.parameters.scalars])

    def _trace(self, arguments: Arguments) -> Trace:
        key = self._scalars(arguments)
        if key not in self._traces:
            with self._deep_recursion():
                self._traces[key] = self._lift(arguments)
        return self._traces[key]

    def _lift(self, arguments: Arguments) -> Trace:
        function, place, names = self.function, self.function.place, self.parameters.of_arguments
        draft = Draft(function.name, Block(), location(place.file, place.line), most_programs=_MOST_SWIZZLED)
        draft.grid += [draft.new_axis("", count) for count in self._grid()]
        start = Site(self.op, ())
        trace = Trace(draft, self.parameters.bases, [start])
        lifter = Lifter(trace, _HANDLERS, start, trace.body)
        values = [self._argument(lifter, names[use.name], kind, arguments) for use, kind in function.body.arguments]
        lifter.run(function.body, values, self.op)
        if not trace.stores:
            raise self.op.error(f"{function.name} stores nothing, so there is nothing to plan.")
        for known in trace.memories.values():
            if not self._may_shift and known.shift is not None and known.shift.variables:
                raise missing(self.op, min(known.shift.variables).removeprefix(ARGUMENT))
        return trace

    def _grid(self) -> list[int]:
        given = self.function.attributes.get("grid", (1,))
        listed = given if isinstance(given, tuple) else ()
        counts = [each.value if isinstance(each, Constant) else each for each in listed]
        if not counts or not all(type(each) is int and each > 0 for each in counts) or math.prod(counts) > MAX_PROGRAMS:
            raise self.op.error(f"the grid must list positive counts, of at most {MAX_PROGRAMS:,} programs in all.")
        return counts

    def _argument(self, lifter: Lifter, name: str, kind: Type | None, arguments: Arguments) -> Tensor:
        def refuse(index: Index, ask: Asking) -> Element:
            raise missing(self.op, name)

        assert kind
        dtype, given = dtype_of(kind, self.op), arguments.get(name)
        if kind.element:
            raise self.op.error(f"the argument {name} is a {kind.name}. Pass an address, and make a view of it.")
        if name in self.parameters.tensors:
            return lifter.scalar(FALSE, i64)
        if given is None:
            return lifter.tensor((), dtype, refuse) if dtype.is_float else lifter.scalar(var(ARGUMENT + name), dtype)
        if not _is_number_of(dtype, given):
            shown = describe(given) if is_tensor(given) else repr(given)
            raise self.op.error(f"{name} is {shown}, which is no {kind}.")
        return elementwise.constant(lifter, given, dtype)

    @contextmanager
    def _deep_recursion(self) -> Iterator[None]:
        """Asking for an element goes as deep as the chain of operations that it comes of."""
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _DEEPEST_RECURSION))
        try:
            yield
        except RecursionError:
            raise self.op.error("a chain of operations here is too long. Split the kernel in two.") from None
        finally:
            sys.setrecursionlimit(limit)


def _is_number_of(dtype: DType, given: object) -> bool:
    if isinstance(given, float | np.floating):
        return dtype.is_float
    if not isinstance(given, int | np.integer | np.bool_):
        return False
    if dtype is boolean:
        return int(given) in (0, 1)
    limits = np.iinfo((i64 if dtype.is_float else dtype).numpy)
    return limits.min <= int(given) <= limits.max
