"""The `@mf.kernel` decorator: traces a function to a Kernel, and binds arrays to its tensors."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

import numpy as np

from meshfold.dtypes import Array, BlockFloat
from meshfold.errors import Error
from meshfold.frontends.dsl import trace as tracing
from meshfold.frontends.dsl.rewriting import with_carried_variables
from meshfold.frontends.dsl.values import TensorRef, varying
from meshfold.frontends.launching import (
    Launcher,
    as_array,
    as_torch,
    check_written,
    current_launcher,
    defined_at,
    describe,
    is_tensor,
    is_torch,
)
from meshfold.ir.attributes import location
from meshfold.ir.binding import with_lengths
from meshfold.ir.expr import TRUE
from meshfold.ir.independence import check_block_independence
from meshfold.ir.lengths import in_words
from meshfold.ir.periods import is_inside
from meshfold.ir.simplify import infer_combines, simplify_block, widen_types
from meshfold.ir.tile import Kernel, Signature, refuse
from meshfold.ir.verify import verify_kernel
from meshfold.support.forking import cached_property


@dataclass(frozen=True)
class Traced:
    """A DSL function for arguments of fixed shapes."""

    kernel: Kernel
    returned: Any

    @property
    def results(self) -> Sequence[Any]:
        return self.returned if isinstance(self.returned, tuple | list) else [self.returned]

    def call(self, arguments: Mapping[str, Any], launcher: Launcher) -> Any:
        given = {name: as_array(value) for name, value in arguments.items() if is_tensor(value)}
        arrays: dict[str, Array] = {}
        for name, tensor in self.kernel.tensors.items():
            if name not in given:
                arrays[name] = np.zeros(tensor.shape, tensor.dtype.numpy)
            elif isinstance(tensor.dtype, BlockFloat):
                arrays[name] = tensor.dtype.round(given[name].reshape(tensor.shape))
            else:
                arrays[name] = given[name].astype(tensor.dtype.numpy, copy=False).reshape(tensor.shape)
        written = [name for name in self.kernel.outputs if name in given]
        for name in written:
            check_written(name, given, self.kernel.title.data)
        launcher(self.kernel, arrays)
        for name in written:
            given[name][...] = arrays[name].reshape(given[name].shape)

        def result(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(result, value))
            if not isinstance(value, TensorRef):
                return value
            array = (arrays | given)[value.name].reshape(value.shape)
            return as_torch(array) if any(map(is_torch, arguments.values())) else array

        return result(self.returned)


class _Kind(NamedTuple):
    words: str
    accepts: Callable[[Any], bool]


_KINDS = {
    TensorRef: _Kind("a tensor, such as 64x64:bf16", is_tensor),
    bool: _Kind("true or false", lambda value: isinstance(value, Integral) and value in (0, 1)),
    int: _Kind("a whole number", lambda value: isinstance(value, Integral)),
    float: _Kind("a number", lambda value: isinstance(value, Real)),
    NoneType: _Kind("None", lambda value: value is None),
}
"""By annotation."""


def _check_kinds(function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    """Where the function's annotations say what an argument is, as the library's do."""
    for name, hint in inspect.get_annotations(function).items():
        origin: object = get_origin(hint)
        options = get_args(hint) if origin in (Union, UnionType) else (hint,)
        if name not in arguments or not all(isinstance(each, type) and each in _KINDS for each in options):
            continue
        value = arguments[name]
        if not any(_KINDS[each].accepts(value) for each in options):
            given = describe(value) if is_tensor(value) else repr(value)
            raise Error(f"{function.__name__}: {name} is {given}. Pass {_KINDS[options[0]].words}.")


def _check_lengths(kernel: Kernel) -> None:
    """An access that keeps within the largest shape may still leave a smaller one."""
    for op in kernel.accesses:
        access = op.access.data
        for dimension, (index, size) in enumerate(zip(access.index, kernel.tensors[access.tensor].sizes, strict=True)):
            is_plain = access.valid == TRUE and not index.lookups and index.with_dims(index.dims).is_affine
            if is_plain and not is_inside(index, TRUE, size, kernel.signature.data.axes):
                raise refuse(
                    op,
                    f"in some calls, index {in_words(index)} leaves dimension {dimension} of {access.tensor}, which "
                    f"has {size} elements. Check the shapes, or mask the access.",
                )


class KernelFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __reduce__(self) -> str:
        """By name, as a plain function is."""
        return self._function.__qualname__

    @cached_property
    def _rewritten(self) -> Callable[..., Any]:
        return with_carried_variables(self._function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Within another kernel, runs as a part of it. Within `mf.on`, is planned and run."""
        if tracing.active.get():
            return self._rewritten(*args, **kwargs)
        launcher = current_launcher()
        if launcher is None:
            raise Error(f"{self._function.__name__} needs a machine. Call it under mf.on(target), or use mf.compile.")
        arguments = inspect.signature(self._function).bind(*args, **kwargs).arguments
        return self.trace(arguments).call(arguments, launcher)

    def trace(self, arguments: Mapping[str, Any]) -> Traced:
        _check_kinds(self._function, arguments)
        tensors = {name: describe(value) for name, value in arguments.items() if is_tensor(value)}
        refs = {name: TensorRef(name, varying(tensor.sizes), tensor.dtype) for name, tensor in tensors.items()}
        bound = inspect.BoundArguments(inspect.signature(self._function), {**arguments, **refs})
        trace = tracing.Trace()
        trace.names += tensors
        token = tracing.active.set(trace)
        try:
            returned = self._rewritten(*bound.args, **bound.kwargs)
        finally:
            tracing.active.reset(token)

        traced = Traced(self._kernel_of(trace), returned)
        for value in traced.results:
            if isinstance(value, TensorRef) and value.name not in (*tensors, *traced.kernel.outputs):
                raise Error(f"{defined_at(self._function)}: {value.name} is returned, but nothing is stored to it.")
        return traced

    def _kernel_of(self, trace: tracing.Trace) -> Kernel:
        if trace.grid is None or trace.open_blocks:
            raise Error(f"{defined_at(self._function)}: a kernel runs `for ... in mf.grid(...)` once, to its end.")
        parameters = tuple(trace.tensors[name] for name in trace.names if name in trace.tensors)
        signature = Signature(parameters, tuple(trace.axes.values()), trace.grid)
        kernel = Kernel(self._function.__name__, signature, trace.body)
        code = self._function.__code__
        kernel.location = location(code.co_filename, code.co_firstlineno)
        widen_types(trace.body)
        simplify_block(trace.body)
        verify_kernel(kernel)
        _check_lengths(kernel)
        check_block_independence(with_lengths(kernel, kernel.dims) if kernel.dims else kernel)
        infer_combines(kernel)
        return kernel


def kernel(function: Callable[..., Any]) -> KernelFunction:
    """Marks a function as a kernel in meshfold's DSL."""
    return KernelFunction(function)
