"""How a compute group runs: its steps, and on a core with a packer the settings that they need."""

from dataclasses import dataclass

from meshfold.dtypes import DType, f32
from meshfold.ir.expr import FALSE, ZERO, Expr

UNPACKER, MATRIX, VECTOR, PACKER, SCALAR = "unpacker", "matrix", "vector", "packer", "scalar"
"""The units. The last is the processor that drives the unpacker. It does all of a group's steps, or none."""

CONSTANTS = "tile constants"
"""A buffer that a core with a packer keeps beside a Program's own: zeros, a reduction's scaler, and a ramp."""


@dataclass(frozen=True)
class Register:
    """It holds one subblock."""

    number: int


@dataclass(frozen=True)
class Tiles:
    """Read from the slot that the group unpacks from this buffer."""

    buffer: str


@dataclass(frozen=True)
class Immediate:
    value: float


Operand = Register | Tiles | Immediate


@dataclass(frozen=True)
class Step:
    """One instruction of one unit, on each tile of a subblock.

    The instruction is an element-wise function, or one of these:

    unpack, transpose   tiles as they lie, or each turned over
    broadcast           tiles whose one row, column or element repeats, as `form` says
    rearrange           elements one by one, where tiles do not map to tiles
    tilize, untilize    a whole block, from rows into tiles or back. It is its group's only step
    fill                an immediate, in every lane
    index               `position`. Its form is `uniform` within a tile, a straight `line`, or any at all
    dot, reduce         the group's contraction. A product adds to its register, if that is among its operands.
                        A reduction `across` tiles leaves each lane where it is, and one by `row` takes a whole
                        row of tiles in one pass

    A function's form is `fast`, `narrow` if it is only as exact as bf16, or `row` or `column` if it leaves out the
    faces of a tile that have no lane of its first row or column. The packer's one function is a maximum with zero.
    """

    instruction: str
    unit: str = ""
    """Empty for a conversion that takes no work, as the registers hold both types alike."""
    result: int = 0
    operands: tuple[Operand, ...] = ()
    form: str = ""
    position: Expr = ZERO
    dtype: DType = f32
    scale: float = 1.0
    """What a fast exponential multiplies its argument by, at no cost."""
    from_packer: bool = False
    """Whether the packer's thread issues it, while the matrix unit works in the other half of the registers."""

    @property
    def buffers(self) -> tuple[str, ...]:
        return tuple(operand.buffer for operand in self.operands if isinstance(operand, Tiles))

    @property
    def is_issued_by_arithmetic(self) -> bool:
        """Whether it takes a call on the thread that drives the matrix unit, and a mode of that thread's."""
        return self.unit not in ("", PACKER) and not self.from_packer

    @property
    def is_relu(self) -> bool:
        return self.instruction == "max" and Immediate(0.0) in self.operands

    @property
    def draws_line(self) -> bool:
        return (self.instruction, self.form) == ("index", "line")

    @property
    def registers(self) -> int:
        """How many it reaches up to. Drawing a line and reducing across tiles take the one after the result too."""
        takes_two = self.draws_line or self.form == "across"
        return self.result + (2 if takes_two else 1)


@dataclass(frozen=True)
class Setting:
    """A change to one part of a core's datapath. The parts are:

    all            the first setting of the two sources and the packer, for three `buffers`
    first, second  the format that a source register of the matrix unit is unpacked from
    packer         the format that is packed to
    accumulate     whether the packer adds to what a slot holds
    relu           whether it packs zero for what is negative
    unit           the mode of the unit that runs the next step
    """

    part: str
    buffers: tuple[str, ...] = ()
    is_on: Expr = FALSE
