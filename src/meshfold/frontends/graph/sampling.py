"""Choosing each sequence's next token from its logits, on the device."""

from meshfold.dtypes import f32, i64
from meshfold.frontends.graph.extremes import CHUNK, arg_extreme, picked_chunks, reduced_chunks
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.nodes import Node, dimension

_HOPELESS = 64.0
"""A token that is this far behind the best, in units of the temperature, is never drawn."""
_HALVINGS = 22
"""They bring that range down to 2**-16, and weights that are closer than this count as tied."""
_BITS = 31
"""Of the hash. Its products with constants of as many bits fit an i64."""
_SPREADER = 0x4F1BBCDD
"""2**31 over the golden ratio, made odd. Its multiples keep neighbouring positions far apart."""
_MIXER = 0x45D9F3B
_SERIES_BELOW = 1 / 16
"""Below this, x + x**2 / 2 is within 0.2% of -log(1 - x)."""


def greedy(g: Graph, logits: Node) -> Node:
    return arg_extreme(g, "max", logits, -1)


def drawn(g: Graph, logits: Node, temperature: Node, top_k: Node, seed: Node) -> Node:
    """From the softmax of the `top_k` best. A chunk is drawn by its total weight, and then one of its tokens."""
    f, wide = g.map, g.cast(logits, f32)
    scores = g.barrier(f("div", f("sub", wide, g.reduce("max", wide, [-1], keep=True)), temperature))
    weights = g.barrier(f("select", f("le", _threshold(g, scores, top_k), scores), f("exp", scores), 0))
    chunk = _winner(g, reduced_chunks(g, "add", weights, CHUNK), seed, first=CHUNK)
    within = _winner(g, picked_chunks(g, weights, chunk, CHUNK, 0.0), seed, first=0)
    return f("add", f("mul", chunk, CHUNK), within)


def _winner(g: Graph, weights: Node, seed: Node, first: int) -> Node:
    """Each waits for a random time, at its own rate, and so comes first in proportion to it. No long sum is needed."""
    uniform = g.barrier(_uniform(g, seed, weights.shape, first))
    # The luckiest draws come of the smallest numbers, whose logarithm of 1 - x would have no bits left.
    series = g.map("mul", uniform, g.map("add", g.map("mul", uniform, 0.5), 1))
    direct = g.map("neg", g.map("log", g.map("max", g.map("sub", 1, uniform), 2.0**-_BITS)))
    speeds = g.barrier(g.map("div", weights, g.map("select", g.map("lt", uniform, _SERIES_BELOW), series, direct)))
    return greedy(g, speeds)


def _threshold(g: Graph, scores: Node, count: Node) -> Node:
    """The most that so many of each row reach, by bisection. So the count can change from call to call."""
    low, high = g.broadcast(g.constant(-_HOPELESS), count.shape), g.broadcast(g.constant(0.0), count.shape)
    for _ in range(_HALVINGS):
        middle = g.map("mul", g.map("add", low, high), 0.5)
        is_enough = g.map("le", count, g.reduce("add", g.cast(g.map("le", middle, scores), f32), [-1], keep=True))
        low, high = g.map("select", is_enough, middle, low), g.map("select", is_enough, high, middle)
        g.barriers.update((low, high))
    return low


def _uniform(g: Graph, seed: Node, shape: tuple[int, ...], first: int) -> Node:
    """Between 0 and 1, by Mueller's hash of each row's seed and each position, counted from `first`."""
    f, mask = g.map, (1 << _BITS) - 1
    scattered = g.index(shape[-1:], (dimension(0) + first) * _SPREADER % (1 << _BITS))
    bits = f("xor", scattered, g.cast(seed, i64))

    def folded(word: Node) -> Node:
        return f("xor", word, f("quotient", word, 1 << 16))

    for _ in range(2):
        bits = f("and", f("mul", folded(bits), _MIXER), mask)
    return f("mul", f("add", g.cast(folded(bits), f32), 0.5), 2.0**-_BITS)
