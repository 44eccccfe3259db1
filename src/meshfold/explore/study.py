"""What is known of a sweep's machines so far, and how to learn more."""

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import Enum

from meshfold.errors import Error
from meshfold.explore.dominance import is_amount
from meshfold.explore.planning import Point, Row
from meshfold.explore.points import Design, Points
from meshfold.machine.silicon import Silicon, silicon_of


class Purpose(Enum):
    """Why points are planned, in the words of the progress bar."""

    FIRST_TRY = "planning"
    GUIDE = "tuning"
    CONFIRMATION = "confirming"
    RETRY = "trying again on"


PlanPoints = Callable[[list[Point], Purpose], list[Row]]
Cell = tuple[Design, str]
"""A machine and a workload's name."""
View = tuple[str, ...]
"""The workloads by which machines are compared: one, or all."""

_GUIDES = ((0.5, 0.5), (0.2, 0.2), (0.9, 0.9), (0.2, 0.9), (0.9, 0.2))
"""How far along their lists the odd and the even fields of each guide stand."""
_POINTS_FOR_A_GUIDE = 5
"""With fewer, tuning the guides would cost more than they save."""
_MACHINES_AT_ONCE = 1024
"""Each is loaded for its area before any is planned, which for so many takes about a second."""


class Study:
    """In a large sweep a few machines, the guides, are tuned first, and the others start from their plans."""

    def __init__(self, points: Points, plan: PlanPoints) -> None:
        self.points, self.sweep, self.plan = points, points.sweep, plan
        self.rows: dict[Cell, Row] = {}
        self.tuned: set[Cell] = set()
        self.designs: dict[Design, None] = {}
        """Those that have rows."""
        self.compared: set[tuple[Cell, Design]] = set()
        """Each cell that has been tuned from another machine's tuned plan, with that machine."""
        self._silicon: dict[Design, Silicon | str] = {}
        self.limits = {name: self._limit(name, given) for name, given in self.sweep.limits if given}
        self._is_amount = [all(is_amount(key, x) for x in values) for key, values in self.sweep.vary.items()]
        self.guides = self._guides()
        self._guide_rows: dict[Cell, Row] = {}

    @property
    def views(self) -> list[View]:
        names = tuple(self.points.workloads)
        return [names, *((name,) for name in names if len(names) > 1)]

    def silicon(self, design: Design) -> Silicon | str:
        """Or why these values make no machine."""
        if design not in self._silicon:
            try:
                self._silicon[design] = silicon_of(self.points.machine(self.points.fields(design)))
            except Error as error:
                self._silicon[design] = str(error)
        return self._silicon[design]

    def _limit(self, name: str, given: float | str) -> float:
        if given == "base":
            return float(getattr(silicon_of(self.points.machine({})), name))
        return float(given)

    def limited(self, design: Design) -> dict[str, float]:
        """The figures that have limits. `watts` is known only once the machine is planned."""
        if isinstance(silicon := self.silicon(design), str):
            return {}
        rows = (self.rows.get((design, name)) for name in self.points.workloads)
        watts = max((row.joules / row.seconds for row in rows if row and row.seconds), default=0.0)
        return {name: watts if name == "watts" else getattr(silicon, name) for name in self.limits}

    def obstacle(self, design: Design) -> str:
        """Why a machine is out of the question, whatever its time."""
        if isinstance(silicon := self.silicon(design), str):
            return silicon
        over = {name: figure for name, figure in self.limited(design).items() if figure > self.limits[name]}
        return " ".join(f"{name} is {x:,.5g}, over the limit of {self.limits[name]:,.5g}." for name, x in over.items())

    def why_none_fits(self, view: View) -> str:
        """The limits that every machine is over, with the least that any had. Else why the first one fails."""
        figures = [limited for design in self._silicon if (limited := self.limited(design))]
        unmet = []
        for name, limit in self.limits.items():
            least = min((each[name] for each in figures if each[name]), default=0.0)  # 0 is for `watts` not known.
            if least > limit:
                unmet.append(f"limits.{name} is {limit:,.5g}, and the least that any had is {least:,.5g}.")
        if unmet:
            return " ".join([*unmet, "Raise the limit, or vary the machine further."])
        # One that was planned says more than one that was over a limit.
        first = min(self._silicon, key=lambda design: bool(self.obstacle(design)), default=None)
        return "" if first is None else f"For one of them: {self.reason(first, view)}"

    def reason(self, design: Design, view: View) -> str:
        """Why a machine is not among those that fit, if it is not."""
        rows = (self.rows.get((design, name)) for name in view)
        return next((row.reason for row in rows if row and row.reason), "") or self.obstacle(design)

    def is_tuned(self, design: Design, view: View) -> bool:
        return all((design, name) in self.tuned for name in view)

    def fitting(self, view: View) -> list[Design]:
        return [design for design in self.designs if not self.reason(design, view)]

    def value(self, design: Design, view: View, measure: str = "") -> float:
        """Over several workloads, the weighted geometric mean. By default the measure is the goal's."""
        if measure in ("area", "cost"):
            silicon = self.silicon(design)
            assert isinstance(silicon, Silicon)
            return silicon.area_mm2 if measure == "area" else silicon.dollars
        figures = [self.rows[design, name].measure(measure or self.sweep.goal.minimize) for name in view]
        weights = [self.points.workloads[name].weight for name in view]
        # A model that launches nothing takes no time.
        return math.exp(statistics.fmean([math.log(max(figure, 1e-30)) for figure in figures], weights))

    def ranked(self, view: View) -> list[Design]:
        """Best first. Of equals, the smaller."""
        return sorted(self.fitting(view), key=lambda x: (self.value(x, view), self.value(x, view, "area")))

    def measure(self, designs: Iterable[Design]) -> None:
        """Gives them rows. One that is over a limit is not planned."""
        waiting = (design for design in designs if design not in self.designs)
        while batch := dict.fromkeys(itertools.islice(waiting, _MACHINES_AT_ONCE)):
            self._measure_batch(batch)

    def _measure_batch(self, fresh: Collection[Design]) -> None:
        obstacles = {design: self.obstacle(design) for design in fresh}
        cells = [(design, name) for name in self.points.workloads for design in fresh]
        planned = [cell for cell in cells if not obstacles[cell[0]]]
        self._tune_guides({guide for design, _ in planned for guide in self._guides_of(design)})
        firsts = [self._first_try(cell) for cell in planned]
        self.rows |= zip(planned, self.plan(firsts, Purpose.FIRST_TRY), strict=True)
        self.tuned |= {cell for cell, point in zip(planned, firsts, strict=True) if point.tune}
        for design, name in set(cells).difference(planned):
            self.rows[design, name] = Row(name, self.points.fields(design), obstacles[design])
        self.designs |= dict.fromkeys(fresh)

    def tune(self, lenders: Mapping[Cell, Collection[Design]]) -> None:
        """Each cell is searched in full, from its own plan and from those of some other machines."""
        tries = []
        for (design, name), others in lenders.items():
            hints = dict.fromkeys(self.rows[each, name].plan for each in (design, *sorted(others)))
            tries.append(replace(self.points.at(design, name), tune=True, hints=tuple(hints)))
            self.compared |= {((design, name), other) for other in others if (other, name) in self.tuned}
        self.tuned.update(lenders)
        goal = self.sweep.goal.minimize
        for cell, row in zip(lenders, self.plan(tries, Purpose.CONFIRMATION), strict=True):
            if not row.reason and row.measure(goal) < self.rows[cell].measure(goal):
                self.rows[cell] = row

    def _first_try(self, cell: Cell) -> Point:
        design, name = cell
        point, guides = self.points.at(design, name), self._guides_of(design)
        is_small_sweep = not guides and self.sweep.tune is None
        if design in guides or is_small_sweep:
            return replace(point, tune=True)
        plans = (self._guide_rows[guide, name].plan for guide in guides)
        return replace(point, hints=tuple(dict.fromkeys(filter(None, plans))))

    def _tune_guides(self, guides: Collection[Design]) -> None:
        cells = [x for x in itertools.product(sorted(guides), self.points.workloads) if x not in self._guide_rows]
        tries = [replace(self.points.at(*cell), tune=True) for cell in cells]
        self._guide_rows |= zip(cells, self.plan(tries, Purpose.GUIDE), strict=True)

    def _guides_of(self, design: Design) -> Sequence[Design]:
        return self.guides.get(self._family_of(design), ())

    def _family_of(self, design: Design) -> Design:
        """Its values of the fields that are no amounts, such as shapes. Plans seldom carry over between those."""
        return tuple(place for place, is_amount in zip(design, self._is_amount, strict=True) if not is_amount)

    def _guides(self) -> dict[Design, list[Design]]:
        """By family. There are none if the sweep says whether to tune, or is small enough to tune whole."""
        sizes = self.points.sizes
        places = [range(1 if is_amount else size) for size, is_amount in zip(sizes, self._is_amount, strict=True)]
        guides = math.prod(map(len, places)) * len(_GUIDES)
        if self.sweep.tune is not None or self.points.budget < guides * _POINTS_FOR_A_GUIDE:
            return {}

        def guide(first: Design, shares: tuple[float, float]) -> Design:
            turns = itertools.cycle(shares)
            fields = zip(first, sizes, self._is_amount, strict=True)
            return tuple(int(next(turns) * size) if is_amount else place for place, size, is_amount in fields)

        return {
            self._family_of(first): list(dict.fromkeys(guide(first, shares) for shares in _GUIDES))
            for first in itertools.product(*places)
        }
