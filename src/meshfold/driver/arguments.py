"""The arguments of a call: their names, their shapes and types, and whether they are what was compiled for."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from meshfold.dtypes import BlockFloat, Tensor
from meshfold.errors import Error
from meshfold.frontends.launching import describe, is_tensor
from meshfold.ir.lengths import Lengths, sizes_at
from meshfold.ir.module import Module


def by_name(source: str, names: Iterable[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """`names` are those of the parameters, in order."""
    names = list(names)
    if len(args) > len(names):
        raise Error(f"{source} takes {', '.join(names)}, and was given {len(args)} inputs.")
    positional = dict(zip(names, args, strict=False))
    if twice := [name for name in positional if name in kwargs]:
        raise Error(f"{source} was given {twice[0]} both by position and by name. Give it once.")
    return positional | dict(kwargs)


def holds_tensors(value: Any) -> bool:
    """Whether it is a list, a tuple or a dict with a tensor somewhere within."""
    if type(value) not in (list, tuple, dict):
        return False
    members = value.values() if isinstance(value, dict) else value
    return any(is_tensor(each) or holds_tensors(each) for each in members)


def with_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """An argument, with each tensor that it is or holds changed."""
    if not holds_tensors(value):
        return change(value) if is_tensor(value) else value
    if isinstance(value, dict):
        return {key: with_tensors(change, each) for key, each in value.items()}
    return type(value)(with_tensors(change, each) for each in value)


def described(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With each tensor's shape and type in its place."""
    return {name: with_tensors(describe, value) for name, value in arguments.items()}


def lengths_in(module: Module, arguments: Mapping[str, Any]) -> Lengths:
    """Those that the shapes of a call's arguments choose."""
    lengths = {}
    for name, (key, dimension) in module.sources_of_lengths.items():
        given = arguments.get(key)
        if not is_tensor(given) or len(given.shape) != len(module.parameters[key].shape):  # type: ignore[union-attr]
            check_argument(key, given, module.parameters[key])
        lengths[name] = int(arguments[key].shape[dimension])
    module.check_lengths(lengths)
    return lengths


def check_argument(name: str, given: Any, declared: Any, lengths: Lengths | None = None) -> None:
    if lengths and isinstance(declared, Tensor):
        declared = Tensor(sizes_at(declared.sizes, lengths), declared.dtype)
    if isinstance(given, Tensor):
        raise Error(f"{name} is an mf.Tensor, which has no data. Pass an array.")
    given = with_tensors(describe, given)
    wants_block_floats = isinstance(declared, Tensor) and isinstance(declared.dtype, BlockFloat)
    if wants_block_floats and isinstance(given, Tensor) and given.dtype.is_float:
        given = Tensor(given.shape, declared.dtype)
    if given != declared and repr(given) != repr(declared):  # NaN is unequal to itself.
        shown = reprlib.repr(given) if isinstance(given, list | tuple) else given
        raise Error(f"{name} is {shown}, but this was compiled for {declared}. Compile it again.")
