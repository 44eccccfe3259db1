"""Runs a case on Triton's own interpreter, which checks its call and its reference without meshfold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import TensorHandle

# The interpreter has no libdevice.
LIBDEVICE = {
    "erf": torch.erf,
    "exp": torch.exp,
    "exp2": torch.exp2,
    "log": torch.log,
    "log1p": torch.log1p,
    "pow": torch.pow,
    "rsqrt": torch.rsqrt,
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
    "round": lambda x: (x + x.sign() / 2).trunc(),
}


def on_blocks(function: Callable) -> Callable:
    def apply(first: tl.tensor, *rest: object) -> tl.tensor:
        operands = (torch.tensor(each.handle.data) if isinstance(each, tl.tensor) else each for each in (first, *rest))
        return tl.tensor(TensorHandle(function(*operands).numpy(), first.handle.dtype), first.type)

    return apply


@contextmanager
def interpreted() -> Iterator[list]:
    """Needs TRITON_INTERPRET=1 from before Triton's import. Gives no launches, as meshfold plans none."""
    for name, function in LIBDEVICE.items():
        for library in (libdevice, cuda_libdevice):
            setattr(library, name, on_blocks(function))
    # Timing needs a GPU. When all configurations tie, the first wins.
    Autotuner._bench = lambda *args, **keywords: [0.0, 0.0, 0.0]
    yield []
