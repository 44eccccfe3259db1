"""The Python DSL. `docs/dsl.md` is its guide."""

from typing import TYPE_CHECKING

from meshfold.frontends.dsl.function import kernel
from meshfold.frontends.dsl.language import ELEMENTWISE, axis, dot, empty, full, maximum, minimum, require, where, zeros
from meshfold.frontends.dsl.loops import grid, loop

__all__ = ["axis", "dot", "empty", "full", "grid", "kernel", "loop", "maximum", "minimum", "require", "where", "zeros"]
NAMES = (*__all__, *ELEMENTWISE)
"""What a kernel calls as `mf.NAME`."""

globals().update(ELEMENTWISE)
if TYPE_CHECKING:  # For the library's kernels.
    erf = exp = rsqrt = sigmoid = tanh = ELEMENTWISE["exp"]
