"""Takes over Triton's launches, and turns each into a Kernel with its tensors."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from meshfold.errors import Error
from meshfold.frontends.draft import MAX_PROGRAMS
from meshfold.frontends.lanes.launch import launch_lifted, named_tensors
from meshfold.frontends.launching import defined_at, take_over
from meshfold.frontends.triton.lift import Address, lift
from meshfold.frontends.triton.pointers import Pointer
from meshfold.frontends.triton.ttir import runtime_arguments, signature_of, specialisation, trace
from meshfold.frontends.triton.variants import with_variants

_BLOCK = re.compile("block|tile|^B[A-Z]$", re.IGNORECASE)
_GROWTH = (2, 4)
"""A scratchpad holds several times what a GPU's block does."""


@cache
def intercept() -> None:
    take_over(JITFunction, "run", _launch)
    take_over(Autotuner, "run", _launch_tuned)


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

    def run(chosen: Any) -> None:
        tuner.fn.run(*args, **kwargs, **chosen.all_kwargs())

    usable = {repr(each.kwargs): each for each in others if not each.pre_hook and each.kwargs != config.kwargs}
    with_variants(partial(run, config), ((each.kwargs.values(), partial(run, each)) for each in usable.values()))


def _launch(function: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
    place = defined_at(function.fn)
    arguments = _bound(function, args, kwargs, place)
    if warmup:
        return
    run = partial(_launch_bound, function, place)

    def with_blocks(blocks: dict[str, int]) -> None:
        try:
            counts = _counts(grid, arguments | blocks)
        except Exception:  # The host's own function may well refuse blocks that it never chose.
            return
        run(arguments | blocks, counts)

    others = ((blocks.values(), partial(with_blocks, blocks)) for blocks in _other_blocks(function, arguments))
    with_variants(partial(run, arguments, _counts(grid, arguments)), others, are_vouched_for=False)


def _counts(grid: Any, arguments: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(map(int, grid(arguments) if callable(grid) else grid))


def _other_blocks(function: Any, arguments: Mapping[str, Any]) -> Iterator[dict[str, int]]:
    """Larger values for the constants that look like blocks: for all of them, then for each alone."""
    constants = {each.name: arguments[each.name] for each in function.params if each.is_constexpr}
    blocks = {name: size for name, size in constants.items() if _BLOCK.search(name) and type(size) is int}
    if blocks:
        for factor in _GROWTH:
            yield {name: size * factor for name, size in blocks.items()}
    if len(blocks) > 1:
        for name, size in blocks.items():
            yield blocks | {name: size * _GROWTH[-1]}


def _launch_bound(function: Any, place: str, arguments: Mapping[str, Any], counts: tuple[int, ...]) -> None:
    if not 1 <= len(counts) <= 3 or min(counts) < 0 or math.prod(counts) > MAX_PROGRAMS:
        raise Error(f"{place}: the grid is {counts}; it takes 1 to 3 counts, and at most {MAX_PROGRAMS:,} programs.")
    if 0 in counts:
        return
    signature = signature_of(function, arguments)
    passed = runtime_arguments(signature, arguments)
    names, arrays = named_tensors([(name, x.array if isinstance(x, Pointer) else x) for name, x in passed], place)
    values = [
        Address(name, x.offset) if isinstance(x, Pointer) else x for name, (_, x) in zip(names, passed, strict=True)
    ]
    traced = cache(partial(trace, function, signature, arguments))
    key = specialisation(function, signature, arguments), repr(values), counts
    launch_lifted(key, lambda tensors: lift(traced(), values, tensors, counts), arrays, place)


def _bound(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], place: str) -> dict[str, Any]:
    names = function.arg_names
    given = {key: value for key, value in kwargs.items() if key in names}
    if given.keys() == set(names[len(args) :]) and len(args) <= len(names):  # The usual launch, without a slow `bind`.
        return dict(zip(names, args, strict=False)) | given
    try:
        bound = function.signature.bind(*args, **given)
    except TypeError as error:
        raise Error(f"{place}: {function.__name__} is launched wrongly: {error}.") from None
    bound.apply_defaults()
    return dict(bound.arguments)
