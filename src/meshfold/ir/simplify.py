"""Rewrites of a Kernel that change no value: types, identities, common and dead operations."""

import math
from itertools import permutations

from xdsl.ir import Block, SSAValue
from xdsl.rewriter import Rewriter

from meshfold.dtypes import DType
from meshfold.ir import tile
from meshfold.ir.attributes import like
from meshfold.ir.functions import COMBINES, identity
from meshfold.ir.tile import Kernel, axes_of, dtype_of


def widen_types(body: Block) -> None:
    """Gives every value the axes that it needs. A carried value learns them from what is yielded."""
    changed = True
    while changed:
        changed = False
        for op in body.walk():
            if isinstance(op, tile.ValueOp):
                changed |= _widen(op.result, op.needed_axes())
            if isinstance(op, tile.CarryingOp):
                changed |= _widen_carried(op)


def _widen_carried(op: tile.CarryingOp) -> bool:
    changed = False
    for position, following in enumerate(tile.yielded(op.block)):
        axes = axes_of(op.initial[position], op.block.args[position], following)
        # A combine takes two sets of what is carried.
        arguments = [arg for block in op.blocks for arg in block.args[position :: len(op.initial)]]
        for value in (*arguments, op.final[position]):
            changed |= _widen(value, axes)
    return changed


def _widen(value: SSAValue, axes: frozenset[str]) -> bool:
    if axes <= axes_of(value):
        return False
    retype(value, axes_of(value) | axes, dtype_of(value))
    return True


def retype(value: SSAValue, axes: frozenset[str], dtype: DType) -> None:
    Rewriter.replace_value_with_new_type(value, tile.tile_type(axes, dtype))


def simplify_block(body: Block) -> None:
    for op in tile.find(body, tile.ValueOp):
        if isinstance(op, tile.DotOp) and op.addend and constant_of(op.addend) == 0:
            op.operands = [op.lhs, op.rhs]
        simpler = _simpler(op) if isinstance(op, tile.MapOp) else None
        if simpler:
            op.result.replace_all_uses_with(simpler)
    merge_equal(body)
    remove_dead(body)
    for op in tile.find(body, tile.MapOp):
        _fuse_sum_into_dot(op)


def constant_of(value: SSAValue) -> float | None:
    return value.owner.value.data if isinstance(value.owner, tile.ConstantOp) else None


def arguments(value: SSAValue, *functions: str) -> tuple[SSAValue, ...]:
    """Nothing, unless one of these functions gives the value."""
    op = value.owner
    return tuple(op.arguments) if isinstance(op, tile.MapOp) and op.function.data in functions else ()


def chosen_extreme(condition: SSAValue, chosen: SSAValue, other: SSAValue) -> str:
    """The function, max or min, if that is what a selection comes to. Between floats, it must then choose a NaN."""
    tests = [condition]
    if dtype_of(chosen).is_float:
        either = permutations(arguments(condition, "or"), 2)
        tests = [test for test, nan in either if arguments(nan, "ne") == (chosen, chosen)]
    rising_pairs = [arguments(test, "lt", "le") for test in tests]
    if (other, chosen) in rising_pairs:
        return "max"
    return "min" if (chosen, other) in rising_pairs else ""


def _simpler(op: tile.MapOp) -> SSAValue | None:
    function, dtype = op.function.data, dtype_of(op.result)
    constants = [constant_of(argument) for argument in op.arguments]
    if function == "copy" and op.arguments[0].type == op.result.type:
        return op.arguments[0]
    # Zero times anything else might be NaN.
    if function == "mul" and 0 in constants and _is_weight(op.arguments[1 - constants.index(0)]):
        return tile.insert_before(op, tile.ConstantOp(0, dtype, axes_of(op.result)))
    # fmax and fmin are left alone: they turn NaN into their other operand.
    if function in COMBINES and not function.startswith("f"):
        for constant, other in zip(constants, reversed(op.arguments), strict=True):
            if constant == identity(function, dtype) and other.type == op.result.type:
                return other
    return None


def _is_weight(value: SSAValue) -> bool:
    """Whether this is `exp((c - max(c, x)) * scale)`, an online softmax's first rescaling, which lies in [0, 1]."""
    if not arguments(value, "exp"):
        return False
    (exponent,) = arguments(value, "exp")
    factors = arguments(exponent, "mul")
    if factors and 0 < (constant_of(factors[1]) or 0) < math.inf:
        exponent = factors[0]
    if not arguments(exponent, "sub"):
        return False
    start, top = arguments(exponent, "sub")
    floor = constant_of(start)
    return floor is not None and math.isfinite(floor) and start in arguments(top, "max")


def merge_equal(block: Block, outer: dict[object, SSAValue] | None = None) -> None:
    """Common subexpression elimination. A load is forgotten once anything may have stored to its tensor."""
    seen = dict(outer or {})
    for op in block.ops:
        stored = {store.access.data.tensor for store in tile.find(op, tile.StoreOp)}
        if stored:
            seen = {key: value for key, value in seen.items() if _loaded_from(value) not in stored}
        for region in op.regions:
            for inner in region.blocks:
                merge_equal(inner, seen)
        if isinstance(op, tile.ValueOp):
            key = (op.name, tuple(op.operands), repr(op.properties), repr(op.attributes), op.result.type)
            first = seen.setdefault(key, op.result)
            if first is not op.result:
                op.result.replace_all_uses_with(first)


def _loaded_from(value: SSAValue) -> str:
    return value.owner.access.data.tensor if isinstance(value.owner, tile.LoadOp) else ""


def remove_dead(body: Block) -> None:
    for op in reversed(list(body.walk(region_first=True))):
        is_pure = isinstance(op, tile.ValueOp | tile.ForOp) and not any(tile.find(op, tile.StoreOp))
        if is_pure and all(result.first_use is None for result in op.results):
            Rewriter.erase_op(op)


def _fuse_sum_into_dot(op: tile.MapOp) -> None:
    if op.function.data != "add":
        return
    for product, other in (tuple(op.arguments)[::-1], tuple(op.arguments)):
        dot = product.owner
        if (
            isinstance(dot, tile.DotOp)
            and dot.addend is None
            and dot.parent is op.parent
            and product.has_one_use()
            and product.type == other.type == op.result.type
        ):
            fused = like(dot, tile.DotOp(dot.lhs, dot.rhs, dot.over.data, dtype_of(product), other))
            Rewriter.replace_op(op, fused)
            Rewriter.erase_op(dot)
            return


def infer_combines(kernel: Kernel) -> None:
    """Gives a `combine` to each loop whose carried values are all plain sums, products or extremes."""
    for loop in tile.find(kernel, tile.ForOp):
        functions = [accumulation(loop, position) for position in range(len(loop.initial))]
        starts_empty = all(
            function and constant_of(first) == identity(function, dtype_of(first))
            for function, first in zip(functions, loop.initial, strict=True)
        )
        if loop.combine.blocks or not functions or not starts_empty:
            continue
        block = Block(arg_types=[*loop.block.arg_types] * 2)
        ours, theirs = block.args[: len(functions)], block.args[len(functions) :]
        merges = [
            like(loop, tile.MapOp(str(function), [one, other], dtype_of(one)))
            for function, one, other in zip(functions, ours, theirs, strict=True)
        ]
        block.add_ops([*merges, tile.YieldOp([merge.result for merge in merges])])
        loop.combine.add_block(block)


def accumulation(loop: tile.ForOp, position: int) -> str | None:
    """The function by which a carried value gathers terms, if nothing else in the loop sees it."""
    carried, following = loop.block.args[position], tile.yielded(loop.block)[position]
    update = following.owner
    if not carried.has_one_use() or not following.has_one_use():
        return None
    if isinstance(update, tile.DotOp) and update.addend is carried:
        return "add"
    if isinstance(update, tile.MapOp) and update.function.data in COMBINES and carried in update.arguments:
        return update.function.data
    return None
