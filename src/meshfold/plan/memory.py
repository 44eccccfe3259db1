"""Where a Module's temporaries lie between its launches."""

from dataclasses import dataclass

from meshfold.ir.module import Launch
from meshfold.plan.arena import Arena


@dataclass(frozen=True)
class MemoryPlan:
    arena: Arena
    """Of every temporary, as it would lie in one flat memory."""
    resident: Arena
    """Of those that stay in the scratchpads, interleaved over the cores, by each core's share.

    It lies beside the buffers of every launch, for the whole of a call.
    """

    def resident_in(self, launch: Launch) -> list[str]:
        """By the kernel's names for them."""
        return [own for own, name in launch.bound.items() if name in self.resident.offsets]

    def foreign_bytes(self, launch: Launch) -> int:
        """The part of each core's resident arena that is not for this launch's own tensors."""
        own = sum(self.resident.lives[launch.bound[name]].nbytes for name in self.resident_in(launch))
        return self.resident.nbytes - own
