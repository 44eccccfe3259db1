"""The plain records that a Program's operations hold: its tensors, buffers, slots, peers and engines."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from meshfold.dtypes import DType
from meshfold.ir.access import UNIT
from meshfold.ir.expr import ZERO, Expr
from meshfold.ir.storage import TILES, Storage


@dataclass(frozen=True)
class Options:
    """The user's choices of precision, as the Program runs with them."""

    fidelity: str = ""
    accumulate: str = "f32"
    exp: str = "accurate"


@dataclass(frozen=True)
class PlacedTensor:
    """Where a tensor lives. Its last two dimensions are cut into pages, dealt out to banks in turn."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    level: str
    """The level whose memories hold it."""
    page: tuple[int, ...]
    """A page's rows and columns."""
    pitch: int
    """How far the deal advances from one row of pages to the next."""
    storage: Storage | None = None
    """What the pages are of, unless that is the tiles of this very shape and type."""
    lengths: tuple[Expr, ...] = ()
    """Its shape in a call, if that varies."""

    @property
    def pages_across(self) -> int:
        return -(-self.stored.matrices[2] // self.page[1])

    @property
    def stored(self) -> Storage:
        return self.storage or Storage(self.shape, self.dtype, lengths=self.lengths)


@dataclass(frozen=True)
class Buffer:
    """Room for `slots` blocks in the memory of each instance of `level`.

    A queue is used as a ring: writers reserve and push slots, readers wait for and pop them. Each
    engine has its own place in the ring, so a slot is ready when all the writers have pushed it and
    free when all the readers have popped it.
    """

    name: str
    layout: tuple[str, ...]
    dtype: DType
    queue: bool = False
    level: str = ""
    shape: tuple[int, ...] = ()
    slots: int = 1
    address: int = -1
    format: str = TILES
    """On a core with a packer, a block in rows must be tilised before the units can use it."""
    shard: str = ""
    """The tensor whose shard its slots are. A transfer between the two moves nothing."""
    over: str = ""
    """The buffer whose bytes it shares, as the two are never needed at once. A queue shares its ring too."""

    @property
    def base(self) -> str:
        return self.over or self.name

    @property
    def slot_bytes(self) -> int:
        return self.dtype.nbytes(math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.layout if axis != UNIT)


def overlays(buffers: Iterable[Buffer]) -> dict[str, list[Buffer]]:
    """The buffers that lie in each place, by the name of the one that the others are over."""
    found: dict[str, list[Buffer]] = {}
    for buffer in buffers:
        found.setdefault(buffer.base, []).append(buffer)
    return found


@dataclass(frozen=True)
class Semaphore:
    """A counter, starting at 0, in each instance of `level`."""

    name: str
    level: str


@dataclass(frozen=True)
class Slot:
    """A block in a buffer. In a queue, `offset` counts from the `front` or from the `back`."""

    buffer: str
    end: str = ""
    offset: Expr = ZERO


class Extent(NamedTuple):
    """The lanes of one axis that an operation covers. With `size` 0 the operation does nothing."""

    axis: str
    origin: Expr
    size: Expr


Span = tuple[Extent, ...]


def substituted(span: Span, values: Mapping[str, Expr]) -> Span:
    return tuple(Extent(axis, origin.substitute(values), size.substitute(values)) for axis, origin, size in span)


@dataclass(frozen=True)
class Peers:
    """A lattice of positions in the array of `level`, less one's own. Other coordinates stay the same."""

    level: str
    x: Expr
    y: Expr
    columns: int = 1
    rows: int = 1
    x_step: int = 1
    y_step: int = 1

    @property
    def are_many(self) -> bool:
        """Whether what goes to them is a multicast."""
        return self.columns * self.rows > 1


@dataclass(frozen=True)
class Engine:
    """An engine of every instance of `level` for which `active` holds."""

    level: str
    name: str
    active: Expr
    network: Expr = ZERO
    """Which of an array's networks it uses, by position in the machine file."""
    datapaths: int = 1
    """How many datapaths divide each block that it computes."""
    places: tuple[tuple[int, int], ...] = ()
    """Where in the array each active instance stands, in row order, if not at the position that it goes by."""
    awaits: int = 0
    """Where Programs run side by side, how many engines of the others must wake it before it starts."""
    wakes: tuple[tuple[int, int], ...] = ()
    """The places of the cores that it wakes, once all that it writes has landed."""
