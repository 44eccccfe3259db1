"""Lays a processor's weights out in the order in which its products read them.

    w[k, n]      =>      w[n // 16, k, n % 16]

A panel is as wide as a tile of sums, so a product streams through it. The weight keeps its type, and has this
layout alone: no launch packs a copy, and all of a model's entries share it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from meshfold.dtypes import Array, Tensor
from meshfold.ir import tile
from meshfold.ir.attributes import AccessAttr
from meshfold.ir.expr import TRUE, var
from meshfold.ir.module import Module, Role, Variable
from meshfold.ir.tile import Kernel, SignatureAttr
from meshfold.machine.machine import Machine
from meshfold.plan.native import PANEL_VECTORS
from meshfold.plan.tiling import ceil_div
from meshfold.search.narrowing import Uses, uses_in
from meshfold.support.slabs import adjacent_bytes

Shape = tuple[int, ...]


def in_panels(module: Module, machine: Machine) -> Module:
    width, uses = PANEL_VECTORS * machine.vector.lanes, uses_in(module)
    returned = {view.name for entry in (module, *map(module.entry, module.entries)) for view in entry.results}
    variables = {}
    for name in module.having(Role.WEIGHT):
        matrix = None if name in returned else _streamed_matrix(uses[name], width)
        if matrix:
            variables[name] = _laid_out(module.variables[name], matrix, width)
    rewritten = cache(lambda kernel, shapes: _reading_panels(kernel, dict(shapes)))  # Like launches keep one kernel.
    launches = []
    for launch in module.launches:
        shapes = tuple((own, variables[name].tensor.shape) for own, name in launch.bound.items() if name in variables)
        launches.append(replace(launch, kernel=rewritten(launch.kernel, shapes)) if shapes else launch)
    return replace(module, variables={**module.variables, **variables}, launches=launches)


def _streamed_matrix(uses: Uses, width: int) -> Shape | None:
    """The shape in which all launches see a weight, if each takes its rows as a product's vectors."""
    shapes = {launch.kernel.tensors[own].shape for launch, own in uses}
    if len(shapes) != 1 or any(own in launch.views or not _is_streamed(launch.kernel, own) for launch, own in uses):
        return None
    (shape,) = shapes
    return shape if shape[0] > 1 and shape[1] > width else None


@cache
def _is_streamed(kernel: Kernel, tensor: str) -> bool:
    accesses = [op.access.data for op in kernel.accesses if op.access.data.tensor == tensor]
    if len(accesses) != 1 or len(accesses[0].index) != 2 or accesses[0].valid != TRUE or tensor in kernel.tables:
        return False
    row, column = accesses[0].index
    for dot in tile.find(kernel, tile.DotOp):
        columns = tile.axes_of(dot.rhs) - tile.axes_of(dot.lhs) - row.variables
        if column in map(var, columns) and not row.variables.isdisjoint(dot.over.data):
            return True
    return False


@dataclass(frozen=True, eq=False)
class _Panels:
    source: Callable[[], Array]
    matrix: Shape
    width: int

    def __call__(self) -> Array:
        values = np.asarray(self.source()).reshape(self.matrix)
        (rows, columns), width = self.matrix, self.width
        shape, whole = (ceil_div(columns, width), rows, width), columns // width
        panels = np.ndarray(shape, values.dtype, adjacent_bytes(math.prod(shape) * values.itemsize))
        panels[:whole] = values[:, : whole * width].reshape(rows, whole, width).swapaxes(0, 1)
        panels[whole:, :, : columns % width] = values[:, whole * width :]
        return panels


def _laid_out(variable: Variable, matrix: Shape, width: int) -> Variable:
    rows, columns = matrix
    tensor = Tensor((ceil_div(columns, width), rows, width), variable.tensor.dtype)
    return replace(variable, tensor=tensor, value=variable.value and _Panels(variable.value, matrix, width))


def _reading_panels(kernel: Kernel, shapes: Mapping[str, Shape]) -> Kernel:
    kernel, signature = kernel.clone(), kernel.signature.data
    tensors = tuple(each._replace(shape=shapes.get(each.name, each.shape)) for each in signature.tensors)
    kernel.signature = SignatureAttr(replace(signature, tensors=tensors))
    for load in tile.find(kernel, tile.LoadOp):
        access = load.access.data
        if access.tensor in shapes:
            (row, column), width = access.index, shapes[access.tensor][-1]
            index = column // width, row, column % width
            load.access = AccessAttr(replace(access, index=index, plane=access.layout[-2:]))
    return kernel
