"""Sees through swizzled and flattened program ids.

    x[id // 8, id % 8], id < 32      =>      x[m, n], m < 4, n < 8

Scalar index arithmetic is evaluated over the whole grid. If some of the scalars number the programs as
the points of a rectangle, and every address is affine in those, they become the grid's axes.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.frontends.draft import Draft
from meshfold.frontends.indices import TESTS
from meshfold.frontends.positions import count_positions
from meshfold.ir.expr import Atom, Call, Expr, apply, linear, var, variables_of

_MOST_COORDINATES = 4


class _Coordinate(NamedTuple):
    values: Array
    """In each program."""
    hint: str = ""

    @property
    def extent(self) -> int:
        return int(self.values.max()) + 1


class _Affine(NamedTuple):
    origin: int
    factors: list[int]
    """For each coordinate."""


def recover_coordinates(draft: Draft) -> None:
    for axis in draft.grid:
        draft.hints[axis] = draft.scalars.get(var(axis)) or draft.hints[axis]
    parts = _parts_of_ids(draft)
    if all(part.is_affine for part in parts) or count_positions(draft.grid, draft.extents) > draft.most_programs:
        return

    shape = [draft.extents[axis] for axis in draft.grid]
    ids = dict(zip(draft.grid, np.indices(shape).reshape(len(shape), -1), strict=True))
    with np.errstate(all="ignore"):
        tables = {part: part.evaluate(ids) for part in parts}
        candidates = _candidates(draft, ids, tables.values())
    for count in range(1, _MOST_COORDINATES + 1):
        for chosen in itertools.combinations(candidates, count):
            fits = _fit(chosen, tables)
            if fits is not None:
                _replace_grid(draft, chosen, fits)
                return


def _parts_of_ids(draft: Draft) -> list[Expr]:
    """All that `_map_parts` would change."""
    found: dict[Expr, Expr] = {}
    for value in draft.expressions():
        _map_parts(value, frozenset(draft.grid), lambda part: found.setdefault(part, part))
    return list(found)


def _candidates(draft: Draft, ids: Mapping[str, Array], tables: Iterable[Array]) -> list[_Coordinate]:
    """The source's own scalars, the ids, and the parts of addresses without their strides. Equal ones count once."""
    tried = []
    for scalar, hint in reversed(draft.scalars.items()):
        value = draft.resolved(scalar)
        if value.variables and value.variables <= ids.keys() and not value.lookups:
            tried.append(_Coordinate(value.evaluate(ids), hint))
    tried += [_Coordinate(values) for values in ids.values()]
    tried += [_Coordinate(table // max(1, np.gcd.reduce(table))) for table in tables]

    different: dict[bytes, _Coordinate] = {}
    for each in filter(_may_be_a_side, tried):
        different.setdefault(each.values.tobytes(), each)
    return list(reversed(different.values()))


def _may_be_a_side(coordinate: _Coordinate) -> bool:
    """Along a rectangle's side, each number from 0 up comes equally often."""
    values = coordinate.values
    return bool(values.min() == 0 < values.max() < len(values)) and len(set(np.bincount(values))) == 1


def _fit(coordinates: Sequence[_Coordinate], tables: Mapping[Expr, Array]) -> dict[Expr, _Affine] | None:
    """Each table in terms of the coordinates, if those fill a rectangle once and all are affine in them."""
    shape = [each.extent for each in coordinates]
    if math.prod(shape) != len(coordinates[0].values):
        return None
    points = np.array([each.values for each in coordinates])
    program_at = np.full(shape, -1)
    program_at[tuple(points)] = np.arange(program_at.size)
    if program_at.min() < 0:
        return None

    first = program_at.flat[0]
    neighbours = [program_at[tuple(unit)] for unit in np.eye(len(shape), dtype=int)]
    fits = {}
    for part, table in tables.items():
        origin = int(table[first])
        factors = [int(table[neighbour]) - origin for neighbour in neighbours]
        if (origin + np.array(factors) @ points != table).any():
            return None
        fits[part] = _Affine(origin, factors)
    return fits


def _replace_grid(draft: Draft, coordinates: Sequence[_Coordinate], fits: Mapping[Expr, _Affine]) -> None:
    ids = frozenset(draft.grid)
    draft.grid[:] = [draft.new_axis(each.hint, each.extent) for each in coordinates]
    affine = {part: linear(zip(draft.grid, fit.factors, strict=True), fit.origin) for part, fit in fits.items()}
    draft.rewrite(lambda value: _map_parts(value, ids, affine.__getitem__))


def _map_parts(value: Expr, ids: frozenset[str], change: Callable[[Expr], Expr]) -> Expr:
    """Changes each largest sum that depends on program ids alone."""

    def is_own(atom: Atom) -> bool:
        is_test = isinstance(atom, Call) and atom.op in TESTS
        return variables_of(atom) <= ids and not is_test and not linear([(atom, 1)]).lookups

    @cache
    def mapped(whole: Expr) -> Expr:
        own = [(atom, factor) for atom, factor in whole.terms if is_own(atom)]
        total = linear([], whole.const) + (change(linear(own)) if own else 0)
        for atom, factor in whole.terms:
            if not is_own(atom):
                total += factor * (var(atom) if isinstance(atom, str) else apply(atom.op, *map(mapped, atom.args)))
        return total

    return mapped(value)
