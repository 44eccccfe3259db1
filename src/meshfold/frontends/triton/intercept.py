"""Takes over Triton's launches, and turns each into a Kernel with its tensors."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction
from xdsl.dialects.builtin import StringAttr

from meshfold.dtypes import Array, Tensor, as_dtype
from meshfold.errors import Error
from meshfold.frontends.launching import (
    Variants,
    as_array,
    check_written,
    current_launcher,
    is_tensor,
    launching,
    no_variants,
)
from meshfold.frontends.recover import recover
from meshfold.frontends.strided import Strided
from meshfold.frontends.triton.lift import lift
from meshfold.frontends.triton.ttir import runtime_arguments, signature_of, specialisation, trace
from meshfold.ir.tile import Kernel

MAX_PROGRAMS = 1 << 24
_LAUNCHES_KEPT = 256
_MOST_VARIANTS = 5


class _Lifted(NamedTuple):
    kernel: Kernel
    strided: dict[str, Strided]
    tensors: dict[str, Tensor]
    outputs: list[str]


_recent: dict[object, _Lifted] = {}
"""Tracing a launch takes far longer than running it natively, so each is traced once."""


@cache
def intercept() -> None:
    """From now on. A launch outside meshfold has no launcher, and so still reaches Triton's own code."""
    for kind, ours in ((JITFunction, _launch), (Autotuner, _launch_tuned)):

        def run(self: Any, *args: Any, _ours: Any = ours, _theirs: Any = kind.run, **kwargs: Any) -> Any:
            return (_ours if current_launcher() else _theirs)(self, *args, **kwargs)

        kind.run = run


def refuse_bare_kernel(function: Any) -> Error:
    while not isinstance(function, JITFunction):
        function = function.fn
    name = function.__name__
    return Error(
        f"{name} is a Triton kernel, which needs a grid and arguments. Name a host function that launches it:\n\n"
        f"    def host(x):\n        y = np.empty_like(x)\n"
        f"        {name}[(triton.cdiv(x.size, 1024),)](...)  # {', '.join(function.arg_names)}\n        return y"
    )


def _launch_tuned(tuner: Any, *args: Any, **kwargs: Any) -> None:
    """Any configuration must give the right result. The first will do, unless it fixes a block."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    config, *others = tuner.prune_configs(kwargs)
    tuner.best_config = config
    if config.pre_hook:
        config.pre_hook(tuner.nargs | kwargs | config.all_kwargs())
    tuner.nargs = None
    launcher = current_launcher()
    assert launcher

    def retraced(other: Any) -> list[Kernel]:
        found: list[Kernel] = []
        with suppress(Error), launching(lambda kernel, *_: found.append(kernel)):
            tuner.fn.run(*args, **kwargs, **other.all_kwargs())
        return [_retitled(kernel, "_".join(map(str, other.kwargs.values()))) for kernel in found]

    def launch(kernel: Kernel, tensors: Mapping[str, Array], _: Variants = no_variants) -> None:
        def variants() -> tuple[Kernel, ...]:
            usable = (each for each in others if not each.pre_hook and each.kwargs != config.kwargs)
            distinct = list({repr(each.kwargs): each for each in usable}.values())
            traced = (variant for other in distinct[:_MOST_VARIANTS] for variant in retraced(other))
            return tuple(variant for variant in traced if variant.tensors == kernel.tensors)

        has_fixed_blocks = any(axis.block for axis in kernel.axes.values())
        launcher(kernel, tensors, variants if has_fixed_blocks else no_variants)

    with launching(launch):
        tuner.fn.run(*args, **kwargs, **config.all_kwargs())


@lru_cache(maxsize=_LAUNCHES_KEPT)
def _retitled(kernel: Kernel, suffix: str) -> Kernel:
    variant = kernel.clone()
    variant.title = StringAttr(f"{kernel.title.data}_{suffix}".removesuffix("_"))
    return variant


def _launch(function: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
    code = function.fn.__code__
    place = f"{code.co_filename}:{code.co_firstlineno}"
    arguments = _bound(function, args, kwargs, place)
    if warmup:
        return
    counts = tuple(map(int, grid(arguments) if callable(grid) else grid))
    if not 1 <= len(counts) <= 3 or min(counts) < 0 or math.prod(counts) > MAX_PROGRAMS:
        raise Error(f"{place}: the grid is {counts}; it takes 1 to 3 counts, and at most {MAX_PROGRAMS:,} programs.")
    if 0 in counts:
        return
    _check_types(arguments, place)
    signature = signature_of(function, arguments)
    values, arrays = _tensors(runtime_arguments(signature, arguments), place)
    shapes = [(array.shape, array.strides, array.dtype) for array in arrays.values()]
    key = specialisation(function, signature, arguments), repr(values), *shapes, counts
    if not (known := _recent.get(key)):
        strided = {name: Strided.of(array, as_dtype(array.dtype)) for name, array in arrays.items()}
        kernel = recover(lift(trace(function, signature, arguments), values, arrays, counts), strided)
        known = _Lifted(kernel, strided, kernel.tensors, kernel.outputs)
        if len(_recent) >= _LAUNCHES_KEPT:
            _recent.clear()
        if all(each.dtype.is_float for each in strided.values()):  # A loop's extent may come from the integers.
            _recent[key] = known
    kernel, strided, tensors, outputs = known
    views = {name: _view(arrays[name], strided[name], tensor) for name, tensor in tensors.items()}
    for name in outputs:
        check_written(name, views, place)
    launcher = current_launcher()
    assert launcher
    launcher(kernel, views)


def _check_types(arguments: Mapping[str, Any], place: str) -> None:
    for name, value in arguments.items():
        try:
            if is_tensor(value):
                as_dtype(value.dtype)
        except Error as error:
            raise Error(f"{place}: {name}: {error}") from None


def _bound(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], place: str) -> dict[str, Any]:
    names = function.arg_names
    given = {key: value for key, value in kwargs.items() if key in names}
    if given.keys() == set(names[len(args) :]) and len(args) <= len(names):
        return dict(zip(names, args, strict=False)) | given
    try:
        bound = function.signature.bind(*args, **given)
    except TypeError as error:
        raise Error(f"{place}: {function.__name__} is launched wrongly: {error}.") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def _view(array: Array, strided: Strided, tensor: Tensor) -> Array:
    is_whole = array.flags.c_contiguous and array.size == tensor.size
    return array.reshape(tensor.shape) if is_whole else strided.view(array, tensor.shape)


def _tensors(passed: Sequence[tuple[str, Any]], place: str) -> tuple[list[Any], dict[str, Array]]:
    """The arguments, with a name for each tensor, and the tensors. Pointers to the very same elements are one."""
    values: list[Any] = []
    arrays: dict[str, Array] = {}
    for argument, value in passed:
        if not is_tensor(value):
            values.append(value)
            continue
        array = as_array(value)
        array = array if array.size else np.zeros(1, array.dtype)  # Every access to it is masked.
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            raise Error(f"{place}: {argument} has the strides {array.strides}. Pass a contiguous copy.")
        same = [name for name, other in arrays.items() if _is_same(other, array)]
        short = argument.removesuffix("_ptr")
        name = argument if short in dict(passed) or not short else short
        values.append(same[0] if same else f"{name}{len(arrays)}" if name in arrays else name)
        arrays.setdefault(values[-1], array)
    return values, arrays


def _is_same(one: Array, other: Array) -> bool:
    is_alike = (one.shape, one.strides, one.dtype) == (other.shape, other.strides, other.dtype)
    return is_alike and np.may_share_memory(one, other) and one.ctypes.data == other.ctypes.data
