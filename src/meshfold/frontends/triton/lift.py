"""Interprets a launch's TTIR once, symbolically, and records its data operations as a draft Kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation

from meshfold.dtypes import DType
from meshfold.frontends.draft import Draft
from meshfold.frontends.lanes.loops import one_after_another
from meshfold.frontends.lanes.tables import Tensors
from meshfold.frontends.lanes.values import Known, Symbolic
from meshfold.frontends.triton import atomics, control, elementwise, memory, reductions, shapes
from meshfold.frontends.triton.lifter import Handler, TtirLifter, name_of
from meshfold.frontends.triton.pointers import resolve_tables
from meshfold.ir.expr import expr

_TERMINATORS = ("tt.return", "scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return")
_WITHOUT_EFFECT = ("tt.print", "tt.assert", "llvm.intr.assume", "ttg.barrier", "gpu.barrier")
_HANDLERS: dict[str, Handler] = {
    **dict.fromkeys((*_TERMINATORS, *_WITHOUT_EFFECT), lambda *operands: []),
    **atomics.HANDLERS,
    **control.HANDLERS,
    **elementwise.HANDLERS,
    **memory.HANDLERS,
    **reductions.HANDLERS,
    **shapes.HANDLERS,
}


class Address(NamedTuple):
    tensor: str
    offset: int


def lift(function: Operation, arguments: Sequence[Address | float], tensors: Tensors, grid: Sequence[int]) -> Draft:
    lifter = TtirLifter(function, (*grid, 1, 1)[:3], tensors, lambda name: _HANDLERS.get(name, elementwise.function))
    if any(name_of(op) == "tt.int_to_ptr" for op in function.walk()):
        lifter.pointees = resolve_tables(tensors.arrays)
    body = function.regions[0].blocks[0]

    def known(given: Address | float, dtype: DType) -> Known:
        if isinstance(given, Address):
            return Symbolic(expr(given.offset), (), dtype, given.tensor)
        return lifter.constant(given if dtype.is_float else int(dtype.round(np.array(given))), dtype)

    def program() -> None:
        lifter.run(body, *map(known, arguments, map(lifter.dtype, body.args)))

    if any(map(atomics.needs_order, function.walk())):
        one_after_another(lifter, program)
    else:
        program()
    return lifter.draft
