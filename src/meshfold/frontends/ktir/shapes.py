"""`tensor`, and the parts of `linalg` that only move elements: each maps an index to an index of its operand."""

import math
from collections.abc import Sequence
from dataclasses import replace

from meshfold.dtypes import i64
from meshfold.frontends.ktir.elementwise import checked, constant, listed, select
from meshfold.frontends.ktir.lifter import Handler, Lifter
from meshfold.frontends.ktir.syntax import Op
from meshfold.frontends.ktir.values import Asking, Element, Index, Site, Tensor, dtype_of, shape_of
from meshfold.frontends.positions import unravelled
from meshfold.ir.expr import Expr, all_of, expr, maximum, minimum
from meshfold.ir.ranges import bounds
from meshfold.ir.storage import flat_offset


def reshaped(op: Op, source: Tensor, shape: tuple[int, ...]) -> Tensor:
    if math.prod(shape) != math.prod(source.shape):
        raise op.error(f"{op.name} cannot make {'x'.join(map(str, shape))} elements of {source}.")
    return source.rearranged(shape, lambda index: unravelled(flat_offset(index, shape), source.shape))


def inputs_and_output(lifter: Lifter, op: Op, inputs: int | None = None) -> tuple[list[Tensor], Tensor]:
    """Of a `linalg` operation with one result."""
    operands = lifter.operands(op)
    if not operands:
        raise op.error(f"{op.name} has no ins and no outs here.")
    *ins, out = operands
    if op.settings["outs"] != len(operands) - 1 or inputs not in (None, len(ins)):
        raise op.error(f"{op.name} has {op.settings['outs']} ins and {len(operands) - op.settings['outs']} outs here.")
    return ins, checked(op, out) if op.types else out


def _like(op: Op, result: Tensor, out: Tensor) -> list[Tensor]:
    if (result.shape, result.dtype) != (out.shape, out.dtype):
        raise op.error(f"{op.name} gives {result} here, but its outs is {out}.")
    return [result]


def _empty(lifter: Lifter, op: Op) -> list[Tensor]:
    zero = constant(lifter, 0, dtype_of(op.types[0], op))
    return [replace(zero.spread(shape_of(op.types[0], op)), is_undefined=True)]


def _spread(op: Op, scalar: Tensor, shape: tuple[int, ...]) -> Tensor:
    if scalar.shape:
        raise op.error(f"{op.name} takes a scalar, not {scalar}.")
    return scalar.spread(shape)


def _splat(lifter: Lifter, op: Op) -> list[Tensor]:
    return [checked(op, _spread(op, lifter.operands(op, 1)[0], shape_of(op.types[0], op)))]


def _fill(lifter: Lifter, op: Op) -> list[Tensor]:
    (scalar,), out = inputs_and_output(lifter, op, 1)
    return _like(op, _spread(op, scalar, out.shape), out)


def _reshape(lifter: Lifter, op: Op) -> list[Tensor]:
    return [checked(op, reshaped(op, lifter.operands(op, 1)[0], shape_of(op.types[0], op)))]


def _reshape_to_sizes(lifter: Lifter, op: Op) -> list[Tensor]:
    """`tensor.reshape` has the sizes as an operand too, which must agree with its type."""
    source, sizes = lifter.operands(op, 2)
    shape = shape_of(op.types[0], op)
    if sizes.shape != (len(shape),):
        raise op.error(f"{op.types[0]} has {len(shape)} sizes, but {op.operands[1].name} is {sizes}.")
    ask = lifter.trace.asking(lifter.site)
    given = [ask.element(sizes, [expr(d)]) for d in range(len(shape))]
    for d, (size, declared) in enumerate(zip(given, shape, strict=True)):
        if isinstance(size, Expr) and size.is_const and size.const != declared:
            raise op.error(f"size {d} of {op.types[0]} is {declared}, but {op.operands[1].name} makes it {size}.")
    return [checked(op, reshaped(op, source, shape))]


def _from_elements(lifter: Lifter, op: Op) -> list[Tensor]:
    shape, dtype = shape_of(op.types[0], op), dtype_of(op.types[0], op)
    scalars = [checked(op, each, op.types[0].element) for each in lifter.operands(op, math.prod(shape))]
    return [checked(op, listed(lifter, scalars, shape, dtype))]


def _transpose(lifter: Lifter, op: Op) -> list[Tensor]:
    (source,), out = inputs_and_output(lifter, op, 1)
    order = op.integers("permutation")
    if sorted(order) != list(range(len(source.shape))):
        raise op.error(f"{order} is not a permutation of the dimensions of {source}.")
    shape = [source.shape[d] for d in order]
    return _like(op, source.rearranged(shape, lambda index: [index[order.index(d)] for d in sorted(order)]), out)


def _broadcast(lifter: Lifter, op: Op) -> list[Tensor]:
    (source,), out = inputs_and_output(lifter, op, 1)
    kept = [d for d in range(len(out.shape)) if d not in op.integers("dimensions")]
    if tuple(out.shape[d] for d in kept) != source.shape:
        raise op.error(f"{source} cannot be broadcast to {out} along {op.integers('dimensions')}.")
    return _like(op, source.rearranged(out.shape, lambda index: [index[d] for d in kept]), out)


def _window(lifter: Lifter, op: Op, whole: Tensor) -> tuple[list[Expr], tuple[int, ...], tuple[int, ...]]:
    """The offsets, sizes and strides of a slice, or of one element."""
    lists, rank = op.settings["lists"], len(whole.shape)
    if len(lists) != (1 if op.name == "tensor.extract" else 3) or any(len(each) != rank for each in lists):
        raise op.error(f"{op.name}'s lists do not fit {whole}.")
    offsets = [lifter.affine(op, each) for each in lists[0]]
    sizes = strides = (1,) * rank
    if op.name != "tensor.extract":
        sizes, strides = (lifter.numbers(op, each, "sizes and strides") for each in lists[1:])
    for offset, size, stride, limit in zip(offsets, sizes, strides, whole.shape, strict=True):
        low, high = bounds(offset, lifter.trace.draft.extents)
        if min(size, stride) < 1 or (offset.is_affine and (low < 0 or high + (size - 1) * stride >= limit)):
            raise op.error(f"{size} elements from {low} to {high} on, {stride} apart, do not fit in {whole}.")
    return offsets, sizes, strides


def _extract(lifter: Lifter, op: Op) -> list[Tensor]:
    (source,) = lifter.operands(op, 1)
    if lifter.body is None and op.name == "tensor.extract":
        return [_extract_within_element(lifter, op, source)]
    offsets, sizes, strides = _window(lifter, op, source)

    def recipe(index: Index, ask: Asking) -> Element:
        moved = [ask.own(offset) + at * stride for offset, at, stride in zip(offsets, index, strides, strict=True)]
        return ask.element(source, moved)

    part = lifter.tensor(sizes, source.dtype, recipe)
    if op.name == "tensor.extract":
        return [reshaped(op, part, ())]
    return [checked(op, reshaped(op, part, shape_of(op.types[0], op)))]


def _extract_within_element(lifter: Lifter, op: Op, source: Tensor) -> Tensor:
    """Its indices may follow the position of the element that is being computed."""
    names = [name for each in op.settings["lists"] for name in each]
    if len(names) != len(source.shape) or not all(isinstance(name, str) for name in names):
        raise op.error(f"tensor.extract's indices do not fit {source}.")
    indices = [lifter.get(op.operands[0]._replace(name=name), Tensor) for name in names]

    def recipe(index: Index, ask: Asking) -> Element:
        found = [None if each.shape else ask.element(each, ()) for each in indices]
        known = [each for each in found if isinstance(each, Expr)]
        if len(known) < len(found):
            raise op.error("tensor.extract's indices here depend on data. Use an indirect access tile.")
        return ask.element(source, known)

    return lifter.tensor((), source.dtype, recipe)


def _insert_slice(lifter: Lifter, op: Op) -> list[Tensor]:
    given, whole = lifter.operands(op, 2)
    offsets, sizes, strides = _window(lifter, op, whole)
    part = reshaped(op, given, sizes)
    if part.dtype is not whole.dtype:
        raise op.error(f"{given} cannot be inserted into {whole}.")

    def recipe(index: Index, ask: Asking) -> Element:
        tests: list[Expr] = []
        nearest = []
        for position, offset, size, stride in zip(index, offsets, sizes, strides, strict=True):
            distance = position - ask.own(offset)
            step = distance // stride
            tests += [step >= 0, step < size, (distance % stride).equals(0)]
            nearest.append(maximum(minimum(step, size - 1), 0))  # So that the part's loads keep within their tensors.
        inserted, kept = ask.element(part, nearest), ask.element(whole, index)
        return select(ask, ask.simplify(all_of(tests)), inserted, kept, whole.dtype)

    return [checked(op, lifter.tensor(whole.shape, whole.dtype, recipe))]


def element_of_region(lifter: Lifter, op: Op, arguments: Sequence[Tensor], result: int, ask: Asking) -> Tensor:
    """One of the scalars that `op`'s region yields."""
    with lifter.changed(site=ask.site):
        yielded = lifter.run(op.regions[0], arguments, op)
    found = yielded[result] if result < len(yielded) else None
    if not isinstance(found, Tensor) or found.shape:
        raise op.error(f"the region of {op.name} must yield a scalar for each result.")
    return found


def position(site: Site, at: Expr) -> Tensor:
    return Tensor((), i64, site, lambda index, ask: at)


def _generate(lifter: Lifter, op: Op) -> list[Tensor]:
    inner, dtype = lifter.for_elements(), dtype_of(op.types[0], op)

    def recipe(index: Index, ask: Asking) -> Element:
        found = element_of_region(inner, op, [position(ask.site, at) for at in index], 0, ask)
        return ask.element(checked(op, found, op.types[0].element), ())

    return [lifter.tensor(shape_of(op.types[0], op), dtype, recipe)]


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("tensor.collapse_shape", "tensor.expand_shape", "tensor.cast"), _reshape),
    **dict.fromkeys(("tensor.extract", "tensor.extract_slice"), _extract),
    "tensor.reshape": _reshape_to_sizes,
    "tensor.from_elements": _from_elements,
    "tensor.empty": _empty,
    "tensor.splat": _splat,
    "tensor.generate": _generate,
    "tensor.insert_slice": _insert_slice,
    "linalg.fill": _fill,
    "linalg.transpose": _transpose,
    "linalg.broadcast": _broadcast,
}
