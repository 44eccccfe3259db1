"""Whether a compilation places its tensors by chip, and if so, the Module that each chip runs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from meshfold.driver.context import Context
from meshfold.dtypes import as_dtype
from meshfold.errors import Error
from meshfold.ir.module import Module
from meshfold.machine.machine import Machine
from meshfold.machine.mesh import Mesh
from meshfold.plan.plan import MeshPlan, Plan
from meshfold.plan.precision import last_match
from meshfold.plan.problem import Problem
from meshfold.report.words import amount
from meshfold.search.mesh.pins import pinned_plan
from meshfold.search.mesh.search import MeshSearch, Shared


def asks_for_interleaving(machine: Machine, pins: Mapping[str, Any], replay: Sequence[Plan] | None) -> bool:
    """Whether a pin or a stored plan has decisions for the level of chips, whose tensors are dealt over them all."""
    level = machine.parent(machine.leaf)
    is_pinned = any(level in key.split(".")[:-1] for key in pins)
    return is_pinned or any(level in plan.levels for plan in replay or ())


def are_all_free(module: Module, context: Context) -> bool:
    names = {name for launch in module.launches for name in launch.bound}
    return all(context.layout_of(name, "") == "free" for name in names)


def shared_out(module: Module, mesh: Mesh, context: Context) -> Shared:
    """Raises Error if the chips cannot hold it."""
    stored = context.replay[0].mesh if context.replay else None
    search = MeshSearch(
        mesh,
        as_dtype(context.options.accumulate),
        lambda kernel, fidelity: Problem.of(kernel, mesh.chip, context.options_with(fidelity)),
        lambda whole, launch: last_match(context.fidelities, whole.names_of(launch)),
        given=stored or pinned_plan(context.mesh_pins),
        is_replay=bool(stored),
        placed=[name for name in module.variables if context.layout_of(name, "dram") not in ("dram", "free")],
    )
    shared = search.best(module)
    if shared.nbytes <= search.room:
        return shared

    memory, remedy = mesh.chip.memory(mesh.chip.home).name, "Use narrower types, or smaller shapes."
    if search.given != MeshPlan():
        remedy = "Pin less of the mesh, or use narrower types or smaller shapes."
    elif sizes := search.that_would_hold(module, shared.nbytes):
        shape = "x".join(map(str, (*sizes, 1)[:2]))
        remedy = (
            f"{math.prod(sizes)} chips would hold it (--set {mesh.level}.array.shape={shape}), or narrower types might."
        )
    raise Error(
        f"{module.name} needs {amount(shared.nbytes * mesh.count)} of {memory}, which is {amount(shared.nbytes)} on "
        f"each of {mesh.chip.name}'s {mesh.count} chips, and one has {amount(search.room)}. {remedy}"
    )
