"""What a back end is asked to emit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshfold.backends.names import literal
from meshfold.dtypes import Tensor
from meshfold.ir.expr import Expr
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
    addresses: Mapping[str, Expr] = field(default_factory=dict)
    """Where the source itself says a tensor starts, in elements, as an expression of its arguments."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The arguments that are tensors, then the temporaries."""
        given = {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}
        return given | dict(self.temporaries)

    def parameters(self, names: Mapping[str, str]) -> str:
        """A Python signature. What follows the last tensor defaults to the value that it was planned with."""
        last = max((n for n, value in enumerate(self.arguments.values()) if isinstance(value, Tensor)), default=-1)
        return ", ".join(
            names[key] + (f"={literal(value)}" if position > last else "")
            for position, (key, value) in enumerate(self.arguments.items())
        )

    def returning(self, spell: Callable[[View], str]) -> list[str]:
        """Python's return statement, if one is needed."""
        if isinstance(self.returned, View):
            return [f"return {spell(self.returned)}"]
        return [] if self.returned is None else [f"return ({' '.join(f'{spell(view)},' for view in self.returned)})"]

    @property
    def results(self) -> list[View]:
        return [self.returned] if isinstance(self.returned, View) else self.returned or []


@dataclass(frozen=True)
class Request:
    name: str
    items: Sequence[Item]
    wiring: Callable[[], Wiring]
    """Runs the source once more, and refuses one that does more than launch kernels."""

    def written(self, wiring: Wiring) -> list[str]:
        """The arguments and temporaries that some launch writes."""
        launches = zip(self.items, wiring.launches, strict=True)
        return list(dict.fromkeys(bound[name] for item, bound in launches for name in item.problem.kernel.outputs))

    def stem(self, launch: int, name: str, rank: int = 1) -> str:
        """The path of a plan that is one file, without its suffix."""
        return f"launch{launch}/" * (len(self.items) > 1) + name + str(rank) * (rank > 1)

    def folder(self, launch: int, rank: int = 0) -> str:
        """Where a launch's kernels go, or those of one of its plans, which count from 1."""
        own = f"launch{launch}" if len(self.items) > 1 else "kernels"
        return f"{own}/plan{rank}" if rank and len(self.items[launch].versions) > 1 else own
