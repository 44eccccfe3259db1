"""Lengthens a lone kernel's parallel axes to a multiple of the chips. What is computed from the padding is dropped."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

from meshfold.dtypes import Tensor
from meshfold.ir.module import Module, Role, View
from meshfold.ir.sharding import Sizes
from meshfold.ir.splitting import plain_dimensions, resize
from meshfold.plan.tiling import round_up

_MOST_WASTE_FOR_TILES = 1.1


def paddings(module: Module, sizes: Sizes, height: int) -> Iterator[Module]:
    """One for each way of giving the mesh's dimensions to axes that they do not divide. `height` is a tile's."""
    if not _is_lone_kernel(module):
        return
    kernel = module.launches[0].kernel
    plain = {axis: plain_dimensions(kernel, axis) or {} for axis in kernel.grid}
    axes = [axis for axis, dimensions in plain.items() if dimensions.keys() >= set(kernel.outputs)]
    tried: list[dict[str, int]] = [{}]
    for takers in product([None, *axes], repeat=len(sizes)):
        chips = {axis: math.prod(n for n, taker in zip(sizes, takers, strict=True) if taker == axis) for axis in axes}
        lengths = {x: _rounded_up(kernel.extents[x], chips[x], kernel.axes[x].block or height) for x in axes}
        extents = {axis: length for axis, length in lengths.items() if length > kernel.extents[axis]}
        if extents not in tried:
            tried.append(extents)
            yield _padded(module, extents, plain)


def _is_lone_kernel(module: Module) -> bool:
    """With its tensors in their own shapes, and no two of them the same."""
    if len(module.launches) != 1 or module.dims or module.examples or module.having(Role.WEIGHT, Role.STATE):
        return False
    (launch,) = module.launches
    seen = [*((name, launch.kernel.tensors[own].shape) for own, name in launch.bound.items()), *module.results]
    is_reshaped = launch.views or any(module.tensors[name].shape != shape for name, shape in seen)
    return not is_reshaped and not launch.kernel.tables and len(set(launch.bound.values())) == len(launch.bound)


def _rounded_up(extent: int, chips: int, unit: int) -> int:
    """Shards are whole units, unless that wastes much more."""
    if extent % chips == 0:
        return extent
    least, in_units = round_up(extent, chips), round_up(extent, chips * unit)
    return int(in_units if in_units <= least * _MOST_WASTE_FOR_TILES else least)


def _padded(module: Module, extents: Mapping[str, int], dimensions: Mapping[str, Mapping[str, int]]) -> Module:
    (launch,) = module.launches
    kernel = launch.kernel.clone()
    shapes = {own: list(tensor.shape) for own, tensor in kernel.tensors.items()}
    for axis, length in extents.items():
        for own, dimension in dimensions[axis].items():
            shapes[own][dimension] = length
    resize(kernel, extents, {own: tuple(shape) for own, shape in shapes.items()})
    padded = {name: kernel.tensors[own] for own, name in launch.bound.items()}
    return _with_tensors(replace(module, launches=[replace(launch, kernel=kernel, variants=())]), padded)


def _with_tensors(module: Module, tensors: Mapping[str, Tensor]) -> Module:
    def view(old: View) -> View:
        return View(old.name, tensors[old.name].shape) if old.name in tensors else old

    variables = {name: replace(x, tensor=tensors.get(name, x.tensor)) for name, x in module.variables.items()}
    return replace(module.with_results(view), variables=variables)
