"""Where a quotient may become the cheaper product with a reciprocal, which can differ in the last bit."""

from collections.abc import Sequence

from meshfold.frontends.graph.nodes import Attention, Map, Node, Product, in_order, is_folded

_STEPS = ("floor", "ceil", "remainder")
_ROUNDED = ("exp", "exp2", "erf", "tanh", "sigmoid", "rsqrt")
"""No two libraries agree on these to the last bit."""


def exact_nodes(outputs: Sequence[Node]) -> set[Node]:
    """Those whose last bit may show: in a result, or where it decides a step, as in `floor(x / 41)`."""
    exact = set(outputs)
    for node in reversed(in_order(outputs, is_folded)):
        function = node.function if isinstance(node, Map) else ""
        is_step = function in _STEPS or not node.dtype.is_float
        if is_step or (node in exact and function not in _ROUNDED and not isinstance(node, Product | Attention)):
            exact.update(node.operands)
    return exact
