"""What is known of a kernel's transfers before any plan: how its tensors lie, and how movers walk its blocks.

Only a core with a packer needs any of this. Its units take tiles of a few float types, and its movers copy aligned
bytes. Whatever else an access asks for is the work of a mover's own processor, by way of a staging buffer.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from meshfold.dtypes import EXPONENT_GROUP, BlockFloat, DType, bf16, boolean, f16, f32, fp8, i8, i32, i64, u8
from meshfold.ir import tile
from meshfold.ir.access import UNIT, Access
from meshfold.ir.expr import FALSE, TRUE, Expr, expr, var
from meshfold.ir.flow import Buffer, Options
from meshfold.ir.lengths import Size
from meshfold.ir.periods import is_inside
from meshfold.ir.ranges import rejoined, simplify
from meshfold.ir.storage import ROWS, TILES, Storage, flat_offset, index_at
from meshfold.ir.tile import Kernel
from meshfold.ir.walks import (
    RunWalk,
    Strip,
    TileWalk,
    Walk,
    in_bands,
    in_strips,
    is_aligned,
    is_multiple,
    run_walk,
    tile_walk,
    with_repeats,
)
from meshfold.machine.machine import Machine
from meshfold.support.forking import cached_property

STAGING = "movers.staging"
_STAGING_BYTES = 12288
"""For each mover: two tiles of f32, a list of what to do with them, a pattern to fill by, and lines of tables."""


class Lanes(NamedTuple):
    """How a block lies in its slot."""

    dtype: DType
    format: str = TILES


def walks_transfers(machine: Machine) -> bool:
    return machine.has_packer and machine.staged == (machine.leaf,)


def aligned_elements(machine: Machine, dtype: DType) -> int:
    """What the start of a copy to or from a core's memory must be a multiple of."""
    return max(1, machine.memory(machine.leaf).alignment * 8 // dtype.bits)


def stored_type(dtype: DType, moves_by_tiles: bool) -> DType:
    """No tensor has 64 bits. Truths are the units' own narrow floats, unless a mover must reach single ones."""
    return i32 if dtype is i64 else u8 if dtype is boolean and not moves_by_tiles else dtype


class Transfers:
    def __init__(
        self,
        kernel: Kernel,
        machine: Machine,
        options: Options,
        granules: Mapping[str, int],
        given: Mapping[str, Storage],
        legalizes: bool,
    ) -> None:
        self.kernel, self.machine, self.options, self.granules = kernel, machine, options, granules
        self.tensors, self.extents = kernel.tensors, kernel.extents
        self.are_walked = legalizes and walks_transfers(machine)
        self.walk, self.is_plain = cache(self._walk), cache(self._is_plain)
        self.storage = {name: given.get(name) or self._own_storage(name) for name in self.tensors}

    def _own_storage(self, name: str) -> Storage:
        tensor = self.tensors[name]
        plain = Storage.of(tensor)
        if not self.are_walked or tensor.dtype not in (i64, boolean):
            return plain
        return replace(plain, dtype=stored_type(tensor.dtype, self.moves_by_tiles(name, plain)))

    def moves_by_tiles(self, name: str, storage: Storage) -> bool:
        """Whether every use of a tensor would, if it lay so."""
        sites = [op for op in self.kernel.accesses if op.access.data.tensor == name]
        walks = (self._tile_walk(op.access.data, isinstance(op, tile.StoreOp), storage) for op in sites)
        return name not in self.kernel.tables and all(walks)

    def lanes(self, access: Access, is_store: bool) -> Lanes:
        dtype = self.tensors[access.tensor].dtype
        if not self.are_walked:
            return Lanes(dtype)
        dtype = self._converted(access.tensor, is_store)
        # Tilising passes through the registers, which must not round it.
        can_tilize = dtype is bf16 or dtype.name == self.options.accumulate
        is_rows = self.storage[access.tensor].format == ROWS and can_tilize and UNIT not in access.layout[-2:]
        return Lanes(dtype, ROWS if is_rows else TILES)

    def _converted(self, name: str, is_store: bool) -> DType:
        """The float that holds every value of a type that the units lack."""
        dtype = self.tensors[name].dtype
        if dtype is f16 or (dtype is fp8 and is_store):  # Narrowing twice would round twice.
            return f32
        is_widened = dtype in (i8, u8) and not is_store and name not in self._needed_as_integers
        is_truth_in_bytes = dtype is boolean and self.storage[name].dtype is u8
        return bf16 if dtype is fp8 or is_widened or is_truth_in_bytes else dtype

    @cached_property
    def _needed_as_integers(self) -> set[str]:
        """The tensors that are loaded for more than to become floats."""

        def gives_float(user: object) -> bool:
            return isinstance(user, tile.MapOp | tile.DotOp) and tile.dtype_of(user.result).is_float

        loads = tile.find(self.kernel, tile.LoadOp)
        return {op.access.data.tensor for op in loads if not all(gives_float(use.operation) for use in op.result.uses)}

    def _walk(self, access: Access, is_store: bool) -> Walk:
        storage = self.storage[access.tensor]
        # A whole tile is converted, so that pays only if it is full. Its padding might not fit a narrower integer.
        dtype = self.lanes(access, is_store).dtype
        wastes = dtype is not storage.dtype and (UNIT in access.layout[-2:] or dtype is i64)
        by_tiles = None if wastes else self._tile_walk(access, is_store, storage)
        if by_tiles:
            return by_tiles
        by_runs = self._run_walk(access, self.extents)
        if by_runs.step == 0 and not is_store and not isinstance(dtype, BlockFloat) and dtype is not boolean:
            return with_repeats(by_runs, access.layout[-1], self.extents)
        by_strips = self._in_strips(access, by_runs) if dtype is storage.dtype else None
        if by_strips:
            return by_strips
        aligned = aligned_elements(self.machine, storage.dtype)
        is_copied_as_it_is = self.lanes(access, is_store) == Lanes(storage.dtype, ROWS) and not access.combine
        is_direct = is_copied_as_it_is and storage.matrices[2] % aligned == 0
        if is_direct and is_aligned(by_runs, storage.matrices[2], aligned):
            return in_bands(by_runs, access.layout[-2:], self.extents)
        return by_runs

    def unmasked(self, access: Access, is_store: bool) -> Access | None:
        """For an access that only its mask keeps from moving by tiles: the same for a block within the mask."""
        if isinstance(self.walk(access, is_store), TileWalk) or access.valid == TRUE:
            return None
        whole = replace(access, valid=TRUE, plane=access.layout[-2:])
        return whole if whole.axes == access.axes and isinstance(self.walk(whole, is_store), TileWalk) else None

    def _tile_walk(self, access: Access, is_store: bool, storage: Storage) -> TileWalk | None:
        fills_with_truth = storage.dtype is boolean and access.valid != TRUE and access.fill != 0
        if storage.format != TILES or access.combine or fills_with_truth:
            return None
        coordinates = storage.coordinates(access.index, self.tensors[access.tensor].sizes, self.extents)
        sides = zip(access.layout[-2:], self.machine.tile, coordinates[1:], storage.matrices_in_call[1:], strict=True)
        for axis, edge, at, size in sides:
            extent = self.extents.get(axis, 1)
            # A read may take more than it needs. A write may overwrite only padding.
            is_padded = access.tensor in self.kernel.signature.data.padded
            length = expr(extent) if is_padded else self.kernel.lengths.get(axis, expr(extent))
            last = simplify(at.substitute({axis: length - 1}), self.extents)
            ends_on_tile = not is_store or is_multiple(length, edge) or last == expr(size - 1)
            if not (self._starts_on_multiples(axis, edge) and ends_on_tile):
                return None
        return tile_walk(access, coordinates, self.extents, self.machine.tile)

    def _in_strips(self, access: Access, walk: RunWalk) -> RunWalk | None:
        storage, plane, (height, width) = self.storage[access.tensor], access.layout[-2:], self.machine.tile
        count, rows, columns = storage.matrices
        is_one_matrix = storage.format == TILES and not storage.lengths and (count == 1 or rows % height == 0)
        is_fixed = UNIT not in plane and self.kernel.lengths.keys().isdisjoint(plane)
        if not (is_one_matrix and is_fixed and storage.dtype.is_float) or access.combine:
            return None
        for strip in (Strip(height // 2, width), Strip(height // 2, width // 2)):
            sides = zip(plane, (strip.rows, strip.piece), strict=True)
            starts_on_pieces = all(self._starts_on_multiples(axis, edge) for axis, edge in sides)
            found = in_strips(walk, plane, self.extents, columns, strip) if starts_on_pieces else None
            if found:
                return found
        return None

    def _starts_on_multiples(self, axis: str, edge: int) -> bool:
        """Whether every block does."""
        return axis == UNIT or self.granules[axis] % edge == 0 or self.granules[axis] >= self.extents.get(axis, 1)

    def _run_walk(self, access: Access, extents: Mapping[str, int]) -> RunWalk:
        offset = flat_offset(access.index, self.tensors[access.tensor].sizes, self.storage[access.tensor].view)
        return run_walk(rejoined(simplify(offset, extents)), access.valid, access.layout[-1], extents)

    def _is_plain(self, access: Access, is_store: bool) -> bool:
        """Whether the network alone moves its blocks, and nothing need be checked."""
        converts = self.lanes(access, is_store).dtype is not self.storage[access.tensor].dtype
        is_whole = access.valid == TRUE and not self.unproved_bounds(access)
        return is_whole and not converts and isinstance(self.walk(access, is_store), TileWalk)

    def needs_walking(self, access: Access, is_store: bool) -> bool:
        """Whether a mover's own processor has work to do for each block."""
        return self.are_walked and not self.is_plain(access, is_store)

    def unproved_bounds(self, access: Access) -> list[tuple[Expr, Size]]:
        """The indices that may leave their dimensions for all that is known before the run, and those sizes."""
        dimensions = zip(access.index, self.tensors[access.tensor].sizes, strict=True)
        axes = self.kernel.signature.data.axes
        return [(index, size) for index, size in dimensions if not is_inside(index, access.valid, size, axes)]

    def keeps_groups(self, access: Access, is_store: bool) -> bool:
        """Whether it moves whole the lanes that would share an exponent, or else ends with a row of the tensor."""
        walk = self.walk(access, is_store)
        if isinstance(walk, TileWalk) or walk.strip:
            return True
        if walk.step != 1 or access.combine:
            return False
        axis, columns = access.layout[-1], self.storage[access.tensor].matrices[2]
        extent, granule = self.extents.get(axis, 1), self.granules.get(axis, 1)
        takes_whole_rows = walk.period == extent == columns and walk.offset.divided(columns)[1] == FALSE

        # Wherever a run may start or end, a group must too.
        edges = [walk.first]
        if not takes_whole_rows:
            edges += [walk.stop, walk.offset, expr(walk.period), expr(extent), expr(columns)]
        elif walk.stop.const != extent:
            edges += [walk.stop, walk.offset]
        if granule < extent:
            edges.append(expr(granule))
        if axis in self.kernel.lengths:
            edges.append(self.kernel.lengths[axis])
        return all(is_multiple(edge, EXPONENT_GROUP) for edge in edges)

    @cached_property
    def held_tables(self) -> dict[str, Buffer]:
        """Every engine must know where a loop ends, and where a mask does, so each core copies the tables that say."""
        if not self.are_walked:
            return {}
        names = {name for loop in tile.find(self.kernel, tile.ForOp) for name in loop.stop.data.tables}
        names |= {name for mask in tile.find(self.kernel, tile.MaskOp) for name in mask.keep.data.tables}
        held = {}
        for name in sorted(names):
            shape = 1, -(-self.tensors[name].size // self.machine.tile[1]) * self.machine.tile[1]
            held[name] = Buffer(f"{name}.table", (UNIT, f"{name}.entry"), i32, True, shape=shape, format=ROWS)
        return held

    def whole_table(self, name: str) -> tuple[Access, RunWalk]:
        """The read that fills one of `held_tables`."""
        entry, tensor = self.held_tables[name].layout[-1], self.tensors[name]
        access = Access(name, index_at(var(entry), tensor.sizes), repeats=(entry,), plane=(UNIT, entry))
        return access, self._run_walk(access, {entry: tensor.size})

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Those that the movers need beside the accesses' queues."""
        if not self.are_walked:
            return []
        plain = (self.is_plain(op.access.data, isinstance(op, tile.StoreOp)) for op in self.kernel.accesses)
        if not self.held_tables and all(plain):
            return []
        movers = len(self.machine.core.movers)
        staging = Buffer(STAGING, (UNIT, "staging.byte"), i8, shape=(1, _STAGING_BYTES), slots=movers, format=ROWS)
        return [staging, *self.held_tables.values()]
