"""Chooses which machines to plan, within a budget: by Optuna's TPE, and then around the best that it found.

Machines are chosen in batches of a fixed size, so the choice does not depend on the workers. It depends only on the
seed and on the rows, so a search that is run again makes the same choices, and finds the rows that it has kept.
"""

import itertools
import math
import random
from collections.abc import Iterator

import optuna

from meshfold.explore.dominance import quantity
from meshfold.explore.points import Design
from meshfold.explore.study import Study

_SHARE_OF_SAMPLING = 0.5
"""Of the budget. TPE finds the region, and steps of one value find the best machine in it sooner than TPE would."""
_ASKS_FOR_A_POINT = 6
"""A machine that is known or over a limit costs no point, but each slows the sampler."""
_VAIN_ASKS = 200
"""After so many in a row, the sampler is given up. A limit that no machine meets then costs seconds, at any budget."""
_LOOKS_FOR_A_BATCH = 2000
"""The neighbours whose area and cost are worked out, at about a millisecond each."""
_STEPS_OF_A_TRADE = 16
"""How far down one field goes to pay for a step in another."""
_UNFIT = 1e3
"""In place of the logarithm of a time or an energy."""


def optimise(study: Study) -> None:
    """The guides' plans are paid for from the budget too."""
    search = _Search(study)
    search.sample(math.ceil(search.left * _SHARE_OF_SAMPLING))
    while batch := search.fresh(search.neighbours()):
        search.plan(batch)


class _Search:
    def __init__(self, study: Study) -> None:
        self.study, self.goal, self.view = study, study.sweep.goal, study.views[0]
        self.guides = {guide for guides in study.guides.values() for guide in guides}
        self.left = study.points.budget - len(self.guides)
        """Of the budget."""
        self.random = random.Random(self.goal.seed)
        self.amounts = [[quantity(value) for value in values] for values in study.sweep.vary.values()]
        self.orders = [sorted(range(len(x)), key=lambda place: x[place] or 0) for x in self.amounts]
        """Each field's places, from its least value to its greatest."""

    def plan(self, designs: list[Design]) -> None:
        self.left -= len(set(designs) - self.guides)
        self.study.measure(designs)

    def _is_fresh(self, design: Design) -> bool:
        return design not in self.study.designs and not self.study.obstacle(design)

    def fresh(self, designs: Iterator[Design]) -> list[Design]:
        """A batch of the first that are not planned yet, and are within the limits."""
        batch: dict[Design, None] = {}
        unplanned = (design for design in designs if design not in self.study.designs)
        for design in itertools.islice(unplanned, _LOOKS_FOR_A_BATCH):
            if len(batch) >= min(self.goal.batch, self.left):
                break
            if self._is_fresh(design):
                batch[design] = None
        return list(batch)

    def sample(self, count: int) -> None:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            sampler = optuna.samplers.TPESampler(seed=self.goal.seed, multivariate=True)
            self._sample(optuna.create_study(sampler=sampler), self.left - count, count * _ASKS_FOR_A_POINT)
        finally:
            optuna.logging.set_verbosity(verbosity)

    def _sample(self, trials: optuna.Study, until: int, asks: int) -> None:
        """Until only so much of the budget is left, or the asks run out."""
        vain = 0
        while self.left > until and asks:
            batch: dict[Design, optuna.Trial] = {}
            while len(batch) < min(self.goal.batch, self.left - until) and asks:
                trial = trials.ask()
                design = self._suggested(trial)
                vain += 1
                if design in batch:
                    trials.tell(trial, state=optuna.trial.TrialState.FAIL)
                elif self._is_fresh(design):
                    batch[design], vain = trial, 0
                else:
                    self._tell(trials, trial, design)
                asks = asks - 1 if vain < _VAIN_ASKS else 0
            self.plan(list(batch))
            for design, trial in batch.items():
                self._tell(trials, trial, design)

    def _suggested(self, trial: optuna.Trial) -> Design:
        def place(key: str, amounts: list[float | None], order: list[int]) -> int:
            if None in amounts:
                return int(trial.suggest_categorical(key, order))
            return order[trial.suggest_int(key, 0, len(order) - 1)]

        return tuple(map(place, self.study.sweep.vary, self.amounts, self.orders))

    def _tell(self, trials: optuna.Study, trial: optuna.Trial, design: Design) -> None:
        """Optuna takes a constraint above 0 for one that is broken."""
        study, figures = self.study, self.study.limited(design)
        for name, limit in study.limits.items():
            trial.set_constraint(name, figures.get(name, limit) / max(limit, 1e-9) - 1)
        is_planned = design in study.designs
        runs = is_planned and not any(study.rows[design, name].reason for name in self.view)
        is_no_machine = isinstance(study.silicon(design), str)
        trial.set_constraint("runs", float(is_no_machine or (is_planned and not runs)))
        trials.tell(trial, math.log(study.value(design, self.view)) if runs else _UNFIT)

    def neighbours(self) -> Iterator[Design]:
        """Of the best machine first. If none fits yet, the least machine, and then any."""
        ranked = self.study.ranked(self.view)
        for design in ranked:
            yield from self._steps(design)
            if design == ranked[0]:
                yield from self._ends(design)
            yield from self._trades(design)
        yield tuple(order[0] for order in self.orders)
        for _ in range(_LOOKS_FOR_A_BATCH):
            yield tuple(self.random.choice(order) for order in self.orders)

    def _moves(self, design: Design, field: int) -> list[int]:
        """To the next value each way, or to any other if they are no amounts."""
        order = self.orders[field]
        rank = order.index(design[field])
        near = order if None in self.amounts[field] else order[max(rank - 1, 0) : rank + 2]
        return [place for place in near if place != design[field]]

    def _steps(self, design: Design) -> Iterator[Design]:
        for field in range(len(design)):
            yield from (_moved(design, field, place) for place in self._moves(design, field))

    def _ends(self, design: Design) -> Iterator[Design]:
        """Each field at its least and its greatest, which shows how much it matters."""
        for field, order in enumerate(self.orders):
            yield from (_moved(design, field, place) for place in (order[0], order[-1]))

    def _trades(self, design: Design) -> Iterator[Design]:
        """At a limit, more of one thing needs less of another: the least less that brings it within."""
        for step in filter(self.study.obstacle, self._steps(design)):
            for field in range(len(design)):
                if step[field] == design[field] and (traded := self._lowered(step, field)):
                    yield traded

    def _lowered(self, design: Design, field: int) -> Design | None:
        """In one field, just until it is within the limits."""
        order = self.orders[field]
        below = order[: order.index(design[field])]
        lesser = (_moved(design, field, place) for place in reversed(below[-_STEPS_OF_A_TRADE:]))
        return next((each for each in lesser if not self.study.obstacle(each)), None)


def _moved(design: Design, field: int, place: int) -> Design:
    return (*design[:field], place, *design[field + 1 :])
