"""How each of a Module's variables lies in memory, on a machine whose movers walk their transfers.

What the caller passes or is given back lies in tiles of its own shape, unless the user says otherwise. The Module's
own tensors lie in tiles or in rows, whichever all their accesses together take less of the movers' time for. Rows
suit lookups, windows and anything else that cuts through tiles.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from meshfold.dtypes import BlockFloat, Tensor, boolean
from meshfold.errors import Error
from meshfold.ir import tile
from meshfold.ir.flow import Buffer, Options
from meshfold.ir.lengths import varies
from meshfold.ir.module import Launch, Module, Role
from meshfold.ir.storage import ROWS, TILES, Storage, have_same_tiles
from meshfold.ir.tile import Kernel
from meshfold.ir.walks import RunWalk
from meshfold.machine.machine import Machine
from meshfold.plan.memory import as_seen
from meshfold.plan.problem import Problem
from meshfold.plan.transfers import stored_type, walks_transfers
from meshfold.simulator.walking import price_walk

_LONGEST_ROW_BYTES = 2048
"""A row is a page, and pages of a tile's size spread well over the banks."""
_USUAL_RUN = 128
"""The lanes across a block, as formats are chosen before blocks are."""


class _Use(NamedTuple):
    launch: Launch
    own: str


def choose_storage(module: Module, machine: Machine, options: Options, fixed: Mapping[str, str]) -> dict[str, Storage]:
    """`fixed` has the formats that the user or a stored plan gives."""
    if not walks_transfers(machine):
        if ROWS in fixed.values():
            raise Error(f"{machine.name}'s tensors have only one format. Use --layout dram.")
        return {}
    uses: defaultdict[str, list[_Use]] = defaultdict(list)
    for launch in module.launches:
        for own, name in launch.bound.items():
            uses[name].append(_Use(launch, own))
    chooser, returned = _Chooser(machine, options), {view.name: view.shape for view in reversed(module.results)}
    chosen = {}
    for name, variable in module.variables.items():
        tensor, is_own = variable.tensor, variable.role not in (Role.INPUT, Role.OUTPUT)
        if (
            name in returned
            and variable.role is not Role.INPUT
            and not have_same_tiles(tensor.sizes, returned[name], machine.tile[0])
        ):
            tensor = Tensor(returned[name], tensor.dtype)
        formats = [fixed[name]] if name in fixed else [TILES, ROWS] if is_own and name not in returned else [TILES]
        if isinstance(tensor.dtype, BlockFloat):
            if fixed.get(name) == ROWS:
                raise Error(f"{name} is {tensor.dtype}, which exists only in tiles. Use --layout {name}=dram.")
            formats = [TILES]
        if varies(tensor.sizes):
            if fixed.get(name) == ROWS and varies(tensor.sizes[-1:]):
                raise Error(f"{name} is {tensor}, and a page must have one size. Use --layout {name}=dram.")
            formats = formats[:1]
        if fixed.get(name) == ROWS and variable.role is Role.OUTPUT:
            tensor = Tensor(returned[name], tensor.dtype)
        candidates = [chooser.storage(tensor, format, is_own, uses[name]) for format in formats]
        if is_own and name not in returned and formats[0] == TILES and name not in module.exchanged:
            candidates[1:1] = chooser.stacked(candidates[0], uses[name])
        chosen[name] = chooser.quickest(candidates, uses[name])
    return chosen


class _Chooser:
    def __init__(self, machine: Machine, options: Options) -> None:
        self.machine, self.options = machine, options
        self._known_cycles = cache(self._walking_cycles)

    def storage(self, tensor: Tensor, format: str, is_own: bool, uses: list[_Use]) -> Storage:
        storage = Storage.of(tensor, format)
        if format == ROWS and is_own and not storage.lengths:
            storage = storage.shaped(self._paged(tensor))
        moves_by_tiles = format == TILES and tensor.dtype is boolean
        for launch, own in uses if moves_by_tiles else ():
            for kernel in (launch.kernel, *launch.variants):
                transfers = Problem(kernel, self.machine, self.options).transfers
                moves_by_tiles &= transfers.moves_by_tiles(own, as_seen(storage, launch, own, self.machine))
        return replace(storage, dtype=stored_type(tensor.dtype, moves_by_tiles))

    def _paged(self, tensor: Tensor) -> tuple[int, int]:
        """Short rows are joined, so that a run over several takes one request. Very long ones are cut."""
        width, size = (1, *tensor.shape)[-1], max(tensor.size, 1)
        most = _LONGEST_ROW_BYTES * 8 // tensor.dtype.bits
        aligned = self.machine.memory(self.machine.leaf).alignment * 8 // tensor.dtype.bits
        if width > 8 * most:
            width = next((each for each in range(most, 0, -aligned) if width % each == 0), width)
        elif width % aligned == 0 or width < aligned:  # Any other is aligned only at the start of a page.
            width = next((each for each in range(most // width * width, 0, -width) if size % each == 0), width)
        return size // width, width

    def stacked(self, storage: Storage, uses: list[_Use]) -> list[Storage]:
        """As a matrix for each stretch of rows that some access takes apart, if those would not start on tiles."""
        lengths = set()
        for launch, own in uses if len(storage.shape) == 2 and not storage.lengths else ():
            for access in (op.access.data for op in launch.kernel.accesses if op.access.data.tensor == own):
                *outer, rows, _ = access.layout
                if launch.kernel.tensors[own].shape == storage.shape and access.index[0].coefficient(rows) == 1:
                    lengths |= {access.index[0].coefficient(axis) for axis in outer} & {launch.kernel.extents[rows]}
        height, ragged = self.machine.tile[0], []
        for length in sorted(lengths):
            if length % height and 2 * length > height and storage.shape[0] % length == 0:
                ragged.append(storage.shaped((storage.shape[0] // length, length, storage.shape[1])))
        return ragged

    def quickest(self, candidates: list[Storage], uses: list[_Use]) -> Storage:
        """The first is in tiles."""
        if len(candidates) == 1:
            return candidates[0]
        if not any(self._cycles(candidates[0], use)[1] for use in uses):
            return candidates[0]
        return min(candidates, key=lambda storage: sum(self._cycles(storage, use)[0] for use in uses))

    def _cycles(self, storage: Storage, use: _Use) -> tuple[float, bool]:
        """For one mover to pass once over all that a launch accesses, and whether any of that is by runs."""
        (launch, own), machine = use, self.machine
        return self._known_cycles(launch.kernel, own, as_seen(storage, launch, own, machine))

    def _walking_cycles(self, kernel: Kernel, own: str, seen: Storage) -> tuple[float, bool]:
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
            run = min(walk.period, _USUAL_RUN) if isinstance(walk, RunWalk) else price.lanes_per_request
            run *= walk.rows_together if isinstance(walk, RunWalk) else 1
            asking = (costs.address_cycles + costs.read_cycles) / min(run, price.lanes_per_request)
            count = math.prod(transfers.extents[axis] for axis in access.axes)
            runs_together = min(walk.bands.period, _USUAL_RUN) if isinstance(walk, RunWalk) and walk.bands else 1
            total += count * (price.per_run / run / runs_together + price.per_lane + asking)
            has_runs |= isinstance(walk, RunWalk)
        return total, has_runs
