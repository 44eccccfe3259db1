"""The tables of a machine file. `docs/machines.md` explains each key."""

import math
import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from meshfold.dtypes import DTYPES, DType
from meshfold.errors import unknown
from meshfold.support.documents import parse_sides

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
LEAST_RATE = 1e-3
MAX_SIDE = 1024
MAX_BANKS = 1 << 17
"""Room for one at each core of the largest machine, and more along its edges."""
MAX_PARTS = 64
"""Of a level's networks, and of its movers. The search tries each for every operand."""


def parse_size(value: Any) -> Any:
    """Text such as `1.5 MiB` as bytes. Anything else is left for its field to check."""
    if not isinstance(value, str):
        return value
    parts = re.fullmatch(r"\s*(\d[\d_]{0,30}(?:\.\d*)?)\s*([a-z]*)\s*", value.lower())
    if not parts or parts[2] not in _UNITS:
        raise ValueError("expected a size in bytes, such as 4096 or '1.5 MiB'")
    return round(float(parts[1].replace("_", "")) * _UNITS[parts[2]])


def _has_default(table: dict[str, Any]) -> dict[str, Any]:
    if "default" not in table:
        raise ValueError("needs a 'default' entry")
    return table


def _keyed_by_type(table: dict[str, Any]) -> dict[str, Any]:
    for key in table.keys() - {"default", *DTYPES}:
        raise ValueError(str(unknown("type", key, ["default", *DTYPES])).rstrip("."))
    return _has_default(table)


Entry = TypeVar("Entry")
Bytes = Annotated[int, BeforeValidator(parse_size), Field(ge=0, le=2**50)]
Count = Annotated[int, Field(gt=0, le=2**30)]
Rate = Annotated[float, Field(ge=LEAST_RATE, le=1e9)]
Cycles = Annotated[float, Field(ge=0, le=1e9)]
Energy = Annotated[float, Field(ge=0, le=1e9)]
Coordinate = Annotated[int, Field(ge=0, lt=2 * MAX_SIDE)]
Coordinates = Annotated[tuple[Coordinate, ...], Field(max_length=2 * MAX_SIDE)]
Position = tuple[Coordinate, Coordinate]
Banks = Annotated[tuple[Position, ...], Field(max_length=MAX_BANKS)]
Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]
Shape = Annotated[tuple[Side, Side], BeforeValidator(parse_sides)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")]
Mechanism = Literal[
    "dram", "unicast", "multicast", "reduction", "matrix", "f32-accumulation", "vector", "issue", "lanes", "latency",
    "collectives",
]  # fmt: skip
Efficiency = Annotated[float, Field(ge=1e-6, le=1)]
ByPasses = Rate | Annotated[tuple[Rate, ...], Field(min_length=1)]
"""One figure, or one for each count of the matrix unit's passes."""
ByType = Annotated[dict[str, Entry], AfterValidator(_keyed_by_type)]


def for_type(table: dict[str, Entry], dtype: DType) -> Entry:
    return table.get(dtype.name, table["default"])


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Memory(Table):
    name: Name
    size: Bytes
    reserved: Bytes = 0
    bytes_per_cycle: Rate
    efficiency: Efficiency = 1.0
    latency_cycles: Cycles = 0
    access_cycles: Cycles = 0
    request_cycles: Cycles = 0
    banks: Annotated[Banks, Field(min_length=1)] = ((0, 0),)
    page_bytes: Count = 512
    picojoules_per_byte: Energy = 0
    alignment: Count = 32
    transfer_bytes: Count = 1
    max_buffers: Count = 1024
    max_semaphores: Count = 1024
    keeps_tensors: bool = True
    max_loaded_bytes: Bytes = 0
    max_working_bytes: Bytes = 0

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if self.reserved >= self.size:
            raise ValueError(f"reserved ({self.reserved:,} bytes) must be less than size ({self.size:,})")
        return self

    @property
    def usable(self) -> int:
        return self.size - self.reserved

    @property
    def rate(self) -> float:
        """Sustained bytes a cycle through one bank or port."""
        return self.bytes_per_cycle * self.efficiency


class Array(Table):
    shape: Shape
    columns: Coordinates = ()
    rows: Coordinates = ()
    disabled_columns: Coordinates = ()
    disabled_rows: Coordinates = ()
    routers: Shape | None = None
    gateway: Position = (0, 0)

    @model_validator(mode="after")
    def _has_positions(self) -> Self:
        for what, wanted, found in zip(("columns", "rows"), self.shape, self.positions, strict=True):
            if len(set(found)) < wanted:
                raise ValueError(f"shape needs {wanted} {what}, and {len(set(found))} are enabled; reduce shape")
        return self

    @property
    def positions(self) -> tuple[list[int], list[int]]:
        """The router's x for each column of instances, and its y for each row."""

        def enabled(count: int, listed: tuple[int, ...], disabled: tuple[int, ...]) -> list[int]:
            return [at for at in listed or range(count + len(disabled)) if at not in disabled][:count]

        width, height = self.shape
        return enabled(width, self.columns, self.disabled_columns), enabled(height, self.rows, self.disabled_rows)

    @property
    def count(self) -> int:
        return self.shape[0] * self.shape[1]


class Network(Table):
    topology: Literal["mesh", "torus"] = "mesh"
    direction: Literal["both", "increasing", "decreasing"] = "both"
    order: Literal["xy", "yx"] = "xy"
    bytes_per_cycle: Rate
    hop_cycles: Cycles = 1
    entry_cycles: Cycles = 0
    packet_bytes: Count = 8192
    header_bytes: Bytes = 0
    contention_loss: Annotated[float, Field(ge=0, le=10)] = 0
    reply_loss: Annotated[float, Field(ge=0, le=10)] | None = None
    multicast: Literal["none", "rectangle", "lattice"] = "none"
    multicast_setup_cycles: Cycles = 0
    acknowledge_cycles: Cycles = 0
    multicast_movers: Count = 1024
    reduction: bool = False
    picojoules_per_byte: Energy = 0
    peers: bool = True
    banks: Banks = ()

    def loss(self, is_reply: bool) -> float:
        """Writes keep to one virtual channel, to stay in order. Replies to reads may have several, and block less."""
        return self.reply_loss if is_reply and self.reply_loss is not None else self.contention_loss

    @model_validator(mode="after")
    def _reaches_everywhere(self) -> Self:
        if self.topology == "mesh" and self.direction != "both":
            raise ValueError("a one-way mesh cannot reach every router; set topology = 'torus'")
        return self


class Chips(Table):
    """Says that a level's instances are chips, each of which runs by itself between collectives."""

    memory: Annotated[Bytes, Field(gt=0)]
    reserved: Bytes = 0
    links: Count = 1
    links_used: Count = 1
    packet_bytes: Count = 4096
    start_cycles: Cycles = 0
    step_cycles: Cycles = 0
    fill_bytes: Annotated[float, Field(ge=0, le=1e9)] = 0
    line_gather_efficiency: Efficiency = 1.0
    ring_gather_efficiency: Efficiency = 1.0
    line_sum_efficiency: Efficiency = 1.0
    ring_sum_efficiency: Efficiency = 1.0
    send_bytes_per_cycle: Rate | None = None

    @model_validator(mode="after")
    def _has_links(self) -> Self:
        if self.links_used > self.links:
            raise ValueError(f"links_used ({self.links_used}) must be no more than links ({self.links})")
        return self


class Mover(Table):
    network: str = ""
    direction: Literal["both", "in", "out"] = "both"
    read_cycles: Cycles = 1
    write_cycles: Cycles = 1
    address_cycles: Cycles = 0
    sync_cycles: Cycles = 0
    reads_in_flight: Annotated[int, Field(ge=1, le=2)] = 1


class Datapath(Table):
    count: Annotated[int, Field(gt=0, le=MAX_SIDE)] = 1
    units: tuple[Name, Name, Name] = ("compute", "compute", "compute")
    register_file: Name = "registers"
    tile: Shape = (1, 1)
    blocks: Literal["any", "powers-of-two"] = "any"
    registers: Bytes = 16384
    accumulators: tuple[Literal["f32", "bf16"], ...] = ("f32",)
    unpack_bytes_per_cycle: Rate | None = None
    pack_bytes_per_cycle: Rate | None = None
    accumulate_bytes_per_cycle: Rate | None = None
    reloads_sums: bool = False
    setup_cycles: Cycles = 0
    subblock_cycles: Cycles = 0
    packer: bool | None = None
    fence_cycles: Cycles = 0
    setting_cycles: Cycles = 0
    format_cycles: Cycles = 0
    unpack_cycles: tuple[Cycles, Cycles] = (0, 0)
    copy_cycles: Cycles = 0
    pack_cycles: Cycles = 0
    pack_relu: bool = False
    pack_stall: Annotated[float, Field(ge=0, le=1)] = 0
    tilize_cycles: Cycles = 0
    untilize_cycles: Cycles = 0
    scalar_cycles: Cycles = 8


class Matrix(Table):
    shape: Annotated[tuple[Count, Count, Count], BeforeValidator(parse_sides)]
    cycles: ByType[Rate]
    overhead_cycles: Cycles = 0
    line_stall: Annotated[float, Field(ge=0, le=2)] = 0
    picojoules_per_product: Energy = 0
    operand_bytes_per_cycle: Rate | None = None
    fidelities: dict[str, Count] = {}
    default_fidelity: ByType[str] = {"default": ""}
    elementwise: dict[str, ByPasses] = {}
    reductions: dict[str, ByPasses] = {}
    column_reductions: dict[str, ByPasses] = {}
    row_maximum_tiles: Annotated[int, Field(ge=0)] = 0
    runs_alone: bool = False
    is_unit: bool = True
    """If not, this table says how the vector unit multiplies."""

    @model_validator(mode="after")
    def _names_fidelities(self) -> Self:
        for name in set(self.default_fidelity.values()) - (self.fidelities.keys() or {""}):
            raise ValueError(f"default_fidelity '{name}' must be one of fidelities: {list(self.fidelities)}")
        return self

    def passes(self, fidelity: str) -> int:
        return self.fidelities.get(fidelity, 1)

    @property
    def picojoules_a_cycle(self) -> float:
        return math.prod(self.shape) / self.cycles["default"] * self.picojoules_per_product


class Vector(Table):
    lanes: Count
    picojoules_per_lane: Energy = 0
    cycles: Annotated[dict[str, Cycles], AfterValidator(_has_default)] = {"default": 1}
    f32_cycles: dict[str, Cycles] = {}
    immediates: tuple[str, ...] | None = None
    from_packer: tuple[str, ...] = ()
    by_faces: tuple[str, ...] = ()

    @property
    def picojoules_a_cycle(self) -> float:
        return self.lanes * self.picojoules_per_lane


class Cache(Table):
    name: Name
    size: Annotated[Bytes, Field(gt=0)]
    line_bytes: Count = 64
    ways: Count = 8
    shared_by: Count = 1
    bytes_per_cycle: Rate


class Processor(Table):
    """A core that runs native code. It moves its own data, and can use tensors where they lie."""

    triple: Annotated[str, Field(pattern=r"^[\w.-]+$")]
    model: Annotated[str, Field(pattern=r"^[\w.-]+$")] = "generic"
    features: Annotated[str, Field(pattern=r"^([+-][\w.-]+,?)*$")] = ""
    caches: Annotated[tuple[Cache, ...], Field(min_length=1)]
    tlb_reach: Annotated[Bytes, Field(gt=0)] = 6 << 20
    latency_cycles: Count = 4


class Level(Table):
    memory: Memory | None = None
    array: Array | None = None
    networks: Annotated[dict[Name, Network], Field(max_length=MAX_PARTS)] = {}
    chips: Chips | None = None
    movers: Annotated[dict[Name, Mover], Field(max_length=MAX_PARTS)] = {}
    datapath: Datapath = Datapath()
    matrix: Matrix | None = None
    vector: Vector | None = None
    processor: Processor | None = None


class Kind(Table):
    """Cores that differ from the rest of their array, in its last columns or rows."""

    columns: Annotated[int, Field(ge=0, le=MAX_SIDE)] = 0
    rows: Annotated[int, Field(ge=0, le=MAX_SIDE)] = 0
    core: Level


Figure = Annotated[float, Field(ge=0, le=1e15)]
PositiveFigure = Annotated[float, Field(ge=1e-6, le=1e15)]


class Process(Table):
    """What parts take on one node. `processes/7nm.toml` explains each figure."""

    node: str = ""
    transistors_per_mm2: PositiveFigure
    sram_cell_um2: PositiveFigure
    sram_efficiency: Efficiency
    fill: Efficiency
    multiplier_transistors: Figure
    lane_transistors: Figure
    crossbar_transistors_per_byte: Figure
    router_transistors_per_byte: Figure
    dram_gigabytes_a_second: PositiveFigure
    dram_phy_mm2: Figure
    dram_controller_transistors: Figure
    host_phy_mm2: Figure
    host_controller_transistors: Figure
    static_watts_per_mm2: Figure
    picojoules_per_product: Energy
    picojoules_per_lane: Energy
    sram_picojoules_per_byte: Energy
    dram_picojoules_per_byte: Energy
    hop_picojoules_per_byte: Energy
    wafer_dollars: Figure
    defects_per_mm2: Annotated[float, Field(ge=0, le=1)]
    dram_dollars_per_gigabyte: Figure


class Header(Table):
    format: int = 1
    name: str = ""
    description: str = ""
    clock_ghz: Rate
    start_cycles: Cycles = 0
    gap_cycles: Cycles = 0
    calibrated: tuple[Mechanism, ...] = ()
    errors: dict[Mechanism, tuple[Annotated[float, Field(ge=0)], Annotated[float, Field(ge=0)]]] = {}
    assumed: tuple[str, ...] = ()
    signals: Literal["named", "ordered"] = "named"
    levels: Annotated[tuple[Name, ...], Field(min_length=2, max_length=6)]
    process: Process | None = None
    """The loader always gives one."""
