"""The families of plans for a processor, whose threads pass no blocks on."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from meshfold.ir import tile
from meshfold.ir.expr import TRUE
from meshfold.lowering.pipeline import symbolic_program
from meshfold.lowering.vectorize import Vectors, usual_registers
from meshfold.plan.native import PANEL_VECTORS, packings, vector_registers
from meshfold.plan.pins import Pins, changed
from meshfold.plan.plan import Move, Pack, Plan
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import ceil_div
from meshfold.search.bound import Bound
from meshfold.search.neighbourhood import holds, moved, reorderings
from meshfold.search.space import Space

_FOLDS = 5
"""A few threads can be spread in few ways that differ."""
_WIDE_ROW = (1, 8)
"""Vectors of sums. It needs as many registers again for what is added to them."""
_BLOCKS_EACH = 2
"""The least that the grid must have for each thread, for no loop to be split."""
_MOST_STREAMS = 4


class NativeSpace(Space):
    def __init__(self, problem: Problem, pins: Pins, bound: Bound, constants: Collection[str]) -> None:
        super().__init__(problem, pins, bound)
        self.constants = constants
        self.multiplies = any(tile.find(problem.kernel, tile.DotOp))
        self.vectors = Vectors(symbolic_program(problem, (), ()), problem)

    def starts(self) -> Iterator[Plan]:
        problem, leaf = self.problem, self.machine.leaf
        mover = next(iter(self.machine.core.movers))
        moves = {name: Move(mover, 1, pack=self._packings(named)[0]) for name, named in problem.accesses.items()}
        registers = self._first_registers()
        for levels in itertools.islice(self._levels(problem.levels, problem.extents, self._worth_splitting()), _FOLDS):
            yield self.family({leaf: replace(levels[leaf], moves=moves, registers=registers)})

    def _first_registers(self) -> tuple[int, int] | None:
        if self.multiplies:
            return self._registers()[0]
        # A reduction reuses nothing between rows, and one wide row works out fewest masks.
        is_masked = any(named.access.valid != TRUE for named in self.problem.accesses.values())
        has_room = vector_registers(self.machine) >= 2 * math.prod(_WIDE_ROW)
        return _WIDE_ROW if is_masked and has_room else None

    def _worth_splitting(self) -> list[str]:
        """Threads that split a loop wait for each other, so they do so only if the grid has too little for each."""
        problem = self.problem
        blocks = math.prod(ceil_div(problem.extents[axis], problem.granules[axis]) for axis in problem.kernel.grid)
        return list(problem.splittable) if blocks < _BLOCKS_EACH * self.machine.instances(self.machine.leaf) else []

    def _registers(self) -> list[tuple[int, int]]:
        """Few rows take several whole panels of a weight at a time, as memory gives more to several streams."""
        sweeps = self.vectors.streamed.values()
        if self.vectors.panels and sweeps and all(map(self.vectors.has_few_rows, sweeps)):
            rows = max(self.problem.extents.get(sweep.rows, 1) for sweep in sweeps)
            are_scaled = any(widening.factors for widening in self.vectors.widenings.values())
            room = vector_registers(self.machine) * 3 // 4 // (2 if are_scaled else 1)  # Each sum then has a part too.
            panels = min(max(room // rows // PANEL_VECTORS, 1), _MOST_STREAMS)
            return [(rows, PANEL_VECTORS * panels)]
        usual = usual_registers(self.machine)
        height, width = usual[0]
        return [*usual, (height - 1, width)] if height > 1 else usual  # One row less may leave a better rest.

    def _packings(self, named: NamedAccess) -> list[Pack]:
        """The likeliest first: the right side of a product is usually read as vectors, and all else can stay."""
        legal = packings(self.problem, named)
        if named.name in self.vectors.panels:
            return ["never", "always"]
        is_right = any(
            isinstance(use.operation, tile.DotOp) and use.index == 1
            for site in named.sites
            for result in site.results
            for use in result.uses
        )
        copy: Pack = "once" if named.access.tensor in self.constants and "once" in legal else "always"
        ways: list[Pack] = [copy, "never"] if is_right else ["never", copy]
        return [way for way in ways if way in legal]

    def neighbours(self, family: Plan) -> Iterator[Plan]:
        leaf = self.machine.leaf
        for name in self.problem.kin:
            yield from self._other_moves(family, self.problem.accesses[name])
        if self.multiplies:
            yield from reorderings(self.problem, family, leaf)
            for registers in self._registers():
                yield changed(family, ("levels", leaf, "registers"), registers)

    def _other_moves(self, family: Plan, named: NamedAccess) -> Iterator[Plan]:
        problem, leaf = self.problem, self.machine.leaf
        level = family.levels[leaf]
        move = level.moves[named.name]
        is_multiplied = self.multiplies and bool(named.loops or not named.is_store)
        is_plain = named.access.valid == TRUE and not named.access.is_gather
        gains_nothing_by_packing = is_plain and not is_multiplied and move.pack == "never"
        if not gains_nothing_by_packing:
            followers = [problem.accesses[name] for name in problem.kin[named.name][1:]]
            for pack in self._packings(named):
                suits_all = all(pack in self._packings(follower) for follower in followers)
                if suits_all and (pack != move.pack or move.hold):
                    yield moved(problem, family, leaf, named.name, pack=pack, hold="")
        if is_multiplied and not named.is_store:
            for hold in holds(problem, level, named):
                held = moved(problem, family, leaf, named.name, pack="always", hold=hold.loop)
                yield changed(held, ("levels", leaf, "order"), hold.order)
