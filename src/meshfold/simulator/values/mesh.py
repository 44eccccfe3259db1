"""The values on a mesh: each chip's shards of a Module's tensors, and the collectives between them."""

import random
from collections.abc import Mapping
from functools import reduce

import numpy as np

from meshfold.dtypes import Array, DType
from meshfold.ir.lengths import Lengths, sizes_at
from meshfold.ir.module import Module, Role
from meshfold.ir.sharding import Collective, Position, Sizes, elements_at, padded_for, positions, shard_of

Chips = Mapping[Position, Mapping[str, Array]]
"""Each chip's variables."""


def dealt_out(module: Module, sizes: Sizes, wholes: Mapping[str, Array], lengths: Lengths) -> Chips:
    """`wholes` has the tensors of the whole Module, apart from its temporaries."""

    def first_values(name: str, position: Position) -> Array:
        variable = module.variables[name]
        shape = sizes_at(variable.tensor.sizes, lengths)
        if variable.role is Role.TEMPORARY:
            return np.zeros(shape, variable.tensor.dtype.numpy)
        share = module.shares[name]
        return shard_of(wholes[share.whole], share, sizes, position).reshape(shape)

    return {
        position: {name: first_values(name, position) for name in module.variables} for position in positions(sizes)
    }


def collect(module: Module, sizes: Sizes, chips: Chips, wholes: Mapping[str, Array]) -> None:
    """Writes what has changed back into `wholes`."""
    changed = {*module.written, *(each.result for each in module.collectives)}
    for name in changed.difference(module.having(Role.TEMPORARY)):
        share = module.shares[name]
        whole = wholes[share.whole]
        joined = padded_for(share, whole)
        for position, arrays in chips.items():
            elements = elements_at(joined, share.runs, sizes, position)
            elements[...] = arrays[name].reshape(elements.shape)
        whole[...] = joined[tuple(map(slice, whole.shape))].reshape(whole.shape)


def exchange(collective: Collective, dtype: DType, sizes: Sizes, chips: Chips, order: random.Random) -> None:
    """A sum is rounded at each chip that it passes, and may pass them in any order."""
    dimension = collective.dimension
    count = sizes[dimension]

    def sent(sender: Position, place: int) -> Array:
        source = chips[sender][collective.source].reshape(collective.shape)
        return source if collective.scattered is None else np.split(source, count, collective.scattered)[place]

    for position, arrays in chips.items():
        place = position[dimension]
        received = [sent((*position[:dimension], other, *position[dimension + 1 :]), place) for other in range(count)]
        if collective.kind == "slice":
            result = received[place]
        elif collective.gathered is not None:
            result = np.concatenate(received, collective.gathered)
        else:
            with np.errstate(all="ignore"):
                result = reduce(lambda a, b: dtype.round(a.astype(np.float32) + b), order.sample(received, count))
        arrays[collective.result][...] = result.reshape(arrays[collective.result].shape)
