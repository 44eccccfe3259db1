"""What a back end is asked to emit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshfold.ir.flow import Program
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem


class Version(NamedTuple):
    """One plan of a kernel, lowered."""

    plan: Plan
    program: Program
    cycles: float
    """As simulated."""
    description: str
    """The plan in words."""


class Item(NamedTuple):
    """One launch, with its best plans, fastest first."""

    problem: Problem
    versions: Sequence[Version]


@dataclass(frozen=True)
class Request:
    name: str
    items: Sequence[Item]
