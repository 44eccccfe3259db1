"""The function by which a reduction's region folds a term into its running value.

It is one operation, such as `arith.addf`, or else comparisons and selections that choose one of the two values. Those
can see only which is larger and which is NaN, so trying each such case tells what they are, however they are spelt.
"""

import math
import operator
from dataclasses import dataclass, replace
from typing import Literal

from meshfold.frontends.arith import ON_UNSIGNED
from meshfold.frontends.ktir.elementwise import NAMED
from meshfold.frontends.ktir.syntax import Op, Region, Use
from meshfold.ir.functions import COMBINES
from meshfold.support.mlir_syntax import Constant

_LOGIC = {"arith.andi": operator.and_, "arith.ori": operator.or_, "arith.xori": operator.xor}
_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@dataclass(frozen=True)
class Combiner:
    function: str
    nan_start: Literal["kept", "replaced"] | None = None
    """What becomes of a first running value that is NaN, where `function` would do otherwise."""


class _NoChoice(Exception):
    """The region does something other than choose between the running value and one term."""


def combining(op: Op, region: Region, accumulator: int, result: int) -> tuple[Combiner, Region]:
    """How a region folds a term into one of its arguments, and the region that yields that term."""
    if accumulator < len(region.arguments) and result < len(region.yielded):
        running = region.arguments[accumulator][0].name
        following = region.yielded[result]
        folding = _dependants(region, running)
        found = _one_operation(folding, running, following) or _choice(region, folding, running, following)
        if found:
            combiner, term = found
            rest = [each for each in region.ops if each not in folding]
            return combiner, replace(region, ops=rest, yielded=[term])
    raise op.error(f"{op.name} must end in a sum, a product, a maximum or a minimum of its running value and a term.")


def _dependants(region: Region, name: str) -> list[Op]:
    names, found = {name}, []
    for op in region.ops:
        if op.mentions & names:
            names.update(op.results)
            found.append(op)
    return found


def _one_operation(folding: list[Op], running: str, following: Use) -> tuple[Combiner, Use] | None:
    if len(folding) != 1:
        return None
    (last,) = folding
    if last.results != [following.name] or last.name in ON_UNSIGNED or NAMED.get(last.name) not in COMBINES:
        return None
    terms = [use for use in last.operands[:2] if use.name != running]
    return (Combiner(NAMED[last.name]), terms[0]) if len(terms) == 1 else None


def _choice(region: Region, folding: list[Op], running: str, following: Use) -> tuple[Combiner, Use] | None:
    choice = _Choice(region, folding, running)
    try:
        takes_larger = choice.takes_term(following, running=0, term=1)
        takes_smaller = choice.takes_term(following, running=1, term=0)
        takes_nan = choice.takes_term(following, running=0, term=math.nan)
        replaces_nan = choice.takes_term(following, running=math.nan, term=0)
    except _NoChoice:
        return None
    if takes_larger == takes_smaller or choice.term is None or not choice.visited.issuperset(folding):
        return None
    extreme = "max" if takes_larger else "min"
    if not any(op.name == "arith.cmpf" for op in choice.visited):
        return Combiner(extreme), choice.term
    if takes_nan:
        return Combiner(extreme, "replaced" if replaces_nan else None), choice.term
    return Combiner(f"f{extreme}", None if replaces_nan else "kept"), choice.term


class _Choice:
    """Runs comparisons and selections on two numbers."""

    def __init__(self, region: Region, folding: list[Op], running: str) -> None:
        self.term: Use | None = None
        self.visited: set[Op] = set()
        self._ops = region.ops
        self._folding = folding
        self._running = running
        self._numbers: dict[bool, float] = {}
        self._answers: dict[str, bool] = {}

    def takes_term(self, chosen: Use, running: float, term: float) -> bool:
        self._numbers = {False: running, True: term}
        self._answers = {}
        return self._is_term(chosen)

    def _maker(self, use: Use) -> Op | None:
        return next((op for op in self._ops if op.results == [use.name] and op.place < use.place), None)

    def _is_term(self, use: Use) -> bool:
        if use.name == self._running:
            return False
        op = self._maker(use)
        if op is None or op not in self._folding:
            self.term = self.term or use
            if use.name != self.term.name:
                raise _NoChoice
            return True
        if op.name != "arith.select" or len(op.operands) != 3:
            raise _NoChoice
        if use.name not in self._answers:
            self.visited.add(op)
            if_true, if_false = map(self._is_term, op.operands[1:])
            self._answers[use.name] = if_true if self._holds(op.operands[0]) else if_false
        return self._answers[use.name]

    def _holds(self, use: Use) -> bool:
        op = self._maker(use)
        if op is None:
            raise _NoChoice
        if use.name not in self._answers:
            self.visited.add(op)
            self._answers[use.name] = self._test(op)
        return self._answers[use.name]

    def _test(self, op: Op) -> bool:
        if op.name == "arith.constant":
            value = op.settings["value"]
            return bool(value.value if isinstance(value, Constant) else value)
        if len(op.operands) != 2:
            raise _NoChoice
        if op.name in _LOGIC:
            return bool(_LOGIC[op.name](*map(self._holds, op.operands)))
        if op.name not in ("arith.cmpf", "arith.cmpi"):
            raise _NoChoice
        left, right = (self._numbers[self._is_term(use)] for use in op.operands)
        return _compares(op, left, right)


def _compares(op: Op, left: float, right: float) -> bool:
    predicate: str = op.settings["predicate"]
    is_unordered = math.isnan(left) or math.isnan(right)
    if op.name == "arith.cmpi":
        # Neither the unsigned order nor that of an i1, whose true is -1, is the order of `max`.
        relation = predicate.removeprefix("s")
        if relation not in _RELATIONS or (op.types[0].element or op.types[0]).name == "i1":
            raise _NoChoice
        return bool(_RELATIONS[relation](left, right))
    if predicate in ("ord", "uno"):
        return is_unordered == (predicate == "uno")
    if predicate[0] not in "ou" or predicate[1:] not in _RELATIONS:
        raise _NoChoice
    return predicate[0] == "u" if is_unordered else bool(_RELATIONS[predicate[1:]](left, right))
