"""Lengthens a lone kernel's parallel axes to a multiple of the chips. What is computed from the padding is dropped."""

import math
from collections.abc import Mapping
from dataclasses import replace

from meshfold.dtypes import Tensor
from meshfold.ir.module import Module, Role, View
from meshfold.ir.sharding import Sizes
from meshfold.ir.splitting import plain_dimensions, resize

_MOST_WASTE = 1.1


def divisible(module: Module, sizes: Sizes, height: int) -> Module:
    """`height` is a tile's. The Module itself, if there is nothing to gain."""
    if len(module.launches) != 1 or module.dims or module.examples or module.having(Role.WEIGHT, Role.STATE):
        return module
    (launch,) = module.launches
    kernel = launch.kernel
    shapes = {own: list(tensor.shape) for own, tensor in kernel.tensors.items()}
    seen = [*((name, tuple(shapes[own])) for own, name in launch.bound.items()), *module.results]
    if launch.views or any(module.tensors[name].shape != shape for name, shape in seen) or kernel.tables:
        return module

    extents = {}
    for axis in kernel.grid:
        extent, dimensions = kernel.extents[axis], plain_dimensions(kernel, axis)
        longer = _rounded_up(extent, sizes, kernel.axes[axis].block or height)
        if longer > extent and dimensions and dimensions.keys() >= set(kernel.outputs):
            extents[axis] = longer
            for own, dimension in dimensions.items():
                shapes[own][dimension] = longer
    if not extents or len(set(launch.bound.values())) < len(shapes):
        return module
    resize(kernel := kernel.clone(), extents, {own: tuple(shape) for own, shape in shapes.items()})
    padded = {name: kernel.tensors[own] for own, name in launch.bound.items()}
    return _with_tensors(replace(module, launches=[replace(launch, kernel=kernel, variants=())]), padded)


def _rounded_up(extent: int, sizes: Sizes, unit: int) -> int:
    """For all the chips, or else for those of one dimension. Shards are whole tiles, unless that wastes more."""
    for chips in sorted({*sizes, math.prod(sizes)}, reverse=True):
        if extent % chips == 0:
            return extent
        for multiple in (chips * unit, chips):
            if (longer := -(-extent // multiple) * multiple) <= extent * _MOST_WASTE:
                return longer
    return extent


def _with_tensors(module: Module, tensors: Mapping[str, Tensor]) -> Module:
    def view(old: View) -> View:
        return View(old.name, tensors[old.name].shape) if old.name in tensors else old

    variables = {name: replace(x, tensor=tensors.get(name, x.tensor)) for name, x in module.variables.items()}
    return replace(module.with_results(view), variables=variables)
