"""The decisions, as immutable data. `docs/plans.md` explains each."""

import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, with_config

from meshfold.support import documents
from meshfold.support.documents import parse_sides

DEEPEST = 64
"""The most blocks that a queue may hold."""


class MeshDimension(NamedTuple):
    """One dimension of a logical grid of instances, and the axis that is spread along it."""

    axis: str
    size: int

    def __str__(self) -> str:
        return f"{self.axis}:{self.size}"


def _words(value: Any) -> Any:
    return re.findall(r"[^\s,]+", value) if isinstance(value, str) else value


def _numbers(value: Any) -> Any:
    words = _words(str(value)) if isinstance(value, int | str) else value
    if not isinstance(words, list):
        return words
    return [int(word) if str(word).isdecimal() else word for word in words]


def _dimensions(value: Any) -> Any:
    words = _words(value)
    if not isinstance(words, list | tuple):
        raise ValueError("expected axes and counts, such as 'm:8 n:8'")
    dimensions = [word.split(":") if isinstance(word, str) else word for word in words]
    if any(not isinstance(d, list | tuple) or len(d) != 2 or not str(d[1]).isdecimal() for d in dimensions):
        raise ValueError("expected axes and counts, such as 'm:8 n:8'")
    return [(axis, int(size)) for axis, size in dimensions]


def _none_if_blank(value: Any) -> Any:
    return None if str(value).lower() in ("", "none", "null") else value


def _as_places(places: Any) -> str:
    return " ".join(f"{x}x{y}" for x, y in places)


_spaced = PlainSerializer(lambda items: " ".join(map(str, items)))
_strict = with_config(ConfigDict(extra="forbid"))

Positive = Annotated[int, Field(gt=0, le=2**31)]
Order = Annotated[tuple[str, ...], BeforeValidator(_words), _spaced]
Fold = Annotated[tuple[MeshDimension, ...], BeforeValidator(_dimensions), _spaced]
Mode = Literal["separate", "multicast", "forward"]
Share = Annotated[tuple[Mode, ...], BeforeValidator(_words), Field(min_length=1), _spaced]
Natural = Annotated[int, Field(ge=0, le=2**31)]
_crossed = PlainSerializer(lambda sides: f"{sides[0]}x{sides[1]}")
Corner = Annotated[tuple[Natural, Natural], BeforeValidator(parse_sides), _crossed]
Sides = Annotated[tuple[Positive, Positive], BeforeValidator(parse_sides), _crossed]
Places = Annotated[tuple[Corner, ...], BeforeValidator(_words), PlainSerializer(_as_places)]
Fetcher = Literal["first", "last", "diagonal", "antidiagonal", "turn", "owner"]
Along = Literal["x", "y"]
Pack = Literal["always", "never", "once"]
Deal = Literal["blocked", "cyclic", "snake"]
Combine = Literal["chain", "tree", "network"]


@_strict
@dataclass(frozen=True)
class Move:
    """How one access's blocks reach, or leave, one level's memory."""

    mover: str
    depth: Annotated[int, Field(gt=0, le=DEEPEST)] = 2
    hold: str = ""
    """The loop across which blocks stay in memory once loaded."""
    share: Share = ("separate",)
    """For each dimension of the fold that the access does not depend on; the last entry repeats."""
    fetcher: Fetcher = "first"
    ahead: bool = False
    """Whether the next block is read while this one is being shared, or is still on its way."""
    pack: Pack = "always"
    """Whether a processor copies each block, uses it where it lies, or copies all of them ahead of time."""
    behind: bool = False
    """Whether a block is written only during the next wave, so that its mover can load for that one first."""

    @property
    def is_shared(self) -> bool:
        return self.share != ("separate",)


@_strict
@dataclass(frozen=True)
class LevelPlan:
    blocks: dict[str, Positive]
    order: Order
    """The grid's axes, outermost wave loop first."""
    fold: Fold = ()
    """The logical grid, slowest dimension first."""
    along: Along = "x"
    """The direction in which consecutive instances of the logical grid lie."""
    width: Positive = 1
    """How many lie in a line before the next line begins."""
    deal: Deal = "blocked"
    combine: Combine = "tree"
    swap_from: Annotated[Corner | None, BeforeValidator(_none_if_blank)] = None
    """From this column and row on, each mover uses the next network instead of its own."""
    registers: Annotated[Sides | None, BeforeValidator(_none_if_blank)] = None
    """The rows and columns of a product's result that are kept in registers: in rows and vectors, or in tiles."""
    moves: dict[str, Move] = field(default_factory=dict)
    datapaths: Positive = 1
    """How many of a core's datapaths divide each block between them."""
    at: Places = ()
    """Where in the array each instance of the logical grid stands, if not in its lines."""

    @property
    def used(self) -> int:
        return math.prod(dimension.size for dimension in self.fold)

    def spread(self, axis: str) -> int:
        return math.prod(dimension.size for dimension in self.fold if dimension.axis == axis)

    def common_decisions(self) -> tuple[object, ...]:
        """All but the blocks and the moves. A new field is among them without being named."""
        return tuple(value for name, value in vars(self).items() if name not in ("blocks", "moves"))


@_strict
@dataclass(frozen=True)
class Placement:
    memory: str
    page: Sides
    pitch: Positive
    format: Literal["tiles", "rows"] | None = None
    """Plans of release 0.1 have none. Their tensors are in tiles, and in the shapes that their kernels see."""


@_strict
@dataclass(frozen=True)
class MeshPlan:
    """How a Module is shared between chips. Whatever is left out is whole on every chip."""

    splits: dict[str, str] = field(default_factory=dict)
    """By a launch's number before any merging: the axis that each dimension of the mesh splits."""
    tensors: dict[str, str] = field(default_factory=dict)
    """For inputs and outputs, the dimension that each cuts."""
    stages: Positive = 1
    """Of a pipeline along one dimension of the mesh. The launches are then counted as it has them."""
    microbatches: Positive = 1


@_strict
@dataclass(frozen=True)
class Plan:
    kernel: str
    levels: dict[str, LevelPlan]
    tensors: dict[str, Placement]
    merges: Annotated[tuple[Positive, ...], BeforeValidator(_numbers), _spaced] = ()
    """The later launches of a model that it carries out too, each counted from its own before any merging."""
    parts: Positive = 1
    """Of a model's batch, each of which goes through all the launches before the next."""
    beside: Natural = 0
    """It starts with the launch so many before it, on other cores."""
    mesh: MeshPlan | None = None
    """Where tensors are placed by chip, the first launch's plan has this for them all."""
    kind: str = ""
    """Of the cores that it runs on, if the machine has several."""

    def as_table(self) -> Any:
        absent = {key for key in ("mesh", "kind") if not getattr(self, key)}
        return documents.adapter(Plan).dump_python(self, mode="json", exclude=absent)

    def dotted_keys(self) -> dict[str, Any]:
        return dict(documents.flatten(self.as_table()))

    def __str__(self) -> str:
        return "\n".join(f"{key} = {value}" for key, value in self.dotted_keys().items())
