"""Einstein summation, as transposes, sums and matrix products."""

import math
from collections.abc import Sequence

from meshfold.errors import Error
from meshfold.frontends.graph import layers
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.graph.shapes import broadcast_shape, lanes_of

_UNNAMED = "0123456789"
"""Stand for the dimensions of an ellipsis, counted from its end."""


def einsum(g: Graph, equation: str, operands: Sequence[Node]) -> Node:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise Error(f"'{equation}' has {len(terms)} operands, and it is given {len(operands)}")
    terms = [_spelled_out(term, x.rank) for term, x in zip(terms, operands, strict=True)]
    unnamed = "".join(sorted({letter for term in terms for letter in term if letter in _UNNAMED}, reverse=True))
    once = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    wanted = right.replace("...", unnamed) if arrow else unnamed + once
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set("".join(terms)):
        raise Error(f"the result of '{equation}' must name its operands' dimensions, each once")
    x, letters = _arranged(g, operands[0], terms[0], wanted + "".join(terms[1:]))
    for number in range(1, len(terms)):
        later = wanted + "".join(terms[number + 1 :])
        other, other_letters = _arranged(g, operands[number], terms[number], later + letters)
        x, letters = _product(g, x, letters, other, other_letters, later)
    return _arranged(g, x, letters, wanted)[0]


def _spelled_out(term: str, rank: int) -> str:
    spelled = term.replace("...", _UNNAMED[: max(0, rank - len(term.replace("...", "")))][::-1])
    if len(spelled) != rank:
        raise Error(f"'{term}' does not name the {rank} dimensions of its operand")
    return spelled


def _arranged(g: Graph, x: Node, letters: str, wanted: str) -> tuple[Node, str]:
    """With the wanted letters that it has, in their order. It is summed over others, and a repeat takes a diagonal."""
    kept = "".join(dict.fromkeys(letter for letter in wanted if letter in letters))
    order = "".join(dict.fromkeys(kept + letters))
    shape = [x.shape[letters.index(letter)] for letter in order]
    x = g.reindex(x, shape, [lanes_of(shape)[order.index(letter)] for letter in letters])
    return (g.reduce("add", x, range(len(kept), len(order))) if order != kept else x), kept


def _product(g: Graph, a: Node, ours: str, b: Node, theirs: str, later: str) -> tuple[Node, str]:
    """Summed over the letters that both have, but for those that are needed `later`."""
    rows, columns = _without(ours, theirs), _without(theirs, ours)
    shared = _without(ours, rows)
    depth = _without(shared, later)
    batch = _without(shared, depth)
    sizes = dict(zip(ours, a.shape, strict=True))
    sizes |= {x: broadcast_shape((size,), (sizes.get(x, 1),))[0] for x, size in zip(theirs, b.shape, strict=True)}

    def matrices(x: Node, letters: str, down: str, across: str) -> Node:
        arranged, order = _arranged(g, x, letters, batch + down + across)
        plane = (math.prod(sizes[letter] for letter in side) for side in (down, across))
        return g.reshape(g.broadcast(arranged, [sizes[letter] for letter in order]), (*map(sizes.get, batch), *plane))

    product = layers.matmul(g, matrices(a, ours, rows, depth), matrices(b, theirs, depth, columns))
    return g.reshape(product, [sizes[letter] for letter in batch + rows + columns]), batch + rows + columns


def _without(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter not in others)
