"""The Python DSL. `docs/dsl.md` is its guide."""

from meshfold.frontends.dsl.function import kernel
from meshfold.frontends.dsl.language import (
    axis,
    cos,
    dot,
    empty,
    erf,
    exp,
    full,
    log,
    maximum,
    minimum,
    require,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
    zeros,
)
from meshfold.frontends.dsl.loops import grid, loop

__all__ = [
    "axis",
    "cos",
    "dot",
    "empty",
    "erf",
    "exp",
    "full",
    "grid",
    "kernel",
    "log",
    "loop",
    "maximum",
    "minimum",
    "require",
    "rsqrt",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
    "where",
    "zeros",
]
