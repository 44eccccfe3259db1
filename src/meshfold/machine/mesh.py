"""A machine of several chips, seen as one chip and the lines of chips along which collectives run."""

import math
from dataclasses import dataclass

from meshfold.machine.machine import Machine
from meshfold.machine.schema import Chips, Network


@dataclass(frozen=True, eq=False)
class Mesh:
    sizes: tuple[int, ...]
    """Of the array's sides that have more than one chip. Those are the mesh's dimensions."""
    chip: Machine
    """It has the name of the whole."""
    network: Network
    settings: Chips
    level: str
    """The one whose array the chips are."""

    @staticmethod
    def of(machine: Machine) -> "Mesh | None":
        if not (settings := machine.levels[machine.names[0]].chips):
            return None
        system, level, leaf = machine.names
        memory, scratchpad = machine.memory(level), machine.memory(leaf)
        dram = memory.model_copy(update={"name": machine.memory(machine.home).name, "size": settings.memory})
        scratchpad = scratchpad.model_copy(update={"reserved": scratchpad.reserved + settings.reserved})
        levels = {
            level: machine.levels[level].model_copy(update={"memory": dram, "movers": {}}),
            leaf: machine.core.model_copy(update={"memory": scratchpad}),
        }
        chip = Machine(machine.header.model_copy(update={"levels": (level, leaf)}), levels)
        sizes = tuple(size for size in machine.array(level).shape if size > 1)
        return Mesh(sizes, chip, machine.network(level, 0), settings, system)

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def is_ring(self, dimension: int) -> bool:
        return self.network.topology == "torus" and self.sizes[dimension] > 2

    @property
    def link_rate(self) -> float:
        """Bytes a cycle, each way between two neighbours, on the links that collectives have."""
        return self.network.bytes_per_cycle * self.settings.links_used / self.settings.links

    def __str__(self) -> str:
        lines = [f"{'ring' if self.is_ring(d) else 'line'} of {size}" for d, size in enumerate(self.sizes)]
        return f"{self.count} chips, in a {' by a '.join(lines)}" if lines else "one chip"
