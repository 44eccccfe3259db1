"""Reads a StableHLO module into a graph: its functions, its control flow, and the operators that have regions."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

from meshfold.dtypes import Tensor, boolean, f32
from meshfold.errors import Error
from meshfold.frontends.graph import extremes, layers, pooling
from meshfold.frontends.graph.graph import Graph, Unsupported
from meshfold.frontends.graph.importers.stablehlo_operators import OPERATORS, Call, tensor_of
from meshfold.frontends.graph.importers.stablehlo_values import Reduction, Value, inverse, mapped
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.graph.scatters import scatter_points
from meshfold.frontends.graph.shapes import lanes_of
from meshfold.frontends.sliding import Sliding
from meshfold.ir.functions import identity

_COMBINES = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min", "or": "max", "and": "min"}
_MOST_STEPS = 1024
"""Of a loop, which is unrolled, with those of the loops within it."""


def parse(text: str, place: str) -> Any:
    try:
        with make_ir_context():
            return ir.Module.parse(text)
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        line_and_column = "".join(re.findall(r":\d+:\d+", str(first.location))[:1])
        raise Error(f"{place}{line_and_column}: this is not sound StableHLO: {first.message.rstrip('.')}.") from None


def _functions(module: Any) -> dict[str, Any]:
    return {op.attributes["sym_name"].value: op for op in module.body.operations if op.operation.name == "func.func"}


def _main(module: Any, place: str) -> Any:
    functions = _functions(module)
    if "main" not in functions and len(functions) != 1:
        raise Error(f"{place} has no function called main. Give its entry point that name.")
    return (functions.get("main") or next(iter(functions.values()))).regions[0].blocks[0]


def inputs_of(module: Any, place: str) -> list[Tensor]:
    try:
        return [tensor_of(argument.type) for argument in _main(module, place).arguments]
    except Unsupported as reason:
        raise Error(f"{place}: of an argument, {reason}.") from None


def to_graph(module: Any, graph: Graph, inputs: Sequence[Node]) -> None:
    with module.context:
        results = _Importer(graph, _functions(module)).run(_main(module, graph.name), list(map(Value.of, inputs)))
    graph.outputs += [result.plain(graph) for result in results]


class _Importer:
    def __init__(self, graph: Graph, functions: dict[str, Any]) -> None:
        self.g, self.functions = graph, functions
        self.values: dict[Any, Value] = {}
        self.count = 0
        self.handlers: dict[str, Callable[..., Any]] = OPERATORS | {
            "func.call": lambda call, *operands: self._called(call, "callee", operands),
            "stablehlo.composite": lambda call, *operands: self._called(call, "decomposition", operands),
            "stablehlo.while": self._while,
            "stablehlo.case": self._case,
            "stablehlo.reduce": _reduce,
            "stablehlo.reduce_window": _reduce_window,
            "stablehlo.scatter": _scatter,
        }
        self.steps: int | None = None
        """So far, of the outermost loop that is being unrolled and those within it."""

    def run(self, block: Any, arguments: Sequence[Value]) -> list[Value]:
        self.values |= zip(block.arguments, arguments, strict=True)
        *steps, end = block.operations
        for op in steps:
            results = self._results(op, [self.values[operand] for operand in op.operands])
            self.values |= zip(op.results, results, strict=True)
        return [self.values[operand] for operand in end.operands]

    def _results(self, op: Any, operands: list[Value]) -> list[Value]:
        name = op.operation.name
        self.g.label, self.count = f"{name.partition('.')[2]}_{self.count}", self.count + 1
        try:
            if name not in self.handlers:
                raise Unsupported("meshfold has no such operator")
            returned = self.handlers[name](Call(self.g, op), *operands)
        except Unsupported as reason:
            source = re.search(r'"([^"]+\.py)":(\d+)', str(op.location))
            place = f"{source[1]}:{source[2]}" if source else self.g.name
            raise Error(f"{place}: {name} is not supported, as {reason}. docs/models.md lists what is.") from None
        several = returned if isinstance(returned, list) else [returned]
        results = [Value.of(x) if isinstance(x, Node) else x for x in several]
        self.g.results.update(result.node for result in results)
        return results

    def _called(self, call: Call, key: str, operands: Sequence[Value]) -> list[Value]:
        return self.run(self.functions[call.attribute(key).value].regions[0].blocks[0], operands)

    def _while(self, call: Call, *operands: Value) -> list[Value]:
        test, body = (region.blocks[0] for region in call.op.regions)
        state, is_outermost = list(operands), self.steps is None
        self.steps = self.steps or 0
        while self._goes_on(test, state):
            self.steps += 1
            if self.steps > _MOST_STEPS:
                raise Unsupported(f"it takes over {_MOST_STEPS:,} steps")
            state = list(map(self._settled, self.run(body, state)))
        if is_outermost:
            self.steps = None
        return state

    def _goes_on(self, test: Any, state: Sequence[Value]) -> bool:
        (condition,) = self.run(test, state)
        if not condition.node.is_constant:
            raise Unsupported("its count of steps depends on data")
        return bool(self.g.known(condition.node, "test").item())

    def _settled(self, value: Value) -> Value:
        """A counter would otherwise be the sum of all its steps."""
        if value.order or not value.node.is_constant:
            return value
        return Value.of(self.g.constant(self.g.known(value.node, "counter"), value.dtype))

    def _case(self, call: Call, index: Value) -> list[Value]:
        """Unless it is known which is taken, all the branches run. The last is for any index that no other has."""
        *others, last = (region.blocks[0] for region in call.op.regions)
        if index.node.is_constant:
            taken = self.g.known(index.node, "index").item()
            return self.run(others[taken] if 0 <= taken < len(others) else last, [])
        results = self.run(last, [])
        for number, branch in enumerate(others):
            is_taken = Value.of(self.g.map("eq", index.node, number))
            pairs = zip(self.run(branch, []), results, strict=True)
            results = [mapped(self.g, "select", is_taken, *pair) for pair in pairs]
        return results


def _combine_of(call: Call) -> str:
    """The one function that is its region, or nothing if that only passes its second argument on."""
    block = call.op.regions[0].blocks[0]
    *steps, end = block.operations
    if not steps and list(end.operands) == list(block.arguments)[1:]:
        return ""
    name = steps[0].operation.name.partition(".")[2] if len(steps) == 1 else ""
    is_on_bits = name in ("and", "or") and tensor_of(block.arguments[0].type).dtype is not boolean
    if name not in _COMBINES or is_on_bits or set(steps[0].operands) != set(block.arguments):
        raise Unsupported("it combines by something other than a sum, a product, a maximum or a minimum")
    return _COMBINES[name]


def _starting_from(g: Graph, start: Value, combine: str, result: Value) -> Value:
    is_empty = start.number == (combine == "min" if start.dtype is boolean else identity(combine, start.dtype))
    return result if is_empty else mapped(g, combine, result, start)


def _reduce(call: Call, *operands: Value) -> Value | list[Node]:
    g, axes = call.g, call.integers("dimensions")
    if len(operands) > 2:
        return _arg_extreme(call, *operands)
    (x, start), combine = operands, _combine_of(call)
    if not combine:
        raise Unsupported("it combines nothing")
    kept = tuple(d for d in range(len(x.order)) if d not in axes)
    wide = g.cast(x.node, f32) if x.dtype is boolean or (x.dtype.is_float and combine in ("add", "mul")) else x.node
    node = g.cast(g.reduce(combine, wide, [x.order[d] for d in axes]) if axes else wide, x.dtype)
    order = inverse(inverse([x.order[d] for d in kept]))  # The node's dimensions that are left, numbered afresh.
    return _starting_from(g, start, combine, Value(node, order, Reduction(combine, x, axes, kept)))


def _arg_extreme(call: Call, x: Value, places: Value, *starts: Value) -> list[Node]:
    """As JAX writes argmax and argmin: the first comparison says which, and ties go to the lesser position."""
    g, axes, steps = call.g, call.integers("dimensions"), list(call.op.regions[0].blocks[0].operations)
    tests = [op.attributes["comparison_direction"] for op in steps if op.operation.name == "stablehlo.compare"]
    directions = [stablehlo.ComparisonDirectionAttr(each).value for each in tests]
    is_of_positions = len(axes) == 1 and places.node is g.cast(
        g.index(x.shape, lanes_of(x.shape)[axes[0]]), places.dtype
    )
    if len(starts) != 2 or not is_of_positions or directions not in ([way, "NE", "EQ", "LT"] for way in ("GT", "LT")):
        raise Unsupported("it reduces several tensors, and is no argmax or argmin")
    combine, values = {"GT": "max", "LT": "min"}[directions[0]], x.plain(g)
    found = g.reshape(extremes.arg_extreme(g, combine, values, axes[0]), call.result.shape)
    return [g.reduce(combine, values, axes), g.cast(found, places.dtype)]


def _reduce_window(call: Call, x: Value, start: Value, *others: Value) -> Value:
    g, rank = call.g, len(x.order)
    combine = "" if others else _combine_of(call)
    if combine not in ("add", "max") or max(call.integers("base_dilations", rank), default=1) > 1:
        raise Unsupported("it is no running sum, and no pooling by a sum or a maximum")
    if start.number != identity(combine, x.dtype):
        raise Unsupported("its padding would count")
    window, strides = call.integers("window_dimensions"), call.integers("window_strides", rank)
    before, after = call.padding(rank)
    whole = Sliding(x.shape, window, strides, before, after, call.integers("window_dilations", rank))
    moving = [d for d in range(rank) if (window[d], strides[d], before[d], after[d]) != (1, 1, 0, 0)]
    if not moving:
        return x
    sliding = Sliding(*(tuple(sides[d] for d in moving) for sides in whole))
    if combine == "add" and _is_running(sliding):
        return Value(layers.running_sum(g, x.node, x.order[moving[0]], reverse=not sliding.before[0]), x.order)
    if min(*before, *after) < 0:
        raise Unsupported("its padding is negative")
    lying = [*(d for d in range(rank) if d not in moving), *moving]
    return Value(pooling.pool(g, x.arranged(g, lying), combine, sliding), inverse(lying))


def _is_running(sliding: Sliding) -> bool:
    """As JAX writes a running sum: a window as long as the one dimension, which slides in from one end."""
    if len(sliding.image) != 1:
        return False
    size, taps, stride, before, after, dilation = (side for (side,) in sliding)
    return (taps, stride, dilation) == (size, 1, 1) and {before, after} == {0, size - 1}


def _scatter(call: Call, x: Value, ids: Value, updates: Value, *others: Value) -> Node:
    """As `x.at[i, j].set(updates)`, for positions in the first dimensions. One outside the tensor is dropped."""
    g, numbers = call.g, stablehlo.ScatterDimensionNumbers(call.attribute("scatter_dimension_numbers"))
    count, table = len(numbers.inserted_window_dims), ids.plain(g)
    points = table.shape[: numbers.index_vector_dim]
    is_by_points = numbers.inserted_window_dims == numbers.scattered_dims_to_operand_dims == list(range(count))
    has_points_first = min(numbers.update_window_dims, default=len(points)) == len(points)
    is_whole = has_points_first and updates.shape == (*points, *x.shape[count:])
    combine = "" if others else _combine_of(call)
    if others or combine == "mul" or numbers.input_batching_dims or not (is_by_points and is_whole):
        raise Unsupported("it does not set, or add to, whole slices at positions in the first dimensions")
    columns = [g.reshape(each, points) for each in g.split(g.reshape(table, (-1, count)), 1, [1] * count)]
    is_inside = g.constant(1, boolean)
    for column, size in zip(columns, x.shape, strict=False):
        is_inside = g.map("and", is_inside, g.map("and", g.map("le", 0, column), g.map("lt", column, size)))
    # What is dropped goes to a spare slice after the last.
    places = [g.map("select", is_inside, column, 0 if d else x.shape[0]) for d, column in enumerate(columns)]
    spared = g.pad_along(x.plain(g), 0, 0, 1)
    return g.slice(scatter_points(g, spared, places, updates.plain(g), combine), 0, slice(x.shape[0]))
