"""Sees through swizzled and flattened program ids.

Scalar index arithmetic is evaluated over the whole grid. If some of the scalars number the programs as
the points of a rectangle, and every address is affine in those, they become the grid's axes.
"""

import itertools
import math
from collections.abc import Callable
from functools import cache

import numpy as np

from meshfold.dtypes import Array
from meshfold.frontends.draft import Draft
from meshfold.ir.expr import Atom, Call, Expr, apply, linear, var, variables_of

_MOST_COORDINATES = 4
_TESTS = ("neg", "zero", "and", "or")


def recover_coordinates(draft: Draft) -> None:
    ids = frozenset(draft.grid)
    parts: dict[Expr, Expr] = {}
    for value in draft.expressions():
        _map_parts(value, ids, lambda part: parts.setdefault(part, part))
    for axis in draft.grid:
        draft.hints[axis] = draft.scalars.get(var(axis)) or draft.hints[axis]
    if all(part.is_affine for part in parts) or math.prod(map(draft.extents.__getitem__, ids)) > draft.most_programs:
        return
    shape = [draft.extents[axis] for axis in draft.grid]
    points = dict(zip(draft.grid, np.indices(shape).reshape(len(shape), -1), strict=True))
    with np.errstate(all="ignore"):
        tables = {part: part.evaluate(points) for part in parts}
        scalars = [(draft.resolved(value), hint) for value, hint in reversed(draft.scalars.items())]
        named = [
            (value.evaluate(points), hint)
            for value, hint in scalars
            if value.variables and value.variables <= ids and not value.lookups
        ]
    unnamed = [*points.values(), *(table // max(1, np.gcd.reduce(table)) for table in tables.values())]
    candidates: dict[bytes, tuple[Array, str]] = {}
    for table, hint in [*named, *((table, "") for table in unnamed)]:
        if table.min() == 0 < table.max() < len(table) and len(set(np.bincount(table))) == 1:
            candidates.setdefault(table.tobytes(), (table, hint))
    for count in range(1, _MOST_COORDINATES + 1):
        for chosen in itertools.combinations(reversed(candidates.values()), count):
            fits = _fit([table for table, _ in chosen], tables)
            if fits is not None:
                draft.grid[:] = [draft.new_axis(hint, int(table.max()) + 1) for table, hint in chosen]
                affine = {part: linear(zip(draft.grid, fit[1:], strict=True), fit[0]) for part, fit in fits.items()}
                draft.rewrite(lambda value, affine=affine: _map_parts(value, ids, affine.__getitem__))  # type: ignore[misc]
                return


def _map_parts(value: Expr, ids: frozenset[str], change: Callable[[Expr], Expr]) -> Expr:
    """Changes each largest sum that depends on program ids alone."""

    def is_own(atom: Atom) -> bool:
        is_test = isinstance(atom, Call) and atom.op in _TESTS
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


def _fit(coordinates: list[Array], tables: dict[Expr, Array]) -> dict[Expr, list[int]] | None:
    """Each table's constant and factors, if the coordinates fill a rectangle once and all are affine in them."""
    shape = [int(table.max()) + 1 for table in coordinates]
    if math.prod(shape) != len(coordinates[0]):
        return None
    program_at = np.full(shape, -1)
    program_at[tuple(coordinates)] = np.arange(program_at.size)
    if program_at.min() < 0:
        return None
    fits = {}
    for part, table in tables.items():
        origin = int(table[program_at.flat[0]])
        factors = [int(table[program_at[tuple(unit)]]) - origin for unit in np.eye(len(shape), dtype=int)]
        if (origin + np.array(factors) @ np.array(coordinates) != table).any():
            return None
        fits[part] = [origin, *factors]
    return fits
