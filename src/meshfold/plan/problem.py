"""A kernel on a machine: the names that a Plan's decisions are keyed by, and their fixed facts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from meshfold.dtypes import EXPONENT_GROUP, Array, BlockFloat, DType, Tensor, as_dtype, f32
from meshfold.errors import Error, unknown
from meshfold.forking import cached_property
from meshfold.ir import tile
from meshfold.ir.access import UNIT, Access
from meshfold.ir.expr import Expr, expr
from meshfold.ir.flow import Options
from meshfold.ir.functions import COMBINES, FUNCTIONS
from meshfold.ir.layout import Layouts
from meshfold.ir.tile import Kernel
from meshfold.machine.machine import Machine
from meshfold.machine.schema import for_type
from meshfold.plan.plan import Placement

ACCESS_NAME = "access_name"
"""The attribute that carries an access's name through the rewrites of a kernel."""


@dataclass(frozen=True)
class NamedAccess:
    """A store, or all the equal loads that lie within loops over the same axes."""

    name: str
    access: Access
    is_store: bool
    loops: tuple[str, ...]
    sites: tuple[tile.LoadOp | tile.StoreOp, ...]
    is_ordered: bool = False
    """Whether it must happen just where it is written, after the stores to its tensor that come before."""


@dataclass(frozen=True, eq=False)
class Problem:
    kernel: Kernel
    machine: Machine
    options: Options
    integers: Mapping[str, Array] = field(default_factory=dict)
    """The kernel's tables, if they are known. Without them, times are for the worst case."""
    taken: int = 0
    """The bytes of each core's scratchpad that hold the tensors of other launches."""

    @staticmethod
    def of(kernel: Kernel, machine: Machine, options: Options | None = None) -> "Problem":
        """Checks the options against the machine, and fills in its default fidelity."""
        options, matrix = options or Options(), machine.matrix
        _check_functions(machine)
        by_lowercase = {name.lower(): name for name in matrix.fidelities}
        if options.fidelity and options.fidelity.lower() not in by_lowercase:
            raise unknown("fidelity", options.fidelity, matrix.fidelities, machine.name)
        accumulate = as_dtype(options.accumulate).name
        if accumulate not in machine.core.datapath.accumulators:
            raise unknown("accumulator", accumulate, machine.core.datapath.accumulators, machine.name)
        if options.exp not in ("accurate", "fast"):
            raise unknown("exponential", options.exp, ("accurate", "fast"))
        for name, tensor in kernel.tensors.items():
            if isinstance(tensor.dtype, BlockFloat) and machine.tile[1] % EXPONENT_GROUP:
                raise Error(
                    f"{name} is {tensor.dtype}, whose exponents are shared along {EXPONENT_GROUP} columns of a tile, "
                    f"and {machine.name}'s tiles have {machine.tile[1]}. Use fp8 or bf16."
                )
        multiplied = [tile.dtype_of(side) for dot in tile.find(kernel, tile.DotOp) for side in dot.operands[:2]]
        dtypes = multiplied or [tensor.dtype for tensor in kernel.tensors.values()]
        needed = max((for_type(matrix.default_fidelity, dtype) for dtype in dtypes), key=matrix.passes)
        fidelity = by_lowercase.get(options.fidelity.lower(), needed)
        return Problem(kernel, machine, replace(options, fidelity=fidelity, accumulate=accumulate))

    @cached_property
    def extents(self) -> dict[str, int]:
        return self.kernel.extents

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return self.kernel.tensors

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """The axes that are cut into blocks."""
        return (*self.kernel.grid, *self.kernel.loop_axes)

    @cached_property
    def levels(self) -> tuple[str, ...]:
        """The levels that a Plan decides for."""
        return self.machine.names[1:]

    @cached_property
    def accesses(self) -> dict[str, NamedAccess]:
        groups: dict[tuple[str, bool, tuple[str, ...]], list[tile.LoadOp | tile.StoreOp]] = {}
        ordered = self.kernel.signature.data.ordered
        for number, op in enumerate(self.kernel.accesses):
            loops = tuple(loop.axis.data for loop in tile.loops_around(op))
            is_store = isinstance(op, tile.StoreOp)
            key = str(number) if is_store or op.access.data.tensor in ordered else repr(op.access.data)
            groups.setdefault((key, is_store, loops), []).append(op)
        named: dict[str, NamedAccess] = {}
        for (_, is_store, loops), sites in groups.items():
            access = sites[0].access.data
            name, number = access.tensor, 1
            while name in named or (number > 1 and name in self.tensors):
                number += 1
                name = f"{access.tensor}_{number}"
            named[name] = NamedAccess(name, access, is_store, loops, tuple(sites), access.tensor in ordered)
        return named

    @cached_property
    def granules(self) -> dict[str, int]:
        """What each axis's blocks are a multiple of: whole tiles, steps of the matrix unit, and transfers."""
        layouts = Layouts(self.kernel)
        granules = dict.fromkeys([*self.extents, UNIT], 1)
        for axes, edge in zip(layouts.tiled_axes(), self.machine.tile, strict=True):
            for axis in axes:
                granules[axis] = math.lcm(granules[axis], edge)
        for dot in tile.find(self.kernel, tile.DotOp):
            rows, depth, columns = layouts.dot_axes(dot)
            for axis, step in zip((rows, columns, depth), self.machine.matrix.shape, strict=True):
                granules[axis] = math.lcm(granules[axis], step)
        transfer = math.lcm(
            *(self.machine.memory(level).transfer_bytes for level in (self.machine.home, *self.machine.staged))
        )
        for named in self.accesses.values():
            axis, bits = named.access.layout[-1], self.tensors[named.access.tensor].dtype.bits
            granules[axis] = math.lcm(granules[axis], max(1, transfer * 8 // max(bits, 8)))
        return {name: axis.block or granules[name] for name, axis in self.kernel.axes.items()}

    @cached_property
    def stops(self) -> dict[str, Expr]:
        """For the axes of loops that may end early, where the first such loop does."""
        loops = reversed(list(tile.find(self.kernel, tile.ForOp)))
        return {f.axis.data: f.stop.data for f in loops if f.stop.data != expr(self.extents[f.axis.data])}

    @cached_property
    def splittable(self) -> dict[str, tile.ForOp]:
        """The loops whose blocks may be spread over cores, by axis."""
        return self.kernel.splittable_loops

    def merges_by_sum(self, axis: str) -> bool:
        """Whether a network that adds can merge the partial results of a split loop."""
        block = self.splittable[axis].combine.block
        count = len(block.args) // 2
        return all(
            isinstance(op := value.owner, tile.MapOp)
            and op.function.data == "add"
            and set(op.arguments) == set(block.args[position::count])
            for position, value in enumerate(tile.yielded(block))
        )

    def held_as(self, dtype: DType) -> DType:
        """The type in which an intermediate value is kept."""
        return as_dtype(self.options.accumulate) if dtype is f32 else dtype

    def padded_shape(self, tensor: str) -> tuple[int, int, int]:
        """A tensor as a stack of matrices of whole tiles: how many, their rows and their columns."""
        *stack, rows, columns = (1, 1, *self.tensors[tensor].shape)
        height, width = self.machine.tile
        return math.prod(stack), -(-rows // height) * height, -(-columns // width) * width

    def default_placement(self, tensor: str) -> Placement:
        """Interleaved over the home memory's banks: a tile to a page, or with flat tiles a piece of a row."""
        memory, page = self.machine.memory(self.machine.home), self.machine.tile
        if page[0] == 1:
            tiles = int(memory.page_bytes / self.tensors[tensor].dtype.bytes_per_element) // page[1]
            page = (1, max(1, tiles) * page[1])
        return Placement(memory.name, page, -(-self.padded_shape(tensor)[2] // page[1]))

    def level_of(self, placement: Placement) -> str:
        machine = self.machine
        holders = {machine.memory(level).name: level for level in (machine.leaf, machine.home)}
        if placement.memory not in holders:
            raise unknown("memory for a tensor", placement.memory, holders)
        return holders[placement.memory]

    def bytes_per_bank(self, tensor: str, placement: Placement) -> int:
        """The room that a tensor takes in each bank or scratchpad that it is dealt over."""
        stack, rows, columns = self.padded_shape(tensor)
        height, width = placement.page
        if placement.pitch < (across := -(-columns // width)):
            raise Error(f"tensors.{tensor}.pitch is {placement.pitch}, but a row has {across} pages. Raise it.")
        pages = (stack * -(-rows // height) - 1) * placement.pitch + across
        page_bytes = self.tensors[tensor].dtype.nbytes(height * width)
        return -(-pages // self.machine.banks(self.level_of(placement))) * page_bytes


def _check_functions(machine: Machine) -> None:
    """A machine file's costs are by function, and one that is misspelt would silently cost the default."""
    for key, given, known in (
        ("vector.cycles", machine.vector.cycles, (*FUNCTIONS, "default", "exp_fast", "fill", "index")),
        ("matrix.elementwise", machine.matrix.elementwise, FUNCTIONS),
        ("matrix.reductions", machine.matrix.reductions, COMBINES),
    ):
        for name in sorted(given.keys() - known):
            raise unknown("function", name, known, f"{machine.name}: {machine.leaf}.{key}")
