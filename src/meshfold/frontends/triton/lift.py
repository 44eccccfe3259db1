"""Interprets a launch's TTIR once, symbolically, and records its data operations as a draft Kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.ir import Operation

from meshfold.dtypes import Array
from meshfold.frontends.draft import Draft
from meshfold.frontends.lanes.values import Symbolic
from meshfold.frontends.triton import control, elementwise, memory, reductions, shapes
from meshfold.frontends.triton.lifter import Handler, TtirLifter
from meshfold.ir.expr import expr

_IGNORED = ("tt.return", "scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return", "tt.print")
_IGNORED_HINTS = ("tt.assert", "llvm.intr.assume", "ttg.barrier", "gpu.barrier")
_HANDLERS: dict[str, Handler] = {
    **dict.fromkeys((*_IGNORED, *_IGNORED_HINTS), lambda *operands: []),
    **control.HANDLERS,
    **elementwise.HANDLERS,
    **memory.HANDLERS,
    **reductions.HANDLERS,
    **shapes.HANDLERS,
}


def lift(function: Operation, arguments: Sequence[Any], arrays: Mapping[str, Array], grid: Sequence[int]) -> Draft:
    """Each of `arguments` is a number, or the name of one of the `arrays`."""
    lifter = TtirLifter(function, (*grid, 1, 1)[:3], arrays, lambda name: _HANDLERS.get(name, elementwise.function))
    body = function.regions[0].blocks[0]
    known = [
        Symbolic(expr(0), (), lifter.dtype(value), given)
        if isinstance(given, str)
        else lifter.constant(given, lifter.dtype(value))
        for value, given in zip(body.args, arguments, strict=True)
    ]
    lifter.run(body, *known)
    return lifter.draft
