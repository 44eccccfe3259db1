"""Rows of collectives, which are timed on a line or a ring of the row's own chips and links."""

from dataclasses import dataclass

from meshfold.calibration.replay import Changes, Replay, machine_with
from meshfold.calibration.rows import Row, Unrebuildable
from meshfold.ir.sharding import Kind
from meshfold.machine.mesh import Mesh
from meshfold.simulator.timing.collectives import collective_cycles
from meshfold.simulator.timing.run import Trace

_KINDS: dict[str, tuple[Kind, ...]] = {
    "all_gather": ("all-gather",),
    "reduce_scatter": ("reduce-scatter",),
    "all_reduce": ("reduce-scatter", "all-gather"),
    "all_to_all": ("all-to-all",),
}
_MOST_CHIPS = 256
_TOPOLOGIES = {"line": "mesh", "linear": "mesh", "ring": "torus"}
_MESHES = {"wormhole": "wormhole-t3k", "blackhole": "blackhole-quietbox", "blackhole-120": "blackhole-quietbox"}
"""A preset of one chip has no links, so it is timed on those of a mesh of such chips."""


@dataclass(frozen=True)
class CollectiveReplay(Replay):
    kinds: tuple[Kind, ...] = ()
    nbytes: int = 0

    def simulate(self, target: str, constants: Changes, may_sample: bool = True) -> tuple[float, list[Trace]]:
        mesh = Mesh.of(machine_with(_with_links(target), {**constants, **self.setup}))
        assert mesh
        return sum(collective_cycles(kind, self.nbytes, mesh, 0) for kind in self.kinds), []

    def microseconds(self, target: str, cycles: float) -> float:
        return super().microseconds(_with_links(target), cycles)


def _with_links(target: str) -> str:
    return _MESHES.get(target.strip().lower(), target)


def label(row: Row) -> str:
    return row.word("op").replace("_", "-")


def replay(row: Row, target: str) -> Replay:
    machine = machine_with(_with_links(target), {})
    if not (mesh := Mesh.of(machine)):
        raise Unrebuildable(f"{row}: it is of several chips, and {machine.name} has no table of chips.")
    kinds = _KINDS.get(row.word("op").replace("-", "_"))
    topology = _TOPOLOGIES.get(row.word("topology") or "line")
    if not kinds or not topology:
        raise Unrebuildable(f"{row}: meshfold has {', '.join(_KINDS)}, each on a line or a ring.")
    chips, nbytes = row.count("chips"), row.count("whole_tensor_bytes")
    links = row.count("links", mesh.settings.links_used)
    if not 2 <= chips <= _MOST_CHIPS:
        raise Unrebuildable(f"{row}: chips is {chips}, and a line has 2 to {_MOST_CHIPS}.")

    level, all_links = mesh.level, max(links, mesh.settings.links)
    setup = {
        f"{level}.array.shape": (chips, 1),
        f"{level}.networks.*.topology": topology,
        f"{level}.networks.*.bytes_per_cycle": mesh.network.bytes_per_cycle * all_links / mesh.settings.links,
        f"{level}.chips.links": all_links,
        f"{level}.chips.links_used": links,
    }
    return CollectiveReplay((), setup, kinds=kinds, nbytes=nbytes)
