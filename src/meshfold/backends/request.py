"""What a back end is asked to emit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshfold.dtypes import Tensor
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


class View(NamedTuple):
    """All the elements of an argument or a temporary, in row-major order, in some shape."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Wiring:
    """What the source does around its launches."""

    arguments: Mapping[str, Any]
    """In the order of its signature: a Tensor for each tensor, and the value of anything else."""
    temporaries: Mapping[str, Tensor]
    """The tensors that it makes. Any element that no launch writes is zero."""
    launches: Sequence[Mapping[str, str]]
    """For each launch, the argument or temporary that each of the kernel's tensors is a view of."""
    returned: View | list[View] | None


@dataclass(frozen=True)
class Request:
    name: str
    items: Sequence[Item]
    wiring: Callable[[], Wiring]
    """Runs the source once more, and refuses one that does more than launch kernels."""
