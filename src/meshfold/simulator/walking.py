"""What a mover's own processor spends on a transfer, beside asking for pages.

The timing simulator and the search share it. The counts are of scalar steps, each a load, a few instructions and a
store, as the emitted code takes them.
"""

from typing import NamedTuple

from meshfold.dtypes import EXPONENT_GROUP, BlockFloat, DType
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr
from meshfold.ir.flow import Buffer
from meshfold.ir.storage import ROWS, Storage
from meshfold.ir.walks import RunWalk, TileWalk, Walk, is_aligned
from meshfold.machine.machine import Machine

_STEPS_PER_RUN = 12
"""To clip it, check it and find its row of the tensor."""
_OPERATIONS_PER_STEP = 2
"""Of an index, which need no load or store."""
_STEPS_PER_BAND = 16
"""The same for its first run, and to clip it to the block's rows."""
_STEPS_PER_PIECE = 6
"""To find how far both ends are contiguous, and whether they are aligned."""
_STEPS_PER_PIECE_OF_STRIP = 2
"""To find its faces in both tiles, with its share of finding the strip."""
_STEPS_PER_STAGED_PIECE = 8
"""To list it, and to come back to it once it has landed."""
_STEPS_PER_LOOKUP = 8
"""With its share of the wait for a line of the table."""
_STEPS_TO_COPY, _STEPS_TO_CONVERT, _STEPS_TO_COMBINE = 1, 2, 8
_FILL_BYTES = 512
"""A slot is filled by reading a pattern this long again and again."""
_WRITE_ALIGNMENT, _WORD_BYTES = 16, 4
_SPARSEST_BYTES = 64
"""Elements that lie further apart are asked for one by one."""


class WalkPrice(NamedTuple):
    """In cycles. For a walk by tiles, each tile is a run. For one by bands, each band is."""

    per_run: float
    per_lane: float
    per_filled_lane: float
    """For each lane of the slot, valid or not."""
    contiguous: int
    """How many of the tensor's elements one request can span."""
    lanes_per_request: int
    is_staged: bool
    """Whether the elements pass through the staging buffer, so that the mover must wait for them."""


def requests_to_fill(lanes: int, dtype: DType) -> int:
    return -(-dtype.nbytes(lanes) // _FILL_BYTES)


def requests_for_piece(dtype: DType) -> int:
    """Of a strip. A block float's exponents lie apart from its magnitudes."""
    return 2 if isinstance(dtype, BlockFloat) else 1


def joins_strips(walk: RunWalk, storage: Storage, tile: tuple[int, int]) -> bool:
    """Whether two strips that make whole tiles in the slot may do so in the tensor too. Those then move whole."""
    assert walk.bands and walk.strip
    return walk.strip.piece == tile[1] and walk.bands.step == walk.strip.rows * storage.matrices[2]


def price_walk(
    machine: Machine, mover: str, access: Access, walk: Walk, storage: Storage, page: int, slot: Buffer, is_store: bool
) -> WalkPrice:
    """`page` is the elements of one page."""
    pricing = _WalkPricing(machine, mover, access, storage, page, slot, is_store)
    if isinstance(walk, TileWalk):
        return pricing.by_tiles()
    if walk.strip:
        return pricing.by_strips(walk)
    return pricing.by_bands(walk) if walk.bands else pricing.by_runs(walk)


class _WalkPricing:
    def __init__(
        self, machine: Machine, mover: str, access: Access, storage: Storage, page: int, slot: Buffer, is_store: bool
    ) -> None:
        self.machine, self.access, self.storage, self.slot, self.is_store = machine, access, storage, slot, is_store
        self.step, self.costs = machine.core.datapath.scalar_cycles, machine.core.movers[mover]
        self.alignment, self.face = machine.memory(machine.leaf).alignment, machine.tile[1] // 2
        row = storage.shape[-1] if storage.format == ROWS else 0
        self.contiguous = max(1, page // max(1, row)) * row if storage.format == ROWS else self.face
        self.converts = slot.dtype is not storage.dtype
        self.copying = _STEPS_TO_COMBINE if access.combine else _STEPS_TO_CONVERT if self.converts else _STEPS_TO_COPY
        self.looking_up = _STEPS_PER_LOOKUP * len(access.tables)

    def by_tiles(self) -> WalkPrice:
        lanes = self.machine.tile[0] * self.machine.tile[1]
        return WalkPrice(
            per_run=self.looking_up * self.step,
            per_lane=self.copying * self.step if self.converts else 0,
            per_filled_lane=0,
            contiguous=lanes,
            lanes_per_request=lanes,
            is_staged=self.converts,
        )

    def by_strips(self, walk: RunWalk) -> WalkPrice:
        assert walk.strip
        lanes, steps = walk.strip.rows * walk.strip.piece, _STEPS_PER_PIECE_OF_STRIP
        exponent_bytes = lanes // EXPONENT_GROUP
        has_exponents = isinstance(self.storage.dtype, BlockFloat)
        is_staged = has_exponents and exponent_bytes % self.alignment != 0 and not self.is_store
        if is_staged:
            steps += _STEPS_PER_STAGED_PIECE + exponent_bytes // _WORD_BYTES * _STEPS_TO_COPY
        return WalkPrice(
            per_run=self._per_band(walk),
            per_lane=steps * self.step / lanes,
            per_filled_lane=0,
            contiguous=lanes,
            lanes_per_request=lanes,
            is_staged=is_staged,
        )

    def by_bands(self, walk: RunWalk) -> WalkPrice:
        assert walk.bands
        per_page = _STEPS_PER_PIECE * self.step + self.costs.address_cycles
        pages_per_lane = min(1 / walk.period, max(1, walk.bands.step / walk.period) / self.contiguous)
        return WalkPrice(
            per_run=self._per_band(walk) + per_page,
            per_lane=per_page * pages_per_lane,
            per_filled_lane=0,
            contiguous=self.contiguous,
            lanes_per_request=min(walk.period, self.contiguous),
            is_staged=False,
        )

    def by_runs(self, walk: RunWalk) -> WalkPrice:
        is_dense = walk.step == 1 or (
            not self.is_store and abs(walk.step) * self.storage.dtype.bits <= 8 * _SPARSEST_BYTES
        )
        longest = min(walk.period // walk.repeat, self.contiguous // max(1, abs(walk.step)))
        lanes_per_request, is_staged = max(1, longest) if is_dense else 1, self._is_staged(walk)

        # A slot in tiles cuts the pieces again, at its own faces.
        ends_at_faces = is_aligned(walk, self.storage.matrices[2], self.face) if self.slot.format != ROWS else False
        cuts = 0.0 if self.slot.format == ROWS else max(0, 1 / self.face - ends_at_faces / lanes_per_request)
        request = self.costs.address_cycles + (self.costs.write_cycles if self.is_store else self.costs.read_cycles)
        per_piece = (_STEPS_PER_PIECE + is_staged * _STEPS_PER_STAGED_PIECE) * self.step
        per_lane = per_piece / lanes_per_request + cuts * (per_piece + request) + is_staged * self.copying * self.step
        indexing = _steps_for(walk.offset, walk.first, walk.stop, walk.valid)
        per_run = (_STEPS_PER_RUN + self.looking_up + indexing) * self.step
        if (
            walk.repeat > 1
        ):  # Its elements land side by side. A second pass over its runs spreads them, a word at a time.
            lanes_per_store = 2 if self.slot.dtype.bits == 16 and walk.repeat % 2 == 0 else 1
            per_run, per_lane = 2 * per_run, per_lane / walk.repeat + _STEPS_TO_COPY * self.step / lanes_per_store
            lanes_per_request *= walk.repeat

        fills = not self.is_store and self.access.valid != TRUE
        return WalkPrice(
            per_run=per_run,
            per_lane=per_lane,
            per_filled_lane=self.costs.read_cycles * self.slot.dtype.bytes_per_element / _FILL_BYTES if fills else 0,
            contiguous=self.contiguous,
            lanes_per_request=lanes_per_request,
            is_staged=is_staged,
        )

    def _per_band(self, walk: RunWalk) -> float:
        bands = walk.bands
        assert bands
        return (_STEPS_PER_BAND + _steps_for(bands.offset, bands.first, bands.stop, bands.valid)) * self.step

    def _is_staged(self, walk: RunWalk) -> bool:
        storage, alignment = self.storage, _WRITE_ALIGNMENT if self.is_store else self.alignment
        if storage.format != ROWS and storage.dtype.nbytes(self.face) < alignment:
            return True  # Every other row of a face is not aligned.
        lanes = max(1, alignment * 8 // storage.dtype.bits)
        keeps_alignment = walk.repeat == 1 and is_aligned(walk, storage.matrices[2], lanes)
        return self.converts or bool(self.access.combine) or walk.step != 1 or not keeps_alignment


def _steps_for(*indices: Expr) -> float:
    return sum(index.operations for index in indices) / _OPERATIONS_PER_STEP
