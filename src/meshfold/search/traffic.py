"""The closed-form model of one access's transfers at one level, for a batch of candidate blocks."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir.access import UNIT
from meshfold.ir.flow import Buffer
from meshfold.ir.storage import ROWS
from meshfold.ir.walks import TileWalk
from meshfold.lowering.read_ahead import keeps_two_in_flight
from meshfold.plan.pages import lies_in_place, tiles_together
from meshfold.plan.plan import Move, Placement
from meshfold.plan.problem import NamedAccess
from meshfold.plan.tiling import Count, Loop, Residency, Tiling, ceil_div
from meshfold.search.patterns import Pattern, interleaved_pattern, owners_pattern, slab_pattern
from meshfold.search.shards import is_in_slabs, is_sharded
from meshfold.search.sharing import Sharing, estimate_sharing
from meshfold.search.work import passes, visited_share
from meshfold.simulator.walking import joins_strips, price_walk, requests_for_piece
from meshfold.support.forking import cached_property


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
    first_wave: Count
    """Those of them that the first wave needs."""
    passes: Count
    """Over the blocks that are held together. All but the first find them there."""
    latency: Count
    at_port: Count
    """For the fetching instance to ask for a block and take it in, if nothing else were moving."""
    issuing: Count
    """The part of that for which the mover itself is busy."""
    at_banks: Count
    """For the memory to serve every fetching instance."""
    on_links: Count
    """For the busiest link to carry that."""
    link_shares: Array
    """Each network's links' loads, as a part of the busiest's."""
    sharing: Sharing
    is_shared: bool
    overlaps: Count
    """Whether a block is asked for before the last has landed, which hides its latency."""
    picojoules: Count
    """For one block of every instance. It is 0 in a search for time alone."""

    @cached_property
    def alone(self) -> Count:
        return self.latency + np.maximum(self.at_port, np.maximum(self.at_banks, self.on_links))


class _Requests(NamedTuple):
    """What one block asks of the memory that it comes from or goes to."""

    count: Count
    nbytes: Count
    banks: Count
    """Those that all instances' blocks fall on at one step."""
    walking: Count = 0.0
    """Cycles of the mover's own processor."""


def estimate_traffic(
    tiling: Tiling, access: NamedAccess, level: str, placement: Placement | None, is_overwritten: bool
) -> Traffic:
    """`placement` is None if the pages will be chosen to suit the blocks. An overwritten block needs its own copy."""
    problem, machine, plan = tiling.problem, tiling.problem.machine, tiling.levels[level]
    move = plan.moves[access.name]
    network_index = machine.network_index(level, move.mover)
    network, mover = machine.network(level, network_index), machine.levels[level].movers[move.mover]
    shape = tiling.shape(access.access.layout, level)
    slot_bytes = math.prod(shape) * problem.transfers.lanes(access.access, access.is_store).dtype.bytes_per_element
    residency = tiling.residency(access, level)
    count, blocks, slots = repeats(tiling, access, residency)

    # Where a block comes from or goes to, and in how many requests.
    is_outermost = level == problem.path(placement)[0]
    if is_outermost:
        source = problem.level_of(placement) if placement else machine.home
        banks = machine.banks(source)
    else:
        source = machine.staged[machine.staged.index(level) - 1]
        banks = len(machine.memory(source).banks)
    memory = machine.memory(source)
    requests, nbytes, banks_reached, walking = _requests(tiling, access, level, shape, placement, banks)
    wire_bytes = nbytes + requests * network.header_bytes
    serving = np.maximum(nbytes / memory.rate + requests * memory.access_cycles, requests * memory.request_cycles)

    # Who moves it, and over which links.
    is_slabbed = is_outermost and _has_own_slab(tiling, access, level, placement)
    fetchers, loads, hops, owners = _pattern(tiling, access, level, source, placement, is_slabbed)
    if is_slabbed:
        slabs = plan.spread(access.access.layout[-1])
        banks_reached = slabs / ceil_div(slabs, banks)
    elif owners:
        banks_reached = owners
    levels_between = problem.levels[0 if is_outermost else machine.depth(source) : problem.levels.index(level)]
    arrays = math.prod(tiling.levels[name].used for name in levels_between)
    rate = min(network.bytes_per_cycle, machine.port_rate(level))
    busiest_load = max(float(loads.max()), 1e-9)
    locality = _locality(tiling, access, level, banks) if placement is None and is_outermost else 1.0
    contention = 1 + network.loss(is_reply=not access.is_store) * (fetchers > 1 and not is_slabbed)

    # What it takes of the mover.
    each_request = mover.address_cycles + (mover.write_cycles if access.is_store else mover.read_cycles)
    issuing = requests * each_request + walking
    latency = memory.latency_cycles + 2 * network.entry_cycles + hops * network.hop_cycles
    if access.access.combine and problem.transfers.are_walked:  # Each piece is read and written, in a core's turn.
        issuing = (issuing + 2 * requests * latency) * tiling.grids[level].size(tiling.turn_takers(access, level))

    steps_that_move = [loop for loop in tiling.steps(access.loops) if loop.axis in access.access.axes]
    is_copied = np.logical_not(not is_overwritten and lies_in_place(tiling, access, placement))
    picojoules: Count = 0.0
    if problem.objective != "time":
        at_source = memory.picojoules_per_byte + hops / 2 * network.picojoules_per_byte
        passed_on = (plan.used - fetchers) * network.picojoules_per_byte
        at_ports = plan.used * machine.memory(level).picojoules_per_byte
        picojoules = nbytes * arrays * (fetchers * at_source + passed_on + at_ports) * is_copied
    return Traffic(
        picojoules=picojoules,
        access=access,
        move=move,
        network=network_index,
        buffer_bytes=slot_bytes * slots * move.depth * is_copied,
        slots=slots,
        count=count,
        blocks=blocks,
        first_wave=math.prod(passes(tiling, loop, moves_with_it=True) for loop in steps_that_move),
        passes=tiling.trips([loop for loop in residency.held if loop not in residency.moving]),
        latency=np.where(is_copied, latency, mover.sync_cycles + 1),
        at_port=np.maximum(issuing, wire_bytes / rate) * is_copied,
        at_banks=serving * fetchers * arrays / banks_reached * is_copied,
        on_links=wire_bytes * fetchers * busiest_load * locality * contention / network.bytes_per_cycle * is_copied,
        link_shares=loads / busiest_load,
        sharing=estimate_sharing(tiling, access, level, slot_bytes),
        issuing=issuing * is_copied,
        is_shared=bool(tiling.stages(access, level)),
        overlaps=move.ahead and placement is not None and keeps_two_in_flight(tiling, access, placement),
    )


def _requests(
    tiling: Tiling, access: NamedAccess, level: str, shape: tuple[Count, ...], placement: Placement | None, banks: int
) -> _Requests:
    problem, machine, plan = tiling.problem, tiling.problem.machine, tiling.levels[level]
    if problem.transfers.needs_walking(access.access, access.is_store):
        count, nbytes, walking = _usual_walking(tiling, access, level, shape, placement)
        return _Requests(count, nbytes, np.minimum(banks, count * plan.used), walking)
    network = machine.network(level, machine.network_index(level, plan.moves[access.name].mover))
    nbytes = math.prod(shape) * problem.transfers.storage[access.access.tensor].dtype.bytes_per_element
    packets = ceil_div(nbytes, network.packet_bytes)
    if not placement or level != problem.path(placement)[0]:
        return _Requests(packets, nbytes, banks)
    pieces, banks_reached = _pages(tiling, access, level, placement, shape, banks)
    return _Requests(np.maximum(pieces, packets), nbytes, banks_reached)


def _pattern(
    tiling: Tiling, access: NamedAccess, level: str, source: str, placement: Placement | None, is_slabbed: bool
) -> Pattern:
    if is_slabbed:
        return slab_pattern(tiling, access, level, source)
    problem, tensor = tiling.problem, access.access.tensor
    has_large_pages = is_sharded(problem, tensor, placement) or is_in_slabs(problem, tensor, placement)
    if placement and has_large_pages and not (access.access.tables or tiling.levels[level].swap_from):
        return owners_pattern(tiling, access, level, source, placement)
    return interleaved_pattern(tiling, access, level, source)


def _has_own_slab(tiling: Tiling, access: NamedAccess, level: str, placement: Placement | None) -> bool:
    """Whether each instance's share of the columns is one slab."""
    cut = tiling.cuts.get(Loop(access.access.layout[-1], level))
    is_share = cut and placement and np.all(cut.share == placement.page[1])
    return bool(is_share) and is_in_slabs(tiling.problem, access.access.tensor, placement)


def _usual_walking(
    tiling: Tiling, access: NamedAccess, level: str, shape: tuple[Count, ...], placement: Placement | None
) -> tuple[Count, ...]:
    """A length that is looked up ends in one of a loop's blocks. Those before it may go by tiles."""
    at_edge = _walking(tiling, access, level, shape, placement)
    unmasked = tiling.problem.transfers.unmasked(access.access, access.is_store)
    if not unmasked or not access.access.valid.lookups:
        return at_edge
    within = _walking(tiling, replace(access, access=unmasked), level, shape, placement)
    steps = tiling.trips([loop for loop in tiling.steps(access.loops) if loop.axis in access.access.valid.variables])
    return tuple(whole + (cut - whole) / steps for whole, cut in zip(within, at_edge, strict=True))


def _walking(
    tiling: Tiling, access: NamedAccess, level: str, shape: tuple[Count, ...], placement: Placement | None
) -> tuple[Count, Count, Count]:
    """For a block that is not plain tiles: its requests, their bytes, and the cycles of the mover's own processor."""
    machine, transfers, layout = tiling.problem.machine, tiling.problem.transfers, access.access.layout
    walk, storage = transfers.walk(access.access, access.is_store), transfers.storage[access.access.tensor]
    lanes = transfers.lanes(access.access, access.is_store)
    slot = Buffer(access.name, layout, lanes.dtype, format=lanes.format)
    mover = tiling.levels[level].moves[access.name].mover
    page = math.prod(placement.page) if placement else 1
    price = price_walk(machine, mover, access.access, walk, storage, page, slot, access.is_store)
    runs: Count
    requests: Count
    moved: Count
    unaddressed: Count = 0  # The requests whose addresses take no working out.
    if isinstance(walk, TileWalk):
        elements = moved = math.prod(shape)
        requests = runs = elements // price.lanes_per_request
    else:
        *outer, width = (1 if axis == UNIT else tiling.block(axis, level) for axis in layout)
        runs = math.prod(outer) * ceil_div(width, walk.period)
        elements = math.prod(outer) * width
        requests = np.maximum(runs, elements / price.lanes_per_request)
        moved = elements * (max(1, abs(walk.step)) if price.lanes_per_request > 1 else 1) / walk.repeat
        if walk.bands:
            down = ceil_div(outer[-1], walk.rows_together)
            runs = runs / outer[-1] * (1 + (down - np.gcd(down, walk.bands.period)) / walk.bands.period)
        if walk.strip:
            pieces = elements / price.lanes_per_request
            # Half of all bands start on the same half of a tile at both ends.
            tiles = pieces / 4 * joins_strips(walk, storage, machine.tile)
            requests = tiles + (pieces - 2 * tiles) * requests_for_piece(storage.dtype)
            unaddressed = requests - pieces + tiles
        elif walk.bands:
            longest = min(price.contiguous, machine.network(level, 0).packet_bytes / storage.dtype.bytes_per_element)
            is_joined = (shape[-1] == walk.bands.step) & (walk.period >= walk.bands.step)
            requests = unaddressed = np.where(is_joined, runs + elements / longest, requests)
    cycles = runs * price.per_run + elements * price.per_lane + math.prod(shape) * price.per_filled_lane
    cycles = cycles - unaddressed * machine.core.movers[mover].address_cycles
    return requests, moved * storage.dtype.bytes_per_element, cycles


def _locality(tiling: Tiling, access: NamedAccess, level: str, banks: int) -> Count:
    """Pages dealt in step with a line of cores mostly lie in their own line, which halves the busiest link's load."""
    plan, axis = tiling.levels[level], access.access.layout[-1]
    routed_first = tiling.problem.machine.network(level, 0).order[0]
    in_line = plan.fold and plan.fold[-1].axis == axis and plan.along == routed_first
    if not in_line or plan.spread(axis) % plan.width or banks % plan.width:
        return 1.0
    return np.where((tiling.cuts[Loop(axis, level)].trips == 1) | (not tiling.is_blocked(axis, plan)), 0.5, 1.0)


def repeats(tiling: Tiling, access: NamedAccess, residency: Residency) -> tuple[Count, Count, Count]:
    """How many transfers an access makes, their size in whole blocks, and the slots that it holds.

    A loop that the access does not move with fetches again only if some loop within it has moved on meanwhile.
    """
    count = blocks = math.prod(visited_share(tiling, axis) for axis in access.loops)
    moves_within: Count = False
    for loop in reversed(residency.loops):
        trips = tiling.cuts[loop].trips
        if loop in residency.moving:
            count = count * trips
            blocks = blocks * passes(tiling, loop, moves_with_it=True)
            moves_within = moves_within | (trips > 1)
        elif loop not in residency.held:
            again = np.where(moves_within, trips, 1)
            count, blocks = count * again, blocks * again
    if len(access.sites) > 1 and not residency.held:
        # Equal loads in loops of one step find the same block.
        fetches_again = access.is_pooled | (tiling.trips(tiling.steps(access.loops)) > 1)
        visits = np.where(fetches_again, len(access.sites), 1)
        count, blocks = count * visits, blocks * visits
    return count, blocks, tiling.slots_held(residency)


def _pages(
    tiling: Tiling,
    access: NamedAccess,
    level: str,
    placement: Placement,
    shape: tuple[Count, ...],
    banks: int,
) -> tuple[Count, Count]:
    """The contiguous pieces of one block, and the banks that all instances' blocks fall on at one step."""
    *stack, rows, columns = shape
    down, across = ceil_div(rows, placement.page[0]), ceil_div(columns, placement.page[1])
    layout, plan = access.access.layout, tiling.levels[level]
    if access.access.moves_by_rows:
        down = rows if layout[-2] == UNIT else np.minimum(rows, tiling.problem.extents[layout[-2]])
    if access.access.is_gather:
        pace = access.access.pace(tiling.problem.extents)
        across = ceil_div(columns * pace, placement.page[1]) if pace else columns
    # The pages in use at one step are spaced evenly, so they may all fall on a few banks.
    spacing: Count = banks
    for axis, edge, pages, pitch in zip(layout[-2:], placement.page, (down, 1), (placement.pitch, 1), strict=True):
        spacing = np.gcd(spacing, np.where(pages > 1, pitch, 0))
        if plan.spread(axis) > 1:
            cut = tiling.cuts[Loop(axis, level)]
            between_instances = cut.share if tiling.is_blocked(axis, plan) else cut.block
            spacing = np.gcd(spacing, ceil_div(between_instances, edge) * pitch)
    if math.prod(plan.spread(axis) for axis in layout[:-2]) > 1:
        spacing = np.gcd(spacing, placement.pitch)
    in_use = math.prod(stack) * down * across
    reached = np.minimum(across * banks // spacing, in_use * math.prod(plan.spread(axis) for axis in layout))
    if tiling.problem.transfers.are_walked and placement.format != ROWS:
        piece = math.prod((*tiling.problem.machine.tile, *tiles_together(tiling, access, placement)))
        in_use = np.maximum(in_use, math.prod(shape) // piece)
    return in_use, np.minimum(reached, banks)
