"""How long a collective takes, from its tensor in each chip's DRAM to its result there.

The chips first meet, which costs a step for each further chip of the line. The shares then stream, both ways at once,
at the pace of the busiest link. Each chip on the way holds a little back before it passes that on.
"""

import math

from meshfold.dtypes import DType
from meshfold.ir.sharding import Collective, Kind
from meshfold.machine.machine import Machine
from meshfold.machine.mesh import Mesh


def tiled_bytes(shape: tuple[int, ...], dtype: DType, machine: Machine) -> int:
    """With the padding of its tiles."""
    *stack, rows, columns = 1, 1, *shape
    height, width = machine.tile
    return dtype.nbytes(math.prod(stack) * -(-rows // height) * height * -(-columns // width) * width)


def cycles_of(collective: Collective, dtype: DType, mesh: Mesh) -> float:
    shapes = collective.shape, collective.result_shape(mesh.sizes[collective.dimension])
    nbytes = max(tiled_bytes(shape, dtype, mesh.chip) for shape in shapes)
    return collective_cycles(collective.kind, nbytes, mesh, collective.dimension)


def collective_cycles(kind: Kind, nbytes: float, mesh: Mesh, dimension: int) -> float:
    """`nbytes` is the larger of a chip's source and its result."""
    settings, chips, is_ring = mesh.settings, mesh.sizes[dimension], mesh.is_ring(dimension)
    share = nbytes / chips
    in_dram = (share + (share if kind == "slice" else nbytes)) / (
        mesh.chip.peak_bandwidth * mesh.chip.memory(mesh.chip.home).efficiency
    )
    if kind == "slice":  # No chip waits for another, so this starts as a launch does.
        return mesh.chip.header.start_cycles + mesh.chip.memory(mesh.chip.home).latency_cycles + in_dram

    if kind == "reduce-scatter":
        efficiency = settings.ring_sum_efficiency if is_ring else settings.line_sum_efficiency
    else:
        efficiency = settings.ring_gather_efficiency if is_ring else settings.line_gather_efficiency
    rate = mesh.link_rate * efficiency
    # Every chip of one half has something for every chip of the other, or else all but one send past the last link.
    shares = (chips // 2) * -(-chips // 2) if kind == "all-to-all" else chips - 1
    on_links = shares / (2 if is_ring else 1) * share / rate
    sent = {"all-gather": share, "all-to-all": nbytes - share}.get(kind, 0)
    sending = sent / ((settings.send_bytes_per_cycle or math.inf) * settings.links_used)

    meeting = settings.start_cycles + (chips - 1) * (2 * mesh.network.hop_cycles + settings.step_cycles)
    hops = chips // 2 if is_ring else chips - 1
    filling = hops * min(share, settings.fill_bytes) / rate
    return meeting + filling + max(on_links, sending, in_dram)
