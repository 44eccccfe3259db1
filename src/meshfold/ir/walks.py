"""How a mover walks a block: by whole tiles of its tensor, or row by row in runs of evenly spaced elements.

x[m, n + 32]                                  whole tiles
x[ids[m], n]                                  a run for each m
x[m, n // 9 * 11 + n % 9] if 0 < n % 9        a run of 8 for each m, and for each line of 9 lanes
x[m, n // 2]                                  a run for each m, of which each element fills two lanes
x[m, ids[n]]                                  lines of one lane
x[m // 7 * 9 + m % 7, n]                      a band of 7 evenly spaced runs, whose index is worked out once
x[m + 16, n]                                  a band of strips, each of which is half a row of tiles
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from meshfold.ir.access import UNIT, Access
from meshfold.ir.expr import Atom, Call, Expr, all_of, apply, ceil_div, expr, maximum, minimum, select, var
from meshfold.ir.periods import is_inside
from meshfold.ir.ranges import Extents, rejoined, simplify
from meshfold.ir.tile import Axis

# The variables that count the parts of a walk.
LINE = "walk.line"
BAND = "walk.band"
_STRIP = "walk.strip"
_LANE = "walk.lane"
_GROUP = "walk.group"


@dataclass(frozen=True)
class TileWalk:
    """The stored tensor's coordinates of each tile's first lane. The access's predicate is the same across a tile."""

    matrix: Expr
    row: Expr
    column: Expr
    together: tuple[int, int] = (1, 1)
    """The rows and columns of tiles that one request takes, as they are contiguous in both the page and the slot."""


class Run(NamedTuple):
    lane: Expr
    """Its first, along the axis of columns."""
    length: Expr
    offset: Expr
    """Of its first element in the stored tensor."""
    valid: Expr


@dataclass(frozen=True)
class Strip:
    """Rows of a tensor in tiles that move together, in pieces of one face or of two. Each piece is contiguous."""

    rows: int
    piece: int
    """Its columns."""


@dataclass(frozen=True)
class RunWalk:
    """The axis along a block's columns is cut into lines of `period` lanes, which the variable `LINE` counts.

    Where `valid` holds, a line's lanes from `first` up to `stop` are the stored elements `offset + step * lane`.
    """

    period: int
    offset: Expr
    step: int
    first: Expr
    stop: Expr
    valid: Expr
    counter: str = LINE
    bands: "RunWalk | None" = None
    """The same walk down a block's rows, if a mover can take them so. Its elements are the starts of lines."""
    strip: Strip | None = None
    """If there is one, the bands count these in place of rows."""
    repeat: int = 1
    """How many adjacent lanes each element fills. The steps are from one such group to the next."""

    @property
    def rows_together(self) -> int:
        return self.strip.rows if self.strip else 1

    def banded(self, origin: Expr, size: Expr) -> tuple[Expr, Expr]:
        """A block's rows, as the bands count them."""
        return origin // self.rows_together, size // self.rows_together

    def lines(self, origin: Expr, size: Expr) -> tuple[Expr, Expr]:
        """The first line that a block has lanes of, and how many it has lanes of."""
        first = origin // self.period
        return first, ceil_div(origin + size, self.period) - first

    def run(self, line: Expr, origin: Expr, size: Expr) -> Run:
        """The part of a line that is valid and within a block. Its length may be 0 or less."""
        offset, first, stop, valid = (
            x.substitute({self.counter: line}) for x in (self.offset, self.first, self.stop, self.valid)
        )
        start = line * self.period
        if self.period > 1:
            first, stop = maximum(first, origin - start), minimum(stop, origin + size - start)
        return Run(start + first, stop - first, offset + first // self.repeat * self.step, valid)

    def elements(self, lane: Expr, length: Expr) -> Expr:
        """How many a run reads."""
        return ceil_div(lane % self.repeat + length, self.repeat)


class Band(NamedTuple):
    """The part of a band that is within a block, for one line."""

    row: Expr
    """Its first, counted from the block's."""
    rows: Expr
    skipped: Expr
    """How many of its first rows are not valid."""
    taken: Expr
    """How many that follow those are."""
    offset: Expr
    """Of the first element that is taken."""


def band_of(walk: RunWalk, band: Expr, line: Expr, rows: tuple[Expr, Expr], columns: tuple[Expr, Expr]) -> Band:
    """`rows` and `columns` are the block's origin and size along each, the rows as the bands count them."""
    assert walk.bands
    origin, size = rows
    period = walk.bands.period
    first, stop = maximum(band * period, origin), minimum((band + 1) * period, origin + size)
    lane, length, offset, valid = (each.substitute({LINE: line}) for each in walk.bands.run(band, origin, size))
    offset += walk.run(line, *columns).lane - line * walk.period
    return Band(
        row=first - origin,
        rows=stop - first,
        skipped=minimum(lane, stop) - first,
        taken=select(valid, maximum(length, 0), 0),
        offset=offset,
    )


Walk = TileWalk | RunWalk


def is_aligned(walk: RunWalk, columns: int, lanes: int) -> bool:
    """Whether each element lies as far past a multiple of so many lanes in its row, of `columns`, as in its slot."""
    shift = walk.offset - var(LINE) * walk.period if LINE in walk.offset.variables else walk.offset
    return is_multiple(shift if columns % lanes == 0 else shift.divided(columns)[1], lanes)


def tile_walk(
    access: Access, coordinates: tuple[Expr, Expr, Expr], extents: Extents, tile: tuple[int, int]
) -> TileWalk | None:
    """For blocks that start on tiles, if each of their tiles is one of the tensor's."""
    corner, tests = list(coordinates), access.valid.conjuncts()
    for side, (axis, edge) in enumerate(zip(access.layout[-2:], tile, strict=True), 1):
        if axis == UNIT or extents[axis] == 1:
            continue
        lines = _Lines(axis, edge, extents, counter=f"{axis}.tile")
        starts = []
        # Across a tile, this side's coordinate must step by one. The others, and the tests, must stay as they are.
        for place, value in enumerate([*corner, *tests]):
            spaced = lines.split(value)
            if not spaced or spaced.step != (1 if place == side else 0):
                return None
            starts.append(spaced.start)
        corner, tests = starts[: len(corner)], starts[len(corner) :]
    starts_on_tile = all(is_multiple(simplify(at, extents), edge) for at, edge in zip(corner[1:], tile, strict=True))
    return TileWalk(*coordinates) if starts_on_tile else None


def run_walk(offset: Expr, valid: Expr, axis: str, extents: Extents, counter: str = LINE) -> RunWalk:
    """With the longest lines along `axis` in which the elements are evenly spaced and the valid ones adjacent."""
    extent = extents.get(axis, 1)
    divisors = offset.divisors(axis) | valid.divisors(axis)
    common = {math.gcd(one, other) for one in (extent, *divisors) for other in divisors}
    for period in sorted({extent, *(each for each in divisors | common if each < extent)}, reverse=True):
        if walk := _in_lines(offset, valid, _Lines(axis, period, extents, counter)):
            return walk
    walk = _in_lines(offset, valid, _Lines(axis, 1, extents, counter))
    assert walk
    return walk


def with_repeats(walk: RunWalk, axis: str, extents: Extents) -> RunWalk:
    """For a read each of whose lines is one element over and over: with such lines joined, where they are adjacent."""
    times = walk.period
    if walk.step != 0 or (walk.first, walk.stop) != (expr(0), expr(times)) or times >= extents.get(axis, 1):
        return walk
    offset, valid = (each.substitute({LINE: var(_GROUP)}) for each in (walk.offset, walk.valid))
    groups = run_walk(offset, valid, _GROUP, {**extents, _GROUP: -(-extents[axis] // times)})
    if groups.period == 1 or groups.step != 1:
        return walk
    first, stop = groups.first * times, groups.stop * times
    return replace(groups, period=groups.period * times, first=first, stop=stop, repeat=times)


def in_bands(walk: RunWalk, plane: tuple[str, ...], extents: Extents) -> RunWalk:
    """With bands, if its lines are contiguous, valid or not as wholes, and evenly spaced from row to row."""
    if not _has_whole_lines(walk):
        return walk
    rows, columns = plane
    bands = run_walk(walk.offset, walk.valid, rows, _with_lines(extents, walk, columns), BAND)
    return replace(walk, bands=bands) if bands.period > 1 and bands.step > 0 else walk


def in_strips(walk: RunWalk, plane: tuple[str, ...], extents: Extents, width: int, strip: Strip) -> RunWalk | None:
    """For a matrix in tiles that is so wide, if each piece of a block's strips is a piece of one of the matrix's."""
    rows, columns = plane
    if not _has_whole_lines(walk) or extents[rows] % strip.rows:
        return None
    # What follows a row's last piece is padding.
    takes_whole_rows = walk.period == extents[columns] == width
    if not takes_whole_rows and (walk.period % strip.piece or extents[columns] % strip.piece or width % strip.piece):
        return None

    strips = _Lines(rows, strip.rows, _with_lines(extents, walk, columns), _STRIP)
    offset, *tests = map(strips.split, [walk.offset, *walk.valid.conjuncts()])
    starts = [test.start for test in tests if test and test.step == 0]
    if not offset or offset.step != width or len(starts) < len(tests):
        return None
    start, valid = rejoined(offset.start), all_of(starts)

    # It is taken from the nearest strip, as a line that is not valid may start before its own.
    half = strip.rows * width // 2
    column = (start + half).divided(2 * half)[1] - half
    axes = tuple(Axis.of(name, extent) for name, extent in strips.extents.items())
    if not is_multiple(column, strip.piece) or not is_inside(column, valid, width - walk.period + 1, axes):
        return None
    return replace(walk, bands=run_walk(start, valid, _STRIP, strips.extents, BAND), strip=strip)


def _has_whole_lines(walk: RunWalk) -> bool:
    is_whole = (walk.first, walk.stop) == (expr(0), expr(walk.period))
    return is_whole and walk.step == 1 and not walk.offset.lookups and not walk.valid.lookups


def _with_lines(extents: Extents, walk: RunWalk, columns: str) -> Extents:
    return {**extents, LINE: -(-extents[columns] // walk.period)}


def is_multiple(value: Expr, factor: int) -> bool:
    """Whether that is plain to see."""
    return _common_factor(value, value.const) % factor == 0


def _common_factor(value: Expr, other: int) -> int:
    """Of `other` and of all the terms of `value`."""
    return math.gcd(other, *(k * _factor_of(atom) for atom, k in value.terms))


def _factor_of(atom: Atom) -> int:
    if isinstance(atom, Call) and atom.op == "%" and atom.args[1].is_const:
        return math.gcd(_common_factor(atom.args[0], atom.args[0].const), atom.args[1].const)
    return 1


def _in_lines(offset: Expr, valid: Expr, lines: "_Lines") -> RunWalk | None:
    spaced = lines.split(offset)
    if not spaced:
        return None
    first, stop, tests = expr(0), expr(lines.lanes), []
    for test in valid.conjuncts():
        if uniform := lines.split(test):
            tests.append(uniform.start)
            continue
        # An inequality that changes along the line cuts off one of its ends.
        excess = None if test.excess is None else lines.split(test.excess)
        if not excess:
            return None
        if excess.step > 0:
            stop = minimum(stop, ceil_div(-excess.start, excess.step))
        else:
            first = maximum(first, excess.start // -excess.step + 1)
    step = spaced.step if lines.lanes > 1 else 1
    return RunWalk(lines.lanes, rejoined(spaced.start), step, first, stop, all_of(tests), lines.counter)


class _Spaced(NamedTuple):
    """`start + step * lane`."""

    start: Expr
    step: int


class _Lines:
    """One axis, as `counter * period + lane`."""

    def __init__(self, axis: str, period: int, extents: Extents, counter: str = LINE) -> None:
        extent = extents.get(axis, 1)
        self.lanes, self.counter = min(period, extent), counter
        self.position = {axis: var(counter) * period + var(_LANE)}
        self.extents = {**extents, counter: -(-extent // period), _LANE: self.lanes}

    def split(self, value: Expr) -> _Spaced | None:
        """None unless it changes by one step from each lane of a line to the next."""
        return self._sum(rejoined(simplify(value.substitute(self.position), self.extents)))

    def _sum(self, value: Expr) -> _Spaced | None:
        if _LANE not in value.variables:
            return _Spaced(value, 0)
        start, step = expr(value.const), 0
        for atom, k in value.terms:
            term = self._atom(atom)
            if not term:
                return None
            start, step = start + term.start * k, step + term.step * k
        return _Spaced(start, step)

    def _atom(self, atom: Atom) -> _Spaced | None:
        if isinstance(atom, str):
            return _Spaced(expr(0), 1) if atom == _LANE else _Spaced(var(atom), 0)
        parts = [part for part in map(self._sum, atom.args) if part]
        if len(parts) < len(atom.args):
            return None
        start = apply(atom.op, *(part.start for part in parts))
        if not any(part.step for part in parts):
            return _Spaced(start, 0)
        if atom.op == "neg":
            return _Spaced(start, 0) if self._passes_no_multiple(parts[0], 0) else None
        if atom.divisor and self._passes_no_multiple(parts[0], atom.divisor):
            return _Spaced(start, parts[0].step if atom.op == "%" else 0)
        return None

    def _passes_no_multiple(self, value: _Spaced, divisor: int) -> bool:
        """Whether every line stays between two multiples of `divisor`, or if that is 0, on one side of zero."""
        spacing = _common_factor(value.start, divisor)
        return spacing > 0 and 0 <= value.start.const % spacing + value.step * (self.lanes - 1) < spacing
