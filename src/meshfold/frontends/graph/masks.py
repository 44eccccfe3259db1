"""An attention's mask as tests on its rows and columns, which need no tensor and can end its loop early."""

import math
from typing import NamedTuple

from meshfold.frontends.graph.folding import number_of
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.indexing import Reader
from meshfold.frontends.graph.nodes import Map, Node
from meshfold.frontends.graph.shapes import lanes_of
from meshfold.ir.expr import Expr, all_of
from meshfold.ir.lines import line_of

_AS_GOOD_AS_MASKED = -1e9
"""What many models put in place of -inf. Beside a score of any usual size, its weight rounds to zero."""


class Edges(NamedTuple):
    """The terms of a mask that are straight edges across each matrix."""

    keep: Expr
    tables: list[Node]
    are_all: bool
    """Whether the mask has no other terms."""


def edges_of(g: Graph, mask: Node) -> Edges:
    reader, (row, column) = Reader(mask.shape), map(str, lanes_of(mask.shape)[-2:])
    tests = reader.read(mask, lanes_of(mask.shape)).conjuncts()
    # The tables that are the same all over a matrix, such as where its sequence starts.
    uniform = {
        str(variable)
        for (_, position), variable in reader.tables.items()
        if all(at.variables.isdisjoint((row, column)) for at in position)
    }

    def is_edge(test: Expr) -> bool:
        if not test.call or test.call.op != "neg":
            return False
        line = line_of(test.call.args[0], (row, column))
        return line is not None and abs(line.across) == 1 and test.variables <= {row, column, *uniform}

    edges = list(filter(is_edge, tests))
    (keep,), elements = reader.used_by([all_of(edges)])
    return Edges(keep, g.tables_for(elements, mask.shape), len(edges) == len(tests))


def without_causal_mask(g: Graph, scores: Node) -> tuple[Node, bool]:
    """And whether they had one. Each row keeps a score, beside which those that are masked weigh nothing."""
    match scores:
        case Map(function="select", operands=(mask, kept, dropped)) if not g.is_as_released:
            row, column = lanes_of(scores.shape)[-2:]
            lower_triangle = Edges(column <= row, tables=[], are_all=True)
            if (number_of(dropped) or 0) <= _AS_GOOD_AS_MASKED and edges_of(g, mask) == lower_triangle:
                return kept, True
    return scores, False


def as_truths(mask: Node) -> Node:
    """PyTorch turns a mask of truths into one of zeros and infinities, to be added."""
    match mask:
        case Map(function="select", operands=(truths, kept, dropped)):
            return truths if (number_of(kept), number_of(dropped)) == (0, -math.inf) else mask
    return mask
