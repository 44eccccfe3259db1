"""Takes over TileLang's compilation and its launches, which on a machine without a GPU would fail."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, wraps
from typing import Any

import numpy as np
from tilelang.jit import JITImpl
from tvm import tirx

from meshfold.dtypes import Array, Tensor, as_dtype
from meshfold.errors import Error
from meshfold.frontends.draft import Draft
from meshfold.frontends.lanes.launch import MAX_PROGRAMS, check_types, launch_lifted, named_tensors
from meshfold.frontends.lanes.tables import Tensors
from meshfold.frontends.launching import as_torch, current_launcher, describe, is_tensor, is_torch
from meshfold.frontends.tilelang.program import Program, size_of, type_name
from meshfold.frontends.tilelang.statements import kernels_in, run, run_program
from meshfold.support.forking import cached_property


@cache
def intercept() -> None:
    """From now on. TileLang's own compiler runs only once a kernel is used outside meshfold."""
    module: Any = sys.modules["tilelang.jit"]
    theirs = module.cached

    def deferred(func: Any, out_idx: Any = None, **options: Any) -> Deferred:
        return Deferred(func, out_idx, partial(theirs, func=func, out_idx=out_idx, **options))

    module.cached = deferred


class Deferred:
    """Stands for a compiled kernel."""

    def __init__(self, function: Any, outputs: int | Sequence[int] | None, compile: Callable[[], Any]) -> None:
        self.prim_func, self._compile = function, compile
        numbers = [outputs] if isinstance(outputs, int) else outputs or ()
        self.outputs = [number % len(function.params) for number in numbers]

    def __call__(self, *args: Any) -> Any:
        return launch(self.prim_func, self.outputs, args) if current_launcher() else self._theirs(*args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._theirs, name)

    @cached_property
    def _theirs(self) -> Any:
        return self._compile()


def as_host_function(source: Any) -> Callable[..., Any]:
    """For a `T.prim_func`, a kernel that was compiled from one, or a jitted function of tensors.

    The last tensors of a bare `T.prim_func` may be left out, and are then its results.
    """
    intercept()
    if isinstance(source, JITImpl):
        return _calling_with_torch(source)
    function, outputs = (source.prim_func, source.outputs) if isinstance(source, Deferred) else (source, [])
    names = [name for number, name in enumerate(_names_of(function)) if number not in outputs]

    def host(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *(kwargs[name] for name in names[len(args) :] if name in kwargs)]
        return launch(function, outputs or range(len(given), len(function.params)), given)

    default = inspect.Parameter.empty if outputs else None
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default) for name in names]
    host.__signature__, host.__name__ = inspect.Signature(parameters), _title_of(function)  # type: ignore[attr-defined]
    return host


def _calling_with_torch(jitted: Any) -> Callable[..., Any]:
    def given(value: Any) -> Any:
        return as_torch(value) if isinstance(value, np.ndarray) else value

    @wraps(jitted.func.orig_func)
    def host(*args: Any, **kwargs: Any) -> Any:
        result = jitted(*map(given, args), **{name: given(value) for name, value in kwargs.items()})
        if isinstance(result, Deferred):
            raise Error(f"{host.__name__} makes a kernel from sizes. Call it, and compile the kernel that it returns.")
        return result

    return host


def _names_of(function: Any) -> list[str]:
    return [function.buffer_map[each].name if each in function.buffer_map else each.name for each in function.params]


def _title_of(function: Any) -> str:
    return str(function.attrs.get("global_symbol", "kernel")) if function.attrs else "kernel"


def launch(function: Any, outputs: Sequence[int], args: Sequence[Any]) -> Any:
    """The parameters whose numbers are among `outputs` are made here, and returned."""
    title, names = _title_of(function), _names_of(function)
    place = f"{function.span.source_name.name}:{function.span.line}" if function.span else title
    inputs = [name for number, name in enumerate(names) if number not in outputs]
    if len(args) != len(inputs):
        raise Error(f"{place}: {title} takes {', '.join(inputs)}, and is given {len(args)} arguments.")
    arguments = dict(zip(inputs, args, strict=True))
    check_types(arguments, place)
    parameters = dict(zip(names, function.params, strict=True))
    buffers = {name: function.buffer_map[each] for name, each in parameters.items() if each in function.buffer_map}
    scalars = {parameters[name]: value for name, value in arguments.items() if name not in buffers}
    numbers = _numbers(buffers, arguments, place) | {key: x for key, x in scalars.items() if isinstance(x, int)}

    for name in (names[number] for number in outputs):
        if name not in buffers:
            raise Error(f"{place}: {title} needs a value for {name}.")
        tensor = _declared(buffers[name], numbers)
        array = np.zeros(tensor.shape, tensor.dtype.numpy)
        arguments[name] = as_torch(array) if any(map(is_torch, args)) else array
    held, arrays = named_tensors([(name, arguments[name]) for name in buffers], place)
    for (name, buffer), array in zip(buffers.items(), held, strict=True):
        _check(name, buffer, arrays[array], numbers, place)

    tensors, leading = {buffer.data: name for buffer, name in zip(buffers.values(), held, strict=True)}, list[Any]()
    for number, (loops, body) in enumerate(kernels_in(function.body)):
        if not loops:
            leading.append(body)
            continue
        grid = [size_of(_inlined(loop.extent, leading), numbers) for loop in loops]
        if math.prod(grid) > MAX_PROGRAMS:
            raise Error(f"{place}: the grid is {grid}; it takes at most {MAX_PROGRAMS:,} programs.")
        if 0 not in grid:
            program = partial(Program, title, function.span, grid, numbers=numbers)
            lift = partial(_lift, program, tensors, numbers | scalars, leading, loops, body)
            launch_lifted((function, number, *held, repr(list(scalars.values()))), lift, arrays, place)
    results = [arguments[names[number]] for number in outputs]
    return results[0] if len(results) == 1 else results or None


def _lift(
    start: Callable[[Tensors], Program],
    names: Mapping[Any, str],
    scalars: Mapping[Any, float],
    leading: Sequence[Any],
    loops: Sequence[Any],
    body: Any,
    tensors: Tensors,
) -> Draft:
    program = start(tensors)
    program.names |= names
    program.variables |= {key: program.constant(x, program.dtype_named(key.dtype)) for key, x in scalars.items()}
    for statement in leading:
        run(program, statement)
        if program.stores:
            raise program.refuse("this stores outside any T.Kernel. Move it into one.")
    run_program(program, loops, body)
    return program.draft


def _inlined(value: Any, leading: Sequence[Any]) -> Any:
    for statement in reversed(leading):
        if isinstance(statement, tirx.Bind):
            value = tirx.stmt_functor.substitute(value, {statement.var: statement.value})
    return value


def _numbers(buffers: Mapping[str, Any], arguments: Mapping[str, Any], place: str) -> dict[Any, int]:
    """For the sizes and strides that are variables."""
    numbers: dict[Any, int] = {}
    for name in (name for name in buffers if name in arguments):
        if not is_tensor(value := arguments[name]):
            raise Error(f"{place}: {name} is a {type(value).__name__}. Pass a tensor.")
        strides = value.stride() if is_torch(value) else [stride // value.itemsize for stride in value.strides]
        pairs = (
            *zip(buffers[name].shape, value.shape, strict=False),
            *zip(buffers[name].strides, strides, strict=False),
        )
        numbers = {size: int(given) for size, given in pairs if isinstance(size, tirx.Var)} | numbers
    return numbers


def _declared(buffer: Any, numbers: Mapping[Any, int]) -> Tensor:
    return Tensor([size_of(size, numbers) for size in buffer.shape], as_dtype(type_name(buffer.dtype)))


def _check(name: str, buffer: Any, array: Array, numbers: Mapping[Any, int], place: str) -> None:
    if (declared := _declared(buffer, numbers)) != describe(array):
        raise Error(f"{place}: {name} is {describe(array)}, but the kernel takes {declared}.")
    strides = [size_of(stride, numbers) * array.itemsize for stride in buffer.strides]
    steps = zip(array.shape, array.strides, strides, strict=False)
    if any(size > 1 and own != wanted for size, own, wanted in steps) or not (strides or array.flags.c_contiguous):
        raise Error(f"{place}: {name} does not have the strides that the kernel takes. Pass a contiguous copy.")
