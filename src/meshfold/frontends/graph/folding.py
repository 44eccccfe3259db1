"""The values of constant nodes, in NumPy."""

from collections.abc import Callable, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from meshfold.dtypes import Array
from meshfold.errors import Error
from meshfold.frontends.graph.nodes import (
    Absent,
    Attention,
    Constant,
    Index,
    Map,
    Node,
    Product,
    Reduce,
    Reindex,
    Reshape,
    Scatter,
    dimension,
    gathered,
    in_order,
)
from meshfold.ir.expr import TRUE
from meshfold.ir.functions import COMBINES, FUNCTIONS, identity

_MOST_KEPT = 1 << 16
"""The values of a constant of more elements are a weight's, which are neither kept nor searched."""
_values: WeakKeyDictionary[Node, Array] = WeakKeyDictionary()


def value_of(node: Node, inputs: Mapping[Node, Array] | None = None) -> Array:
    """`inputs` stand in for the nodes that are not constant."""
    found, given = dict[Node, Array](), inputs or {}
    order = in_order([node], lambda each: each in _values or not each.size)
    last_users = {operand: each for each in order for operand in each.operands}
    for each in order:
        if isinstance(each, Constant):
            found[each] = each.array
        elif not each.size:
            found[each] = np.empty(each.shape, each.dtype.numpy)
        elif each in given or each in _values:
            found[each] = given[each] if each in given else _values[each]
        else:
            with np.errstate(all="ignore"):
                value = np.asarray(_computed(each, [found[operand] for operand in each.operands]))
                found[each] = np.broadcast_to(value.astype(each.dtype.numpy, copy=False), each.shape)
            if each.is_constant and each.size <= _MOST_KEPT:
                _values[each] = found[each]
        for operand in each.operands:  # A weight's many steps would otherwise all be in memory at once.
            if last_users[operand] is each:
                found.pop(operand, None)
    return found[node]


def value_with(node: Node, weights: Callable[[str], Array]) -> Array:
    """`weights` gives the values of absent constants, by their names."""
    absent = (each for each in in_order([node], lambda each: not each.is_absent) if isinstance(each, Absent))
    return value_of(node, {each: weights(each.name).astype(each.dtype.numpy, copy=False) for each in absent})


def _lanes(shape: Sequence[int], tables: Sequence[Array]) -> dict[str, Array]:
    positions = {str(dimension(d)): at for d, at in enumerate(np.ix_(*map(np.arange, shape)))}
    return positions | {str(gathered(number)): table for number, table in enumerate(tables)}


def _computed(node: Node, operands: list[Array]) -> Array:
    if isinstance(node, Index):
        return np.asarray(node.value.evaluate(_lanes(node.shape, ())))
    if isinstance(node, Scatter):
        return _scattered(node, *operands)
    if isinstance(node, Reshape):
        return operands[0].reshape(node.shape)
    if isinstance(node, Reindex):
        return _reindexed(node, *operands)
    wide = [x.astype(each.dtype.working, copy=False) for x, each in zip(operands, node.operands, strict=True)]
    if isinstance(node, Map):
        return FUNCTIONS[node.function].evaluate(*wide)
    if isinstance(node, Reduce):
        empty = identity(node.combine, node.dtype)
        return np.asarray(COMBINES[node.combine].reduce(wide[0], -1, initial=wide[0].dtype.type(empty)))
    if isinstance(node, Attention):
        return np.asarray(_attention_weights(node, wide[0], wide[2:]) @ wide[1])
    assert isinstance(node, Product)
    return np.asarray(wide[0] @ wide[1])


def _attention_weights(node: Attention, scores: Array, tables: Sequence[Array]) -> Array:
    if node.causal:
        scores = np.where(np.tri(*scores.shape[-2:]), scores, -np.inf)
    scores = np.where(node.keep.evaluate(_lanes(scores.shape, tables)), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return np.where(node.safe & (scores == -np.inf), 0, weights)


def _check_inside(index: Sequence[Array], shape: Sequence[int]) -> None:
    if any(((at < 0) | (at >= size)).any() for at, size in zip(index, shape, strict=True)):
        raise Error(f"a constant index is outside a tensor of shape {shape}.")


def _reindexed(node: Reindex, source: Array, *tables: Array) -> Array:
    if node.order:
        return source.transpose(node.order)
    lanes = _lanes(node.shape, tables)
    valid = node.valid.evaluate(lanes) != 0
    index = tuple(np.where(valid, each.evaluate(lanes), 0) for each in node.index)
    if source.size:
        _check_inside(index, source.shape)
    picked = source[index] if source.size else np.zeros((), source.dtype)
    return np.asarray(picked if node.valid == TRUE else np.where(valid, picked, source.dtype.type(node.fill)))


def _scattered(node: Scatter, base: Array, values: Array, *tables: Array) -> Array:
    result, lanes = base.copy(), _lanes(values.shape, tables)
    index = tuple(np.broadcast_to(each.evaluate(lanes), values.shape) for each in node.index)
    _check_inside(index, base.shape)
    if node.combine:
        COMBINES[node.combine].at(result, index, values)
    else:
        result[index] = values
    return result


def number_of(node: Node) -> float | None:
    """The one number that all of a node's elements are, if that is plain to see."""
    while isinstance(node, Reshape) or (isinstance(node, Reindex) and node.valid == TRUE):
        node = node.operands[0]
    if not node.is_constant or node.is_absent or not 0 < node.size <= _MOST_KEPT:
        return None
    values = value_of(node)
    first = values.flat[0]
    return (float(first) if node.dtype.is_float else int(first)) if (values == first).all() else None
