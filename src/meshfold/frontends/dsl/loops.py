"""The grid and loops of a DSL function.

A loop's body is recorded once, and stands for every step. The tiles and numbers that it assigns to plain variables
are carried round. Any other state would be reset at each step, so the body is first rehearsed: if the recording
then comes out otherwise than the rehearsal did, something else has lasted from one step to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue

from meshfold.dtypes import boolean
from meshfold.errors import Error
from meshfold.frontends.draft import values_defined_by
from meshfold.frontends.dsl.state import Snapshot, changes, snapshot
from meshfold.frontends.dsl.trace import block_of, current, refuse
from meshfold.frontends.dsl.values import Index, Tile, arithmetic_type, as_tile, index_expr, is_always
from meshfold.ir import tile
from meshfold.ir.expr import Expr, expr, var
from meshfold.ir.lengths import Length
from meshfold.ir.simplify import retype

Combine = Callable[..., Any]


class Grid:
    def __init__(self, axes: Mapping[str, int]) -> None:
        self.axes = axes

    def __iter__(self) -> Iterator[Any]:
        trace = current()
        if trace.grid is not None:
            raise refuse("a kernel has one mf.grid. Call a second kernel from a plain function.")
        for name, extent in self.axes.items():
            trace.declare(name, extent)
        trace.grid = tuple(self.axes)
        indices = tuple(Index(var(name)) for name in self.axes)
        trace.open_blocks.append(trace.body)
        yield indices[0] if len(indices) == 1 else indices
        trace.open_blocks.pop()


@dataclass(frozen=True)
class _Rehearsal:
    block: Block
    state: Snapshot
    """As it left the variables that are not carried."""
    changed: list[str]


class Loop:
    """`rewriting` makes the `for` statement call `enter` and `leave` round its body, in each of the `passes`."""

    def __init__(self, axis: str, stop: Expr, combine: Combine | None) -> None:
        self.axis, self.stop, self.combine = axis, stop, combine

    def __iter__(self) -> Iterator[Any]:
        raise refuse("mf.loop must stand directly in a `for` statement of the @mf.kernel function.")

    def passes(self) -> Iterator[Index]:
        """The rehearsal, then the recording."""
        trace = current()
        self.rehearsal: _Rehearsal | None = None
        self.is_recorded = False
        names, axes = list(trace.names), dict(trace.axes)
        yield Index(var(self.axis))
        if self.rehearsal:
            trace.names, trace.axes = names, axes
            yield Index(var(self.axis))

    def enter(
        self, variables: Mapping[str, Any], assigned: Collection[str], shared: Callable[[], Mapping[str, Any]]
    ) -> Mapping[str, Tile]:
        """Opens the body, and gives the values that the carried variables have in it.

        `shared` gives the variables that the function has from its module and from enclosing functions.
        """
        if not self.rehearsal:
            self.initial = {
                name: as_tile(value) for name, value in variables.items() if name in assigned and _can_start(value)
            }
            self.shared = shared
            self.shared_places = snapshot(shared()).keys()
            self.state = self._other_state(variables)
        self.block = Block(arg_types=[first.value.type for first in self.initial.values()])
        arguments = zip(self.initial.items(), self.block.args, strict=True)
        self.carried = {name: Tile(argument, first.axes) for (name, first), argument in arguments}
        current().open_blocks.append(self.block)
        return self.carried

    def leave(self, variables: Mapping[str, Any]) -> Mapping[str, Tile]:
        """Closes the body, and gives the values that the carried variables have after the loop."""
        trace = current()
        results = self._results(variables)
        trace.emit(tile.YieldOp([result.value for result in results.values()]))
        trace.open_blocks.pop()
        state = self._other_state(variables)
        if not self.rehearsal:
            self.rehearsal = _Rehearsal(self.block, state, changes(self.state, state))
            trace.rehearsed[self.block] = self._not_carried(self.rehearsal.changed)
            return {}
        self._check_against(self.rehearsal, state)
        del trace.rehearsed[self.rehearsal.block]
        for op in self.rehearsal.block.walk():
            op.operands = []  # The values from outside must not count it among their users.
        self.is_recorded = True

        initial = [self.initial[name].value for name in results]
        loop = trace.emit(tile.ForOp(self.axis, self.stop, initial, self.block, self._trace_combine(results)))
        for name, final in zip(results, loop.final, strict=True):
            final.name_hint = name if name.isascii() else None
        return {name: Tile(final, results[name].axes) for name, final in zip(results, loop.final, strict=True)}

    def _check_against(self, rehearsal: _Rehearsal, state: Snapshot) -> None:
        """The recording must have left the same state as the rehearsal, and done the same."""
        if drifting := changes(rehearsal.state, state, is_own=lambda held: not _can_start(held)):
            raise self._not_carried(drifting)
        if _fingerprint(rehearsal.block) != _fingerprint(self.block):
            raise self._not_carried(rehearsal.changed)

    def _other_state(self, variables: Mapping[str, Any]) -> Snapshot:
        """What is shared may grow, as a log or a cache does, but not change."""
        shared = {place: held for place, held in snapshot(self.shared()).items() if place in self.shared_places}
        return shared | snapshot({name: value for name, value in variables.items() if name not in self.initial})

    def _not_carried(self, places: list[str]) -> Error:
        subject = places[0] if places else "something outside this function"
        return refuse(
            f"{subject} changes from one step of this loop to the next, and only a plain variable can be carried "
            "round. Keep that state in one, and start it before the loop as a number or a tile, such as mf.zeros(axes)."
        )

    def _results(self, variables: Mapping[str, Any]) -> dict[str, Tile]:
        """What each carried variable becomes. One that proves to be a temporary loses its argument."""
        results = {}
        for name, argument in zip(self.carried, self.block.args, strict=True):
            value = variables.get(name)
            is_read = argument.first_use is not None
            if not is_read and not isinstance(value, Tile | Index) and not _is_number(value):
                self.block.erase_arg(argument)
                continue
            result = as_tile(value)
            if not is_read and self.axis in result.axes:
                self.block.erase_arg(argument)
                continue
            self._widen(name, argument, result)
            results[name] = result
        return results

    def _widen(self, name: str, argument: SSAValue, result: Tile) -> None:
        first, then = self.carried[name].dtype, result.dtype
        if then is first or then is boolean:
            return
        # The body has been recorded in the arithmetic of the first type, which must hold what the value becomes.
        wide = arithmetic_type([first, then])
        if first is boolean or wide is not arithmetic_type([first]):
            start = "0.0" if then.is_float else f"mf.zeros(axes, '{then}')"
            raise refuse(f"{name} starts as {first} and becomes {then}. Start it as {start}.")
        retype(argument, tile.axes_of(argument), wide)

    def _trace_combine(self, results: Mapping[str, Tile]) -> Block | None:
        if self.combine is None:
            return None
        trace, names = current(), list(results)
        block = Block(arg_types=[*self.block.arg_types] * 2)
        tiles = [Tile(argument, results[name].axes) for argument, name in zip(block.args, names * 2, strict=True)]
        sides = [_State(zip(names, half, strict=True)) for half in (tiles[: len(names)], tiles[len(names) :])]
        outer, trace.open_blocks = trace.open_blocks, [block]
        merged = self.combine(*sides)
        if not isinstance(merged, Mapping) or set(merged) != set(names):
            raise refuse(f"this loop's combine must return a dict with the keys {', '.join(names)}.")
        trace.emit(tile.YieldOp([as_tile(merged[name]).value for name in names]))
        trace.open_blocks = outer
        return block


class _State(dict[str, Tile]):
    """A loop's carried variables, as attributes."""

    def __getattr__(self, name: str) -> Tile:
        if name not in self:
            raise refuse(f"the loop carries {', '.join(self)}; it has no {name}.")
        return self[name]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)


def _can_start(value: object) -> bool:
    """A tile that an earlier loop left behind cannot."""
    return block_of(value.value) in current().open_blocks if isinstance(value, Tile) else _is_number(value)


def _fingerprint(block: Block) -> list[object]:
    """Equal for two bodies that do the same to the same values from outside."""
    numbers: dict[SSAValue, object] = {argument: number for number, argument in enumerate(block.args)}
    steps: list[object] = []
    for op in block.walk():
        operands = [numbers.get(operand, operand) for operand in op.operands]
        steps.append((op.name, repr(op.properties), op.result_types, operands))
        for value in values_defined_by(op):
            numbers[value] = len(numbers)
    return steps


def grid(**axes: int) -> Grid:
    """Parallel axes, by name and extent. `for m, n in mf.grid(m=M, n=N)` visits each block once."""
    return Grid(axes)


def loop(
    *, stop: Index | Tile | int | None = None, combine: Combine | None = None, block: int = 0, **axis: int
) -> Loop:
    """One axis whose blocks are visited in order. The result must not depend on their size, unless `block` fixes it.

    Blocks that begin at or after `stop` may be skipped, so they must change nothing. `combine(a, b)` takes
    the carried variables of two runs over disjoint blocks, as attributes, and returns a dict of those of one
    run over both; it lets cores share the loop. Plain sums and maxima need none.
    """
    if len(axis) != 1:
        raise refuse("mf.loop takes one axis, as in mf.loop(k=K). Nest loops for more.")
    ((name, extent),) = axis.items()
    current().declare(name, extent, block)
    axes = current().axes
    is_whole = stop is None or (isinstance(stop, Length) and is_always(stop, extent))
    end = expr(axes[name].extent) if is_whole else index_expr(stop)
    for other in end.looked_up_by:
        axes[other] = axes[other]._replace(block=1)  # A block must have one end.
    return Loop(name, end, combine)
