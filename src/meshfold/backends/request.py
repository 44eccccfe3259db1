"""What a back end is asked to emit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshfold.ir.flow import Program
from meshfold.ir.module import Module
from meshfold.machine.mesh import Mesh
from meshfold.plan.memory import MemoryPlan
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
    module: Module
    memory: MemoryPlan
    items: Sequence[Item]
    """One for each of the Module's launches."""
    mesh: Mesh | None = None
    """If the Module is what each of its chips runs."""

    @property
    def name(self) -> str:
        return self.module.name

    @property
    def distinct_items(self) -> list[Item]:
        """Equal layers share one."""
        return list({id(item): item for item in self.items}.values())

    def stem(self, launch: int, name: str, rank: int = 1) -> str:
        """The path of a plan that is one file, without its suffix."""
        folder = f"launch{launch}/" if len(self.items) > 1 else ""
        return f"{folder}{name}{rank if rank > 1 else ''}"

    def folder(self, launch: int, rank: int = 0) -> str:
        """Where a launch's kernels go, or those of one of its plans, which count from 1."""
        own = f"launch{launch}" if len(self.items) > 1 else "kernels"
        return f"{own}/plan{rank}" if rank and len(self.items[launch].versions) > 1 else own
