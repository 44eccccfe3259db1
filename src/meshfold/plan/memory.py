"""How a Module's tensors lie between its launches, and where its temporaries do."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from meshfold.ir.binding import record_with_lengths
from meshfold.ir.expr import dim
from meshfold.ir.module import Launch
from meshfold.ir.storage import TILES, Storage, have_same_tiles
from meshfold.machine.machine import Machine
from meshfold.plan.arena import Arena


@dataclass(frozen=True)
class MemoryPlan:
    arena: Arena
    """Of every temporary, as it would lie in one flat memory."""
    resident: Arena
    """Of those that stay on chip, by their share of each memory of the machine's holder."""
    storage: Mapping[str, Storage] = field(default_factory=dict)
    """How each variable lies, on a machine where there is more than one way."""

    def foreign_bytes(self, number: int, launch: Launch) -> int:
        """The part of the resident arena that is in use during a launch, and is not for its own tensors."""
        own = sum(self.resident.sizes.get(name, 0) for name in set(launch.bound.values()))
        return max(self.resident.depths[number], self.resident.depths[number - launch.beside]) - own


def storage_in(launch: Launch, storage: Mapping[str, Storage], machine: Machine) -> dict[str, Storage]:
    """By the kernel's names, where the variables' `storage` or the launch's views say anything."""
    found = {}
    for own, tensor in launch.kernel.tensors.items():
        if launch.bound[own] in storage:
            found[own] = as_seen(storage[launch.bound[own]], launch, own, machine)
        elif own in launch.views:
            found[own] = replace(Storage.of(tensor), view=launch.views[own])
    return found


def as_seen(storage: Storage, launch: Launch, own: str, machine: Machine) -> Storage:
    """A variable as one launch has it. If the kernel's shape has the same tiles, it stands for the variable's."""
    sizes = launch.kernel.tensors[own].sizes
    if storage.lengths:  # The launch may serve only a part of their range.
        storage = record_with_lengths(storage, {name: dim(name, most) for name, most in launch.kernel.dims.items()})
    if own in launch.views:
        return replace(storage, view=launch.views[own])
    is_alike = storage.format == TILES and have_same_tiles(storage.sizes, sizes, machine.tile[0])
    return storage.shaped(sizes) if is_alike else storage
