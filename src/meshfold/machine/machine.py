"""A validated nest of levels, and the questions that the rest of meshfold asks of it."""

import math
from dataclasses import dataclass, field

from meshfold.machine.schema import (
    Array,
    Header,
    Kind,
    Level,
    Matrix,
    Memory,
    Network,
    Position,
    Process,
    Processor,
    Vector,
)
from meshfold.support.forking import cached_property

COMPUTE = "compute"
"""The name of the engine that drives a core's matrix and vector units."""


@dataclass(frozen=True, eq=False)
class Machine:
    """Levels run from the outermost, of which there is one instance, to the cores that compute."""

    header: Header
    levels: dict[str, Level]
    kinds: dict[str, Kind] = field(default_factory=dict)
    """Of core, beside the usual one. No launch runs on such a machine, but each on one of its `parts`."""
    kind: str = ""
    whole: "Machine | None" = None
    """If this has only the cores of one `kind`, the machine that it is a part of."""

    @cached_property
    def parts(self) -> tuple["Machine", ...]:
        """A machine for each kind of core, with those cores where they stand and all else as it is."""
        if not self.kinds:
            return (self,)
        side = 1 if any(kind.rows for kind in self.kinds.values()) else 0
        counts = {name: kind.columns + kind.rows for name, kind in self.kinds.items()}
        usual_count = self.array(self.leaf).shape[side] - sum(counts.values())
        parts, first = [], 0
        for name, count in {self.leaf: usual_count, **counts}.items():
            if count:
                parts.append(self._part(name, side, slice(first, first + count)))
            first += count
        return tuple(parts)

    def _part(self, kind: str, side: int, lines: slice) -> "Machine":
        """With only some of the columns, if `side` is 0, or else of the rows."""
        array, outer = self.array(self.leaf), self.parent(self.leaf)
        positions = list(array.positions)
        positions[side] = positions[side][lines]
        columns, rows = map(tuple, positions)
        array = Array(
            shape=(len(columns), len(rows)),
            columns=columns,
            rows=rows,
            routers=self.routers(self.leaf),
            gateway=array.gateway,
        )
        core = self.kinds[kind].core if kind in self.kinds else self.core
        levels = self.levels | {outer: self.levels[outer].model_copy(update={"array": array}), self.leaf: core}
        return Machine(self.header, levels, kind=kind, whole=self)

    @property
    def process(self) -> Process:
        assert self.header.process
        return self.header.process

    @property
    def name(self) -> str:
        return self.header.name

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.levels)

    @property
    def leaf(self) -> str:
        return self.names[-1]

    @property
    def core(self) -> Level:
        return self.levels[self.leaf]

    @property
    def matrix(self) -> Matrix:
        assert self.core.matrix
        return self.core.matrix

    @property
    def vector(self) -> Vector:
        assert self.core.vector
        return self.core.vector

    @property
    def processor(self) -> Processor:
        assert self.core.processor
        return self.core.processor

    @property
    def is_native(self) -> bool:
        """Whether Programs are compiled and timed for this machine, rather than simulated."""
        return self.core.processor is not None

    @property
    def interleaves_units(self) -> bool:
        """Whether the vector unit can work on some rows while the matrix unit works on others."""
        has_extras = self.has_packer or self.is_native or self.core.datapath.count > 1
        return self.matrix.runs_alone and not has_extras and self.header.signals == "named"

    @property
    def spreads_merges(self) -> bool:
        """Whether the cores that split a loop can all be given its result, and so split the next loop too.

        A GPU's programs cannot wait for each other, and signals without names cannot be told apart.
        """
        is_gpu = self.core.datapath.blocks == "powers-of-two"
        is_one_array = len(self.names) == 2 and self.network(self.leaf, 0).peers
        return is_one_array and self.header.signals != "ordered" and not is_gpu

    @property
    def tile(self) -> tuple[int, int]:
        return self.core.datapath.tile

    @property
    def has_packer(self) -> bool:
        """Whether an unpacker and a packer run beside the units, and need fences and settings.

        Unless its file says, a core has them if it multiplies tiles in passes, as Tensix does.
        """
        stated = self.core.datapath.packer
        return stated if stated is not None else bool(self.matrix.fidelities) and self.tile[0] > 1

    @cached_property
    def home(self) -> str:
        """The outermost level with a memory: where tensors live unless told otherwise."""
        return next(name for name, level in self.levels.items() if level.memory)

    @cached_property
    def staged(self) -> tuple[str, ...]:
        """The levels whose memories blocks pass through between home and the cores, outermost first."""
        return tuple(name for name, level in self.levels.items() if level.memory and name != self.home)

    @cached_property
    def holder(self) -> str | None:
        """The staged level that keeps tensors between launches, if there is one that every core can reach."""
        if self.is_native or not self.memory(level := self.staged[0]).keeps_tensors:
            return None
        if level == self.leaf and (self.kinds or self.whole):  # The next launch may run on other cores.
            return None
        is_reached = self.network(level, 0).peers if level == self.leaf else self.instances(level) == 1
        return level if is_reached else None

    def depth(self, level: str) -> int:
        return self.names.index(level)

    def parent(self, level: str) -> str:
        return self.names[self.depth(level) - 1]

    def memory(self, level: str) -> Memory:
        memory = self.levels[level].memory
        assert memory
        return memory

    def array(self, level: str) -> Array:
        """The array in which the instances of `level` stand."""
        array = self.levels[self.parent(level)].array
        assert array
        return array

    def instances(self, level: str) -> int:
        return math.prod(self.array(name).count for name in self.names[1 : self.depth(level) + 1])

    def network(self, level: str, index: int) -> Network:
        """One of the networks that join the instances of `level`."""
        networks = list(self.levels[self.parent(level)].networks.values())
        return networks[index % len(networks)]

    def network_index(self, level: str, mover: str) -> int:
        name = self.levels[level].movers[mover].network
        return list(self.levels[self.parent(level)].networks).index(name) if name else 0

    def movers(self, level: str, inward: bool) -> list[str]:
        """Those of a level's movers that can fill its memory, or that can drain it."""
        barred = "out" if inward else "in"
        return [name for name, mover in self.levels[level].movers.items() if mover.direction != barred]

    def bank_positions(self, level: str, index: int) -> tuple[Position, ...]:
        """The routers at which one of `level`'s own networks meets the banks of its memory."""
        inner = self.names[self.depth(level) + 1]
        return self.network(inner, index).banks or self.memory(level).banks

    def banks(self, level: str) -> int:
        """How many places the pages of a tensor at `level` are dealt over."""
        return self.instances(level) * (1 if level == self.leaf else len(self.memory(level).banks))

    def port_rate(self, level: str) -> float:
        """Bytes a cycle into or out of one instance's memory, from the array around it. Blocks lie over all banks."""
        return self.memory(level).rate * self.banks(level) / self.instances(level)

    def routers(self, level: str) -> tuple[int, int]:
        """The width and height of the grid of routers that joins the instances of `level`."""
        array = self.array(level)
        points = self.occupied(level)
        return array.routers or (max(x for x, _ in points) + 1, max(y for _, y in points) + 1)

    def occupied(self, level: str) -> list[Position]:
        """Positions that the routers joining the instances of `level` must cover."""
        array, outer = self.array(level), self.levels[self.parent(level)]
        banks = [at for holder in (outer.memory, *outer.networks.values()) if holder for at in holder.banks]
        return [(max(array.positions[0]), max(array.positions[1])), array.gateway, *banks]

    @property
    def peak_bandwidth(self) -> float:
        """Bytes a cycle that the home memories could deliver."""
        return self.banks(self.home) * self.memory(self.home).bytes_per_cycle

    def seconds(self, cycles: float) -> float:
        return cycles / (self.header.clock_ghz * 1e9)

    def fingerprint(self) -> str:
        """Text that differs wherever two machines do, for the keys of caches."""
        if self.whole:
            return self.whole.fingerprint() + self.kind
        tables = (self.header, *self.levels.values(), *self.kinds.values())
        return "".join([*(table.model_dump_json() for table in tables), *self.kinds])
