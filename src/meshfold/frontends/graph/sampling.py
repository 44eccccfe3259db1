"""Choosing each sequence's next token from its logits, on the device."""

from meshfold.dtypes import f32, i64
from meshfold.frontends.graph.extremes import arg_extreme
from meshfold.frontends.graph.graph import Graph, own
from meshfold.frontends.graph.nodes import Node

_HOPELESS = 64.0
"""A token that is this far behind the best, in units of the temperature, is never drawn."""
_HALVINGS = 22
_BITS = 31
_SMALL = 1 / 16


def greedy(g: Graph, logits: Node) -> Node:
    return arg_extreme(g, "max", logits, -1)


def drawn(g: Graph, logits: Node, temperature: Node, top_k: Node, seed: Node) -> Node:
    """From the softmax of the `top_k` best. The maximum after adding Gumbel's noise is that, with no long sum."""
    wide = g.cast(logits, f32)
    scores = g.map("div", g.map("sub", wide, g.reduce("max", wide, [-1], keep=True)), temperature)
    g.barriers.add(scores)
    noisy = g.map("add", scores, _gumbel(g, seed, logits.shape))
    kept = g.map("select", g.map("le", _threshold(g, scores, top_k), scores), noisy, -2 * _HOPELESS)
    g.barriers.add(kept)
    return greedy(g, kept)


def _threshold(g: Graph, scores: Node, count: Node) -> Node:
    """The most that so many of each row reach, by bisection. So the count can change from call to call."""
    low, high = g.broadcast(g.constant(-_HOPELESS), count.shape), g.broadcast(g.constant(0.0), count.shape)
    for _ in range(_HALVINGS):
        middle = g.map("mul", g.map("add", low, high), 0.5)
        is_enough = g.map("le", count, g.reduce("add", g.cast(g.map("le", middle, scores), f32), [-1], keep=True))
        low, high = g.map("select", is_enough, middle, low), g.map("select", is_enough, high, middle)
        g.barriers.update((low, high))
    return low


def _gumbel(g: Graph, seed: Node, shape: tuple[int, ...]) -> Node:
    """From Mueller's hash of each position and its row's seed."""
    f, mask = g.map, (1 << _BITS) - 1
    bits = f("and", f("add", g.index(shape, own(shape)[-1] * 0x4F1BBCDD), g.cast(seed, i64)), mask)
    for _ in range(2):
        bits = f("and", f("mul", f("xor", bits, f("quotient", bits, 1 << 16)), 0x45D9F3B), mask)
    uniform = f("mul", f("add", g.cast(f("xor", bits, f("quotient", bits, 1 << 16)), f32), 0.5), 2.0**-_BITS)
    # The luckiest draws come of the smallest numbers, whose logarithm of 1 - x would have no bits left.
    series = f("mul", uniform, f("add", f("mul", uniform, 0.5), 1))
    waiting = f(
        "select", f("lt", uniform, _SMALL), series, f("neg", f("log", f("max", f("sub", 1, uniform), 2.0**-_BITS)))
    )
    return f("neg", f("log", waiting))
