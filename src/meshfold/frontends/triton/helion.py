"""Takes over Helion's calls. Its autotuner needs a GPU, so its Triton is generated here, and lifted as any other."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import helion
import numpy as np
import torch

from meshfold.errors import Error
from meshfold.frontends.launching import as_torch, defined_at, take_over
from meshfold.frontends.triton.ttir import stands_for
from meshfold.frontends.triton.variants import Other, with_variants

_OTHER_BLOCKS = (32, 64, 128)
_ORIGIN = re.compile(r"\s*# src\[([^:\]]+):(\d+)")
"""The comment by which generated code names its source."""


@cache
def intercept() -> None:
    take_over(helion.Kernel, "__call__", _call)


def as_host_function(kernel: Any) -> Callable[..., Any]:
    return wraps(kernel.fn)(partial(_call, kernel))


def _call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [as_torch(x) if isinstance(x, np.ndarray) else x for x in kernel.normalize_args(*args, **kwargs)]
    try:
        bound = kernel.bind(tuple(given))
        config = kernel.configs[0] if kernel.configs else bound.config_spec.default_config()
        host = _generated(bound, config)
    except helion.exc.Base as error:
        raise Error(f"{defined_at(kernel.fn)}: Helion cannot compile this: {error}") from None
    return with_variants(partial(host, *given), _others(bound, config, given))


def _others(bound: Any, config: Any, given: Sequence[Any]) -> Iterator[Other]:
    """Helion promises the same result for any blocks. Its host code may write to the tensors, so it gets others."""
    stand_ins = [_stand_in(each) if isinstance(each, torch.Tensor) else each for each in given]
    for size in _OTHER_BLOCKS if config.block_sizes else ():
        try:
            host = _generated(bound, helion.Config(block_sizes=[size] * len(config.block_sizes)))
        except helion.exc.Base:
            continue
        yield [size], partial(host, *stand_ins)


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    other = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    return other if tensor.is_floating_point() else other.copy_(tensor)


def _generated(bound: Any, config: Any) -> Callable[..., Any]:
    host = bound.compile_config(config, allow_print=False)
    _note_origins(host.__code__.co_filename, bound.kernel.fn.__code__.co_filename)
    return partial(host, _launcher=lambda kernel, grid, *args, **options: kernel[grid](*args))


@cache
def _note_origins(generated: str, source: str) -> None:
    origin, is_in_comment = 0, False
    for number, line in enumerate(Path(generated).read_text(encoding="utf-8").splitlines(), start=1):
        comment = _ORIGIN.match(line)
        if comment and not is_in_comment and comment[1] == Path(source).name:
            origin = int(comment[2])
        is_in_comment = bool(comment)
        if origin:
            stands_for[generated, number] = source, origin
