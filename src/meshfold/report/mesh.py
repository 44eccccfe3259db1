"""How a Module is shared between chips, in rows for the terminal and for the page."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from meshfold.dtypes import Tensor
from meshfold.ir.module import Role
from meshfold.ir.sharding import cut_dimension, spelled
from meshfold.report.words import Row, amount, duration
from meshfold.search.module import PlannedModule
from meshfold.simulator.timing.collectives import tiled_bytes

_MOST_NAMED = 8


class Placed(NamedTuple):
    """Like tensors of like layers."""

    name: str
    copies: int
    role: str
    whole: Tensor
    shard: Tensor
    pin: str
    words: str


class Exchanged(NamedTuple):
    """Like collectives."""

    kind: str
    copies: int
    chips: int
    tensor: str
    nbytes: int
    seconds: float
    """Of one."""


def unnumbered(label: str) -> str:
    return re.sub(r"\d+", "*", label)


def placed_tensors(planned: PlannedModule) -> list[Placed]:
    """Those that are cut come first, and of those the largest."""
    assert planned.on_mesh
    module, sizes, alike = planned.module, planned.on_mesh.mesh.sizes, defaultdict[Placed, list[str]](list)
    for name, variable in module.variables.items():
        if not (share := module.shares.get(name)):
            continue
        whole = module.interface.variables[share.whole]
        shape, called = share.padded or whole.tensor.sizes, whole.source_name or share.whole
        cuts = [
            f"dimension {cut_dimension(shape, run, chips)} cut in {chips}" if run else f"{chips} copies"
            for run, chips in zip(share.runs, sizes, strict=True)
        ]
        pin, words = spelled(share.runs, shape, sizes), ", ".join(cuts) if any(share.runs) else "whole on every chip"
        alike[
            Placed(unnumbered(called), 0, variable.role.name.lower(), whole.tensor, variable.tensor, pin, words)
        ].append(called)
    placed = (
        each._replace(name=each.name if names[1:] else names[0], copies=len(names)) for each, names in alike.items()
    )
    return sorted(placed, key=lambda each: (each.shard.size == each.whole.size, -each.whole.size * each.copies))


def exchanges(planned: PlannedModule) -> list[Exchanged]:
    """The longest in all come first."""
    assert planned.on_mesh
    module, alike = planned.module, defaultdict[Exchanged, list[str]](list)
    for each in module.collectives:
        chips, source = planned.on_mesh.mesh.sizes[each.dimension], module.variables[each.source]
        shapes = each.shape, each.result_shape(chips)
        nbytes = max(tiled_bytes(shape, source.tensor.dtype, planned.machine) for shape in shapes)
        writer = module.launches[number] if (number := module.exchanged[each.source]) >= 0 else None
        called = writer.labels[0] if writer and writer.labels and source.role is not Role.INPUT else each.source
        seconds = planned.machine.seconds(planned.cycles_of(each))
        alike[Exchanged(each.kind, 0, chips, unnumbered(called), nbytes, seconds)].append(called)
    found = (x._replace(tensor=x.tensor if names[1:] else names[0], copies=len(names)) for x, names in alike.items())
    return sorted(found, key=lambda each: -each.seconds * each.copies)


def mesh_rows(planned: PlannedModule) -> Iterator[Row]:
    if not planned.on_mesh:
        return
    yield "mesh", f"{planned.on_mesh.mesh}. Each runs all the launches on its own shards, and the figures are for one"
    if (plan := planned.on_mesh.plan).stages > 1:
        yield "pipeline", f"{plan.stages} stages, through which the batch goes in {plan.microbatches} microbatches"
    placed = [each for each in placed_tensors(planned) if each.role != Role.TEMPORARY.name.lower()]
    for number, each in enumerate(placed[:_MOST_NAMED]):
        yield "" if number else "shards", f"{each.name} {each.whole}: {each.words}"
    if others := len(placed[_MOST_NAMED:]):
        yield "", f"and {others} more, which --report shows"
    timing = planned.timing
    share = f"{timing.collective_cycles / timing.cycles:.0%} of the time"
    total = (
        f"{len(planned.module.collectives)}, in {duration(planned.machine.seconds(timing.collective_cycles))}, {share}"
    )
    yield "collectives", total if planned.module.collectives else "none"
    for each_kind in exchanges(planned)[:_MOST_NAMED]:
        kind, copies, chips, tensor, nbytes, seconds = each_kind
        yield "", f"{copies} x {kind} of {tensor}, {amount(nbytes)} on {chips} chips: {duration(seconds)} each"
