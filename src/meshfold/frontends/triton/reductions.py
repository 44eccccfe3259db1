"""TTIR's products, reductions and scans."""

import itertools

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from meshfold.dtypes import Array, boolean
from meshfold.frontends.lanes.reductions import dot, reduced, reduced_by, scanned, scanned_by, without
from meshfold.frontends.lanes.values import Data, Known
from meshfold.frontends.positions import lanes
from meshfold.frontends.triton import elementwise
from meshfold.frontends.triton.lifter import Handler, TtirLifter, name_of, setting
from meshfold.ir import tile
from meshfold.ir.functions import COMBINES, FUNCTIONS, identity

_ON_TRUTHS = {"or": "max", "and": "min", "max": "max", "min": "min"}
_CHOICES = ("arith.select", "arith.andi", "arith.ori")


def _plain_combine(lifter: TtirLifter, body: Block, value: Known) -> str:
    """The function that is all of a combine's body, if it is one that `tile.reduce` has."""
    if len(body.args) != 2:
        return ""
    source = lifter.source
    pair = Block(arg_types=[tile.tile_type((), lifter.dtype(body.args[0]))] * 2).args
    with lifter.on_trial():
        (result,) = lifter.run(body, *(Data(each, (), ()) for each in pair))
    lifter.source = source
    op = result.value.owner if isinstance(result, Data) else None
    if not isinstance(op, tile.MapOp) or set(op.arguments) != set(pair):
        return ""
    if value.dtype is boolean:
        return _ON_TRUTHS.get(op.function.data, "")
    return op.function.data if op.function.data in COMBINES else ""


def _chosen_extreme(body: Block) -> tuple[str, str] | None:
    """For a combine of (value, index) pairs that picks one: which value it prefers, and which index on a tie."""
    if not _only_chooses(body):
        return None
    # It sees only the order of the values and that of the indices, so two of each make every case.
    pairs = list(itertools.product((0, 1), (2, 3)))
    for by_value, by_index in itertools.product((min, max), repeat=2):
        if all(
            _picked(body, first, second) == (by_value if first[0] != second[0] else by_index)(first, second)
            for first, second in itertools.product(pairs, repeat=2)
        ):
            return by_value.__name__, by_index.__name__
    return None


def _only_chooses(body: Block) -> bool:
    """Whether it takes two pairs and nothing else, compares like with like by the order of `max`, and selects."""
    *steps, _ = body.ops
    own = {*body.args, *(result for step in steps for result in step.results)}
    if len(body.args) != 4 or not all(own.issuperset(op.operands) for op in body.ops):
        return False
    likes = set(body.args[0::2]), set(body.args[1::2])

    def is_plain_comparison(op: Operation) -> bool:
        if name_of(op) not in elementwise.PREDICATES or set(op.operands) not in likes:
            return False
        return elementwise.comparison_of(op) is not None and not elementwise.compares_unsigned(op)

    return all(name_of(step) in _CHOICES or is_plain_comparison(step) for step in steps)


def _picked(body: Block, first: tuple[int, int], second: tuple[int, int]) -> tuple[int, ...]:
    """What a combine that only chooses makes of two pairs."""
    *steps, end = body.ops
    values: dict[SSAValue, Array] = dict(zip(body.args, map(np.array, (*first, *second)), strict=True))
    for step in steps:
        operands = [values[each] for each in step.operands]
        if name_of(step) in _CHOICES:
            result = FUNCTIONS[elementwise.FUNCTIONS[name_of(step)]].evaluate(*operands)
        else:
            comparison = elementwise.comparison_of(step)
            assert comparison
            result = FUNCTIONS[comparison.function].evaluate(*comparison.in_order(operands))
        values[step.results[0]] = result
    return tuple(int(values[each]) for each in end.operands)


def _reduce(lifter: TtirLifter, op: Operation, *operands: Known) -> list[Known]:
    body, axis, shape = op.regions[0].block, setting(op, "axis"), operands[0].shape
    if combine := _plain_combine(lifter, body, operands[0]):
        return [reduced(lifter, combine, operands[0], axis)]
    ways = _chosen_extreme(body)
    if ways is None:
        return reduced_by(lifter, lifter.step_of(body), operands, axis)
    f = lifter.apply
    values, indices = operands
    by_value, by_index = ways
    extreme = reduced(lifter, by_value, values, axis)
    in_each_lane = lifter.moved(extreme, without(lanes(shape), axis), shape)
    is_extreme = f("or", f("eq", values, in_each_lane), f("ne", values, values))  # Any NaN is the extreme.
    candidates = f("select", is_extreme, indices, identity(by_index, indices.dtype))
    return [extreme, reduced(lifter, by_index, candidates, axis)]


def _scan(lifter: TtirLifter, op: Operation, *operands: Known) -> list[Known]:
    body, axis, backward = op.regions[0].block, setting(op, "axis"), bool(setting(op, "reverse"))
    if combine := _plain_combine(lifter, body, operands[0]):
        return [scanned(lifter, combine, operands[0], axis, backward)]
    return scanned_by(lifter, lifter.step_of(body), operands, axis, backward)


HANDLERS: dict[str, Handler] = {
    "tt.dot": lambda lifter, op, *operands: dot(lifter, *operands),
    "tt.reduce": _reduce,
    "tt.scan": _scan,
}
