"""The Module of a host function for any lengths, from those that it has for a few.

    grid m=3001; grid m=2777; grid m=3913      =>      grid m=tokens

A host is plain Python that takes real arrays, so it can only be run for particular lengths. Its kernels come out alike
but for some integers, and each of those is fitted by a simple formula. Short lengths and whole blocks are lifted to
other kernels, so at some of these the values are compared.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.rewriter import Rewriter

from meshfold.dtypes import Array, DType, Tensor, f32, i64
from meshfold.errors import Error
from meshfold.ir import tile
from meshfold.ir.attributes import ExprAttr, RecordAttr, like
from meshfold.ir.binding import with_lengths
from meshfold.ir.expr import Call, Expr, apply, expr, var
from meshfold.ir.interpreter import Reference, interpret
from meshfold.ir.lengths import Dim, Lengths, Size, as_size, dims_of, sizes_at, varies
from meshfold.ir.module import Launch, Module, View
from meshfold.ir.tile import Axis, Kernel, Parameter
from meshfold.ir.verdict import judge

_PLACES = (0.97, 0.59, 0.83, 0.66, 0.74, 0.91)
"""Where the lengths that are tried lie, as parts of their maxima. In the upper half, rounding up gives one block."""
_SHORT = (1, 2, 17, 32, 128)
_MOST_LANES_COMPARED, _MOST_ELEMENTS_COMPARED = 1 << 32, 1 << 23
"""Of any one value, and of all the tensors, of a kernel whose values are compared. Either takes a few seconds."""
_LARGEST_BLOCK = 1 << 12


class _Unlike(Exception):
    """Something differs between two lengths by more than a formula."""


def generalised(arguments: Mapping[str, Any], module_for: Callable[[Mapping[str, Any]], Module], place: str) -> Module:
    sizes = (size for value in arguments.values() if isinstance(value, Tensor) for size in value.sizes)
    dims = dims_of([*sizes, *(value for value in arguments.values() if varies([value]))])

    def module_at(lengths: Lengths) -> Module:
        fixed = {
            name: Tensor(sizes_at(x.sizes, lengths), x.dtype) for name, x in arguments.items() if isinstance(x, Tensor)
        }
        scalars = {name: sizes_at([x], lengths)[0] for name, x in arguments.items() if varies([x])}
        return module_for({**arguments, **fixed, **scalars})

    def fitted(scale: int) -> Module:
        trials = [_trial(dims, number, scale) for number in range(len(_PLACES))]
        return _Fitter(dims, trials).module(list(map(module_at, trials)))

    try:
        try:
            module = fitted(scale=1)
        except _Unlike:  # Some trials may have had one block, and others two. Past the maxima, all have several.
            module = fitted(scale=2)
        for lengths in _checks(dims):
            _compare(module, lengths, module_at)
    except _Unlike as difference:
        raise Error(
            f"{place}: {difference}, so one plan cannot serve every {' and '.join(dims)}. Keep blocks and branches "
            "the same for all lengths, or give those sizes as numbers."
        ) from None
    return module


def _trial(dims: Lengths, number: int, scale: int) -> Lengths:
    """Odd, so that no block divides them."""
    places = itertools.cycle(_PLACES[number:] + _PLACES[:number])
    return {
        name: min(int(scale * most * place) | 1, scale * most - 1 | 1)
        for (name, most), place in zip(dims.items(), places, strict=False)
    }


def _checks(dims: Lengths) -> list[Lengths]:
    short = [{name: min(length + n, most) for n, (name, most) in enumerate(dims.items())} for length in _SHORT]
    return list({repr(each): each for each in (*short, dims)}.values())


class _Fitter:
    """Each method takes what each trial gave, and gives what stands for all."""

    def __init__(self, dims: Lengths, trials: Sequence[Lengths]) -> None:
        self.trials = trials
        self.formulas = [(each, [sizes_at([each], trial)[0] for trial in trials]) for each in _formulas(dims)]

    def module(self, modules: Sequence[Module]) -> Module:
        first = modules[0]
        _require_same("the launches", [[launch.bound for launch in each.launches] for each in modules])
        if any(launch.views for launch in first.launches):
            raise _Unlike("a kernel is passed a slice or a transpose")
        variables = {
            name: replace(variable, tensor=self.tensor([each.variables[name].tensor for each in modules]))
            for name, variable in first.variables.items()
        }
        kernels = zip(*([launch.kernel for launch in each.launches] for each in modules), strict=True)
        results = [
            View(views[0].name, self.shape([view.shape for view in views]))
            for views in zip(*(each.results for each in modules), strict=True)
        ]
        return replace(
            first,
            parameters={
                name: variables[name].tensor if name in variables else x for name, x in first.parameters.items()
            },
            variables=variables,
            launches=[Launch(self.kernel(each), x.bound) for each, x in zip(kernels, first.launches, strict=True)],
            returned=results if isinstance(first.returned, list) else next(iter(results), None),
        )

    def kernel(self, kernels: Sequence[Kernel]) -> Kernel:
        kernel, walks = kernels[0].clone(), list(map(tile.walk, kernels))
        _require_same(
            f"the operations of {kernel.title.data}", [[(op.name, op.result_types) for op in x] for x in walks]
        )
        for op, versions in zip(tile.walk(kernel), zip(*walks, strict=True), strict=True):
            if isinstance(op, tile.ConstantOp):
                self._constant(op, [each.value.data for each in versions])
                continue
            for key, held in op.properties.items():
                data = self.record([each.properties[key].data for each in versions])
                op.properties[key] = type(held)(data) if isinstance(held, RecordAttr) else held
        for loop in tile.find(kernel, tile.ForOp):
            if loop.stop.data == kernel.lengths.get(loop.axis.data):
                loop.stop = ExprAttr(expr(kernel.extents[loop.axis.data]))
        return kernel

    def _constant(self, op: tile.ConstantOp, numbers: Sequence[float]) -> None:
        """One that varies must be a length, such as a mean is divided by."""
        if len(set(map(repr, numbers))) == 1:
            return
        if any(number % 1 for number in numbers):
            raise _Unlike("a float that is no length changes with them")
        index = tile.IndexOp(expr(self.size(list(map(int, numbers)))), i64, tile.axes_of(op.result))
        converted = tile.MapOp("copy", [index.result], tile.dtype_of(op.result))
        Rewriter.replace_op(op, [like(op, index), like(op, converted)])

    def record(self, records: Sequence[Any]) -> Any:
        first = records[0]
        if isinstance(first, Expr):
            return self.index(records)
        if isinstance(first, Axis):
            _require_same(f"the blocks of {first.name}", [(axis.name, axis.block) for axis in records])
            return Axis.of(first.name, self.size([axis.extent for axis in records]), first.block)
        if isinstance(first, Parameter):
            return Parameter.of(first.name, self.tensor([each.tensor for each in records]))
        if isinstance(first, tuple):
            _require_same("the axes and tensors", list(map(len, records)))
            return tuple(map(self.record, zip(*records, strict=True)))
        if dataclasses.is_dataclass(first) and not isinstance(first, DType):
            return type(records[0])(
                *(self.record([getattr(x, f.name) for x in records]) for f in dataclasses.fields(first))
            )
        _require_same("the constants", list(map(repr, records)))
        return first

    def index(self, indices: Sequence[Expr]) -> Expr:
        forms = [[atom.op if isinstance(atom, Call) else atom for atom, _ in index.terms] for index in indices]
        _require_same("the indices", forms)
        total = expr(self.size([index.const for index in indices]))
        for terms in zip(*(index.terms for index in indices), strict=True):
            atom, factors = terms[0][0], [factor for _, factor in terms]
            if isinstance(atom, Call):
                operands = zip(*(call.args for call, _ in terms), strict=True)
                total += apply(atom.op, *map(self.index, operands)) * self.size(factors)
            else:
                total += var(atom) * self.size(factors)
        return total

    def tensor(self, tensors: Sequence[Tensor]) -> Tensor:
        return Tensor(self.shape([tensor.shape for tensor in tensors]), tensors[0].dtype)

    def shape(self, shapes: Sequence[tuple[int, ...]]) -> tuple[Size, ...]:
        _require_same("the shapes", list(map(len, shapes)))
        return tuple(map(self.size, zip(*shapes, strict=True)))

    def size(self, numbers: Sequence[int]) -> Size:
        """A multiple of the first formula that fits, plus a constant."""
        if len(set(numbers)) == 1:
            return numbers[0]
        for formula, values in self.formulas:
            if rise := values[1] - values[0]:
                factor = (numbers[1] - numbers[0]) // rise
                if len(constants := {n - factor * value for n, value in zip(numbers, values, strict=True)}) == 1:
                    return formula * factor + constants.pop()
        raise _Unlike(f"no simple formula gives the numbers {', '.join(map(str, numbers))}")


def _formulas(dims: Lengths) -> Iterator[Size]:
    """Products of lengths, and of how many blocks they fill. The plainest come first."""
    lengths = [Dim(name, most) for name, most in dims.items()]
    products = [math.prod(x) for count in (1, 2, 3) for x in itertools.combinations_with_replacement(lengths, count)]
    yield from products
    yield from (one + other for one, other in itertools.combinations(lengths, 2))
    for bits, whole in itertools.product(range(1, _LARGEST_BLOCK.bit_length()), products[: len(lengths) * 3]):
        blocks = as_size((expr(whole) + (1 << bits) - 1) // (1 << bits))
        yield from (blocks * factor for factor in (1, *lengths) if varies([blocks]))


def _require_same(what: str, versions: Sequence[object]) -> None:
    if any(version != versions[0] for version in versions):
        raise _Unlike(f"{what} differ from one length to another")


def _compare(module: Module, lengths: Lengths, module_at: Callable[[Lengths], Module]) -> None:
    """With what the host itself launches for these lengths, if that is quick to compute."""
    kernels = [with_lengths(launch.kernel, lengths) for launch in module.launches]
    if not module.allows(lengths) or not all(map(_is_quick, kernels)):
        return
    own, at = module_at(lengths), " and ".join(f"{name} {length}" for name, length in lengths.items())
    fitted = replace(module, launches=[replace(x, kernel=k) for x, k in zip(module.launches, kernels, strict=True)])
    if [sizes_at(view.shape, lengths) for view in module.results] != [view.shape for view in own.results]:
        raise _Unlike(f"at {at} the results have other shapes")
    # Small positive numbers, and indices of 0 and 1, suit any kernel.
    random = np.random.default_rng(0)
    inputs = {
        name: (random.random(x.shape) * 1.9).astype(x.dtype.numpy)
        for name, x in own.parameters.items()
        if isinstance(x, Tensor)
    }
    expected = _computed(own, inputs, lengths)
    try:
        found = _computed(fitted, inputs, lengths)
    except Error:
        raise _Unlike(f"at {at} the accesses differ from those at longer lengths") from None
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = ours.tolerance.reshape(-1) + theirs.tolerance.reshape(-1)
        if not judge(ours.values.reshape(-1), theirs.values.reshape(-1), tolerance, f32).ok:
            raise _Unlike(f"at {at} the host computes something else")


def _is_quick(kernel: Kernel) -> bool:
    elements = sum(tensor.size for tensor in kernel.tensors.values())
    return elements <= _MOST_ELEMENTS_COMPARED and math.prod(kernel.extents.values()) <= _MOST_LANES_COMPARED


def _computed(module: Module, inputs: Mapping[str, Array], lengths: Lengths) -> list[Reference]:
    """The results, and then the inputs."""
    made = {name: np.zeros(sizes_at(x.sizes, lengths), x.dtype.numpy) for name, x in module.made.items()}
    found = {name: Reference(array, np.zeros(array.shape, np.float32)) for name, array in {**inputs, **made}.items()}
    for launch in module.launches:
        tensors = {own: launch.seen(own, found[name].values) for own, name in launch.bound.items()}
        found |= {launch.bound[own]: result for own, result in interpret(launch.kernel, tensors).items()}
    return [found[name] for name in (*(view.name for view in module.results), *inputs)]
