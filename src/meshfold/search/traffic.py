"""The closed-form model of one access's transfers at one level, for a batch of candidate blocks."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir.access import UNIT
from meshfold.machine.machine import Machine
from meshfold.machine.routes import link_loads
from meshfold.plan.grid import Grid, Stage
from meshfold.plan.plan import Fetcher, Move, Placement
from meshfold.plan.problem import NamedAccess
from meshfold.plan.tiling import Count, Tiling, ceil_div
from meshfold.search.work import passes, visited_share


@dataclass(frozen=True)
class Traffic:
    """Times are in cycles for one whole block."""

    access: NamedAccess
    move: Move
    network: int
    buffer_bytes: Count
    slots: Count
    """Blocks that are held together."""
    count: Count
    """Transfers that one instance takes part in."""
    blocks: Count
    """The same in whole blocks, as ragged ones are smaller."""
    latency: Count
    at_port: Count
    """For the fetching instance to ask for a block and take it in, if nothing else were moving."""
    at_banks: Count
    """For the memory to serve every fetching instance."""
    on_links: Count
    """For the busiest link to carry that."""
    link_shares: Array
    """Each link's load, as a part of the busiest's."""
    passing: Count
    """That sharing the block keeps a mover busy."""
    spreading: Count
    """From the fetching instance having the block to the last of its group having it."""
    is_shared: bool

    @property
    def alone(self) -> Count:
        return self.latency + np.maximum(self.at_port, np.maximum(self.at_banks, self.on_links))


def estimate_traffic(tiling: Tiling, access: NamedAccess, level: str, placement: Placement | None) -> Traffic:
    """`placement` is None if the pages will be chosen to suit the blocks."""
    problem, machine = tiling.problem, tiling.problem.machine
    move, grid, stages = tiling.levels[level].moves[access.name], tiling.grids[level], tiling.stages(access, level)
    index = machine.network_index(level, move.mover)
    network, mover = machine.network(level, index), machine.levels[level].movers[move.mover]
    dtype, shape = problem.tensors[access.access.tensor].dtype, tiling.shape(access.access.layout, level)
    nbytes = math.prod(shape) * dtype.bytes_per_element
    count, blocks, slots = _repeats(tiling, access, level, bool(stages))

    is_first = level == machine.staged[0]
    source = machine.staged[machine.staged.index(level) - 1]
    if is_first:
        source = problem.level_of(placement) if placement else machine.home
    memory = machine.memory(source)
    banks = machine.banks(source) if is_first else len(memory.banks)
    packets, reached = ceil_div(nbytes, network.packet_bytes), banks
    if placement and is_first:
        packets, reached = _pages(tiling, access, level, placement, shape, packets, banks)
    wire = nbytes + packets * network.header_bytes

    resting = tuple(digit for axis in tiling.split_axes() for digit in grid.digits_of(axis)) if access.is_store else ()
    groups = (*stages, Stage("separate", resting)) if resting else tuple(stages)
    fetcher = "first" if access.is_store else move.fetcher
    fetchers, loads, hops = _pattern(machine, grid, groups, fetcher, index, source, access.is_store)
    outer = problem.levels[machine.depth(source) * (not is_first) : problem.levels.index(level)]
    arrays = math.prod(tiling.levels[name].used for name in outer)
    rate = min(network.bytes_per_cycle, machine.memory(level).rate)
    busiest = max(float(loads.max()), 1e-9)

    send = (nbytes + ceil_div(nbytes, network.packet_bytes) * network.header_bytes) / rate
    handshake = 2 * network.entry_cycles + 3 * mover.write_cycles + 2 * mover.sync_cycles
    passing = spreading = 0.0
    for mode, digits in stages:
        size = grid.size(digits)
        if mode == "multicast":
            lattice = grid.lattice(digits)
            depth = lattice.columns * lattice.x_step + lattice.rows * lattice.y_step if lattice else size
            reserving = (
                network.multicast_setup_cycles and network.multicast_setup_cycles + 2 * depth * network.hop_cycles
            )
            acknowledging = ceil_div(nbytes, network.packet_bytes) * size * network.acknowledge_cycles
            each = send + handshake + 2 * reserving + acknowledging + 2 * depth * network.hop_cycles
            passing, spreading = passing + each, spreading + each
        else:
            each = send + handshake + hops * network.hop_cycles / 2
            passing, spreading = passing + each * min(size - 1, 2), spreading + each * (size - 1)
    return Traffic(
        access=access,
        move=move,
        network=index,
        buffer_bytes=nbytes * slots * move.depth,
        slots=slots,
        count=count,
        blocks=blocks,
        latency=memory.latency_cycles + 2 * network.entry_cycles + hops * network.hop_cycles,
        at_port=np.maximum(
            packets * (mover.address_cycles + (mover.write_cycles if access.is_store else mover.read_cycles)),
            wire / rate,
        ),
        at_banks=nbytes * fetchers * arrays / (reached * memory.rate),
        on_links=wire * fetchers * busiest * (1 + network.contention_loss * (fetchers > 1)) / network.bytes_per_cycle,
        link_shares=loads / busiest,
        passing=passing,
        spreading=spreading,
        is_shared=bool(stages),
    )


def _repeats(tiling: Tiling, access: NamedAccess, level: str, shared: bool) -> tuple[Count, Count, Count]:
    """How many transfers an access makes, their size in whole blocks, and the slots that it holds."""
    residency = tiling.residency(access, level)
    count = blocks = math.prod(visited_share(tiling, axis, shared) for axis in access.loops)
    moves_within: Count = False
    for loop in reversed(residency.loops):
        trips = tiling.cuts[loop].trips
        if loop in residency.moving:
            count, blocks = count * trips, blocks * passes(tiling, loop, True)
            moves_within = moves_within | (trips > 1)
        elif loop not in residency.held:
            repeats = np.where(moves_within, trips, 1)
            count, blocks = count * repeats, blocks * repeats
    if len(access.sites) > 1 and not residency.held:
        visits = np.where(tiling.trips(tiling.steps(access.loops)) > 1, len(access.sites), 1)
        count, blocks = count * visits, blocks * visits
    return count, blocks, tiling.slots_held(residency)


def _pages(
    tiling: Tiling,
    access: NamedAccess,
    level: str,
    placement: Placement,
    shape: tuple[Count, ...],
    packets: Count,
    banks: int,
) -> tuple[Count, Count]:
    """The requests that one block takes, and the banks that all instances' blocks fall on at one step."""
    *stack, rows, columns = shape
    down, across = ceil_div(rows, placement.page[0]), ceil_div(columns, placement.page[1])
    layout, plan = access.access.layout, tiling.levels[level]
    if layout[-1] not in (UNIT, *access.access.runs[-1:]):
        across = columns
    all_across = np.minimum(across * plan.spread(layout[-1]), placement.pitch)
    all_down = down * math.prod(stack) * math.prod(plan.spread(axis) for axis in layout[:-1])
    reached = all_across * np.minimum(all_down, banks // math.gcd(placement.pitch, banks))
    return np.maximum(math.prod(stack) * down * across, packets), np.minimum(reached, banks)


@lru_cache(maxsize=4096)
def _pattern(
    machine: Machine, grid: Grid, stages: tuple[Stage, ...], fetcher: Fetcher, index: int, source: str, writes: bool
) -> tuple[int, Array, float]:
    """How many instances fetch at once, each link's share of their bytes, and the hops of a round trip."""
    level, everyone = grid.level, np.arange(grid.used)
    fetching = np.ones(grid.used, bool)
    for stage in stages:
        fetching &= grid.rank(everyone, stage.digits) == grid.head(everyone, stage, stages, fetcher, 0)
    array, outer, network = machine.array(level), machine.parent(level), machine.network(level, index)
    near, far = np.zeros(machine.routers(level)), np.zeros(machine.routers(level))
    x, y = grid.position(everyone if fetcher in ("turn", "owner") else everyone[fetching])
    near[np.array(array.positions[0])[x], np.array(array.positions[1])[y]] = 1
    if source == level:
        far[np.ix_(*array.positions)] = 1
    else:
        np.add.at(
            far, tuple(np.array(machine.bank_positions(outer, index) if source == outer else [array.gateway]).T), 1
        )
    there, back = link_loads(network, near, far), link_loads(network, far, near)
    return int(fetching.sum()), there if writes else back, float(there.sum() + back.sum())
