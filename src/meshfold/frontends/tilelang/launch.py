"""Binds a call's arguments to a TileLang function's buffers, and launches each `T.Kernel` in it."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from meshfold.dtypes import Array, Tensor, as_dtype
from meshfold.errors import Error
from meshfold.frontends.draft import MAX_PROGRAMS, Draft
from meshfold.frontends.lanes.launch import launch_lifted, named_tensors
from meshfold.frontends.lanes.tables import Tensors
from meshfold.frontends.launching import as_torch, describe, is_tensor, is_torch
from meshfold.frontends.tilelang.program import Program, size_of, type_name
from meshfold.frontends.tilelang.statements import kernels_in, run, run_program


class _Call(NamedTuple):
    function: Any
    names: dict[Any, str]
    """Of the tensors, by their buffers' memory."""
    scalars: dict[Any, float]
    """The other arguments, by their variables."""
    numbers: dict[Any, int]
    """The integers that sizes may be made of, by their variables."""


def names_of(function: Any) -> list[str]:
    return [function.buffer_map[each].name if each in function.buffer_map else each.name for each in function.params]


def title_of(function: Any) -> str:
    return str(function.attrs.get("global_symbol", "kernel")) if function.attrs else "kernel"


def launch(function: Any, outputs: Sequence[int], args: Sequence[Any]) -> Any:
    """The parameters whose numbers are among `outputs` are made here, and returned."""
    title, names = title_of(function), names_of(function)
    place = f"{function.span.source_name.name}:{function.span.line}" if function.span else title
    inputs = [name for number, name in enumerate(names) if number not in outputs]
    if len(args) != len(inputs):
        raise Error(f"{place}: {title} takes {', '.join(inputs)}, and is given {len(args)} arguments.")
    arguments = dict(zip(inputs, args, strict=True))
    _check_types(arguments, place)
    parameters = dict(zip(names, function.params, strict=True))
    buffers = {name: function.buffer_map[each] for name, each in parameters.items() if each in function.buffer_map}
    scalars = {parameters[name]: value for name, value in arguments.items() if name not in buffers}
    integers = {variable: int(value) for variable, value in scalars.items() if "int" in str(variable.dtype)}
    numbers = _variable_sizes(buffers, arguments, place) | integers

    for name in (names[number] for number in outputs):
        if name not in buffers:
            raise Error(f"{place}: {title} needs a value for {name}.")
        tensor = _declared(buffers[name], numbers)
        array = np.zeros(tensor.shape, tensor.dtype.numpy)
        arguments[name] = as_torch(array) if any(map(is_torch, args)) else array

    held, arrays = named_tensors([(name, arguments[name]) for name in buffers], place)
    for (name, buffer), tensor_name in zip(buffers.items(), held, strict=True):
        _check_array(name, buffer, arrays[tensor_name], numbers, place)
    by_memory = {buffer.data: name for buffer, name in zip(buffers.values(), held, strict=True)}
    _launch_kernels(_Call(function, by_memory, scalars, numbers), arrays, place)
    results = [arguments[names[number]] for number in outputs]
    return results[0] if len(results) == 1 else results or None


def _launch_kernels(call: _Call, arrays: Mapping[str, Array], place: str) -> None:
    leading = []  # The statements outside any T.Kernel, which each later one runs first.
    for number, (loops, body) in enumerate(kernels_in(call.function.body)):
        if not loops:
            leading.append(body)
            continue
        grid = [size_of(_inlined(loop.extent, leading), call.numbers) for loop in loops]
        if math.prod(grid) > MAX_PROGRAMS:
            raise Error(f"{place}: the grid is {grid}; it takes at most {MAX_PROGRAMS:,} programs.")
        if 0 not in grid:
            source = call.function, number, *call.names.values(), repr(list(call.scalars.values()))
            launch_lifted(source, partial(_lift, call, grid, leading, loops, body), arrays, place)


def _lift(
    call: _Call, grid: Sequence[int], leading: Sequence[Any], loops: Sequence[Any], body: Any, tensors: Tensors
) -> Draft:
    program = Program(title_of(call.function), call.function.span, grid, tensors, call.numbers)
    program.names |= call.names
    for variable, value in (call.numbers | call.scalars).items():
        program.variables[variable] = program.constant(value, program.dtype_named(variable.dtype))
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


def _variable_sizes(buffers: Mapping[str, Any], arguments: Mapping[str, Any], place: str) -> dict[Any, int]:
    """The sizes and strides that are variables, each from the first tensor that has it."""
    numbers: dict[Any, int] = {}
    for name, buffer in buffers.items():
        if name not in arguments:
            continue
        value = arguments[name]
        if not is_tensor(value):
            raise Error(f"{place}: {name} is a {type(value).__name__}. Pass a tensor.")
        strides = value.stride() if is_torch(value) else [stride // value.itemsize for stride in value.strides]
        # A tensor of another rank is refused later, with its whole shape.
        pairs = (*zip(buffer.shape, value.shape, strict=False), *zip(buffer.strides, strides, strict=False))
        numbers = {size: int(given) for size, given in pairs if isinstance(size, tirx.Var)} | numbers
    return numbers


def _declared(buffer: Any, numbers: Mapping[Any, int]) -> Tensor:
    return Tensor([size_of(size, numbers) for size in buffer.shape], as_dtype(type_name(buffer.dtype)))


def _check_types(arguments: Mapping[str, Any], place: str) -> None:
    for name, value in arguments.items():
        try:
            if is_tensor(value):
                as_dtype(value.dtype)
        except Error as error:
            raise Error(f"{place}: {name}: {error}") from None


def _check_array(name: str, buffer: Any, array: Array, numbers: Mapping[Any, int], place: str) -> None:
    declared = _declared(buffer, numbers)
    if declared != describe(array):
        raise Error(f"{place}: {name} is {describe(array)}, but the kernel takes {declared}.")
    strides = [size_of(stride, numbers) * array.itemsize for stride in buffer.strides]
    if strides:
        steps = zip(array.shape, array.strides, strides, strict=True)
        has_its_strides = all(size == 1 or own == wanted for size, own, wanted in steps)
    else:
        has_its_strides = array.flags.c_contiguous
    if not has_its_strides:
        raise Error(f"{place}: {name} does not have the strides that the kernel takes. Pass a contiguous copy.")
