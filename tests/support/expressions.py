"""A Hypothesis strategy for element-wise expressions, each of which can be traced or worked out in NumPy."""

import numpy as np
from hypothesis import strategies as st

import meshfold as mf
from meshfold.frontends.dsl.values import apply

LEAVES = st.sampled_from(["x", "y", "row", "x", "y", "position"])
CONSTANTS = st.sampled_from([0.0, 1.0, -1.0, 0.25, 3.0])
UNARY = {"neg": np.negative, "abs": np.abs, "tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "sin": np.sin}
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
TESTS = {"lt": np.less, "le": np.less_equal, "ne": np.not_equal}
_IN_NUMPY = UNARY | BINARY | TESTS | {"select": np.where, "div": np.divide}


def draw_expression(draw, depth):
    """Nested tuples of a function and its operands. Only inputs are compared, so that rounding decides no branch."""
    kind = draw(st.sampled_from(["unary", "binary", "binary", "constant", "select", "select"])) if depth else "leaf"
    if kind == "leaf":
        return draw(LEAVES)
    if kind == "unary":
        return draw(st.sampled_from(list(UNARY))), draw_expression(draw, depth - 1)
    if kind == "select":
        sides = draw(st.permutations([draw(LEAVES), draw(LEAVES | CONSTANTS)]))
        choices = [draw(CONSTANTS) if draw(st.booleans()) else draw_expression(draw, depth - 1) for _ in range(2)]
        return "select", (draw(st.sampled_from(list(TESTS))), *sides), *choices
    first = draw_expression(draw, depth - 1)
    if kind == "constant" and draw(st.booleans()):
        return "div", first, draw(st.sampled_from([4.0, 3.0]))
    second = draw(CONSTANTS) if kind == "constant" else draw_expression(draw, depth - 1)
    return draw(st.sampled_from(list(BINARY))), *draw(st.permutations([first, second]))


def evaluate(expression, leaves, call):
    if isinstance(expression, tuple):
        return call(expression[0], *(evaluate(each, leaves, call) for each in expression[1:]))
    return leaves[expression] if isinstance(expression, str) else expression


def in_numpy(expression, x, y, row):
    rows, columns = np.indices(x.shape)
    leaves = {"x": x, "y": y, "row": row, "position": (columns - rows) / 64}
    return evaluate(expression, leaves, lambda name, *operands: _IN_NUMPY[name](*operands)) + np.zeros(x.shape)


def kernel_of(*expressions):
    """It has a result for each, stacked."""

    @mf.kernel
    def drawn(x, y, row):
        out = mf.empty((len(expressions), *x.shape), "f32")
        for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
            leaves = {"x": x[m, n], "y": y[m, n], "row": row[n], "position": apply("mul", n - m, 1 / 64)}
            for number, expression in enumerate(expressions):
                out[number, m, n] = evaluate(expression, leaves, apply)
        return out

    return drawn
