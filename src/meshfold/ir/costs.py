"""What an element-wise function costs on a vector unit, given the costs that its machine file lists."""

from collections.abc import Mapping

from meshfold.ir.functions import FUNCTIONS, OPERANDS


def function_cycles(function: str, listed: Mapping[str, float]) -> float:
    """For one vector. `listed["default"]` is the cost of one simple operation."""
    if function in listed:
        return listed[function]
    row = FUNCTIONS[function]
    if row.operations is not None:
        return row.operations * listed["default"]
    applied: set[tuple[object, ...]] = set()  # An expansion that asks twice for one value computes it once.

    def record(*call: object) -> object:
        applied.add(call)
        return call

    assert row.expansion
    row.expansion(record, *OPERANDS[: row.arity])
    # A set has no fixed order, and a sum of floats depends on its order.
    return sum(sorted(function_cycles(str(call[0]), listed) for call in applied))
