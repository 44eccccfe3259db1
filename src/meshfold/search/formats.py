"""How each of a Module's variables lies in memory, on a machine whose movers walk their transfers.

What the caller passes or is given back lies in tiles of its own shape, unless the user says otherwise. The Module's
own tensors lie in tiles or in rows, whichever all their accesses together take less of the movers' time for. Rows
suit lookups, windows and anything else that cuts through tiles.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from meshfold.dtypes import BlockFloat, Tensor, boolean
from meshfold.errors import Error
from meshfold.ir import tile
from meshfold.ir.flow import Buffer, Options
from meshfold.ir.lengths import varies
from meshfold.ir.module import Module, Role
from meshfold.ir.storage import ROWS, TILES, Storage, have_same_tiles
from meshfold.ir.tile import Kernel
from meshfold.ir.walks import RunWalk
from meshfold.machine.machine import Machine
from meshfold.plan.memory import as_seen
from meshfold.plan.problem import Problem
from meshfold.plan.transfers import aligned_elements, stored_type, walks_transfers
from meshfold.search.narrowing import Use, Uses, uses_in
from meshfold.simulator.walking import price_walk

_LONGEST_ROW_BYTES = 2048
"""A row is a page, and pages of a tile's size spread well over the banks."""
_USUAL_RUN = 128
"""The lanes across a block, as formats are chosen before blocks are."""


class _Walking(NamedTuple):
    """For one mover to pass once over all that a launch accesses of a tensor."""

    cycles: float
    has_runs: bool
    """Whether any of that cannot go by whole tiles."""


def choose_storage(module: Module, machine: Machine, options: Options, fixed: Mapping[str, str]) -> dict[str, Storage]:
    """`fixed` has the formats that the user or a stored plan gives."""
    if not walks_transfers(machine):
        if ROWS in fixed.values():
            raise Error(f"{machine.name}'s tensors have only one format. Use --layout dram.")
        return {}
    chooser, uses = _Chooser(machine, options), uses_in(module)
    returned = {view.name: view.shape for view in reversed(module.results)}
    chosen = {}
    for name, variable in module.variables.items():
        wanted, tensor = fixed.get(name), variable.tensor
        if name in returned and variable.role is not Role.INPUT:
            is_returned_in_rows = wanted == ROWS and variable.role is Role.OUTPUT
            if is_returned_in_rows or not have_same_tiles(tensor.sizes, returned[name], machine.tile[0]):
                tensor = Tensor(returned[name], tensor.dtype)
        is_own = variable.role not in (Role.INPUT, Role.OUTPUT)
        is_private = is_own and name not in returned
        formats = _formats(name, tensor, wanted, is_private)
        candidates = [chooser.storage(tensor, format, is_own, uses[name]) for format in formats]
        if is_private and formats[0] == TILES and name not in module.exchanged:
            candidates[1:1] = chooser.stacked(candidates[0], uses[name])
        chosen[name] = chooser.quickest(candidates, uses[name])
    return chosen


def _formats(name: str, tensor: Tensor, wanted: str | None, is_private: bool) -> list[str]:
    """Those that a variable may have, with tiles first. It `is_private` if the caller never sees it."""
    is_block_float = isinstance(tensor.dtype, BlockFloat)
    if wanted == ROWS and is_block_float:
        raise Error(f"{name} is {tensor.dtype}, which exists only in tiles. Use --layout {name}=dram.")
    if wanted == ROWS and varies(tensor.sizes[-1:]):
        raise Error(f"{name} is {tensor}, and a page must have one size. Use --layout {name}=dram.")
    if wanted:
        return [wanted]
    return [TILES, ROWS] if is_private and not is_block_float and not varies(tensor.sizes) else [TILES]


class _Chooser:
    def __init__(self, machine: Machine, options: Options) -> None:
        self.machine, self.options = machine, options
        self._known_walking = cache(self._walking_in)

    def storage(self, tensor: Tensor, format: str, is_own: bool, uses: Uses) -> Storage:
        storage = Storage.of(tensor, format)
        if format == ROWS and is_own and not storage.lengths:
            storage = storage.shaped(self._paged(tensor))
        moves_by_tiles = format == TILES and tensor.dtype is boolean and self._all_move_by_tiles(storage, uses)
        return replace(storage, dtype=stored_type(tensor.dtype, moves_by_tiles))

    def _all_move_by_tiles(self, storage: Storage, uses: Uses) -> bool:
        for launch, own in uses:
            seen = as_seen(storage, launch, own, self.machine)
            for kernel in (launch.kernel, *launch.variants):
                if not Problem(kernel, self.machine, self.options).transfers.moves_by_tiles(own, seen):
                    return False
        return True

    def _paged(self, tensor: Tensor) -> tuple[int, int]:
        """Short rows are joined, so that a run over several takes one request. Very long ones are cut."""
        width, size = (1, *tensor.shape)[-1], max(tensor.size, 1)
        most = _LONGEST_ROW_BYTES * 8 // tensor.dtype.bits
        aligned = aligned_elements(self.machine, tensor.dtype)
        if width > 8 * most:
            width = next((each for each in range(most, 0, -aligned) if width % each == 0), width)
        elif width % aligned == 0 or width < aligned:  # Any other is aligned only at the start of a page.
            width = next((each for each in range(most // width * width, 0, -width) if size % each == 0), width)
        return size // width, width

    def stacked(self, storage: Storage, uses: Uses) -> list[Storage]:
        """As a matrix for each stretch of rows that some access takes apart, if those would not start on tiles."""
        if len(storage.shape) != 2 or storage.lengths:
            return []
        lengths = set()
        for use in uses:
            kernel = use.launch.kernel
            if kernel.tensors[use.own].shape != storage.shape:
                continue
            for access in (op.access.data for op in use.sites):
                *outer, rows, _ = access.layout
                row = access.index[0]
                if row.coefficient(rows) == 1 and kernel.extents[rows] in map(row.coefficient, outer):
                    lengths.add(kernel.extents[rows])
        height, ragged = self.machine.tile[0], []
        for length in sorted(lengths):
            # Padding each to whole tiles must not double it.
            if length % height and 2 * length > height and storage.shape[0] % length == 0:
                ragged.append(storage.shaped((storage.shape[0] // length, length, storage.shape[1])))
        return ragged

    def quickest(self, candidates: list[Storage], uses: Uses) -> Storage:
        """The first is in tiles."""
        if len(candidates) == 1 or not any(self._walking(candidates[0], use).has_runs for use in uses):
            return candidates[0]
        return min(candidates, key=lambda storage: sum(self._walking(storage, use).cycles for use in uses))

    def _walking(self, storage: Storage, use: Use) -> _Walking:
        return self._known_walking(use.launch.kernel, use.own, as_seen(storage, use.launch, use.own, self.machine))

    def _walking_in(self, kernel: Kernel, own: str, seen: Storage) -> _Walking:
        machine = self.machine
        transfers = Problem(kernel, machine, self.options, given_storage={own: seen}).transfers
        mover, costs = next(iter(machine.core.movers.items()))
        total, has_runs = 0.0, False
        for op in kernel.accesses:
            access, is_store = op.access.data, isinstance(op, tile.StoreOp)
            if access.tensor != own:
                continue
            walk, lanes = transfers.walk(access, is_store), transfers.lanes(access, is_store)
            slot = Buffer(own, access.layout, lanes.dtype, format=lanes.format)
            price = price_walk(machine, mover, access, walk, seen, seen.shape[-1], slot, is_store)
            run, runs_together = price.lanes_per_request, 1
            if isinstance(walk, RunWalk):
                has_runs = True
                run = min(walk.period, _USUAL_RUN) * walk.rows_together
                runs_together = min(walk.bands.period, _USUAL_RUN) if walk.bands else 1
            asking = (costs.address_cycles + costs.read_cycles) / min(run, price.lanes_per_request)
            count = math.prod(transfers.extents[axis] for axis in access.axes)
            total += count * (price.per_run / run / runs_together + price.per_lane + asking)
        return _Walking(total, has_runs)
