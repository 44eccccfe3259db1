"""A kernel on a machine: the names that a Plan's decisions are keyed by, and their fixed facts."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from xdsl.ir import Block

from meshfold.dtypes import EXPONENT_GROUP, Array, BlockFloat, DType, Tensor, as_dtype, bf16, f16, f32, fp8
from meshfold.errors import Error, unknown
from meshfold.ir import tile
from meshfold.ir.access import UNIT, Access
from meshfold.ir.divisions import reduce_divisions
from meshfold.ir.expansion import expand_functions
from meshfold.ir.expr import Expr, expr
from meshfold.ir.flow import Options
from meshfold.ir.functions import COMBINES, FUNCTIONS, GELUS
from meshfold.ir.layout import Layouts
from meshfold.ir.ranges import at_worst
from meshfold.ir.storage import ROWS, Storage
from meshfold.ir.text import text_of
from meshfold.ir.tile import Kernel
from meshfold.machine.machine import Machine
from meshfold.machine.schema import for_type
from meshfold.plan.plan import Placement
from meshfold.plan.transfers import Transfers, aligned_elements
from meshfold.plan.units import Units
from meshfold.support.forking import cached_property

ACCESS_NAME = "access_name"
"""The attribute that carries an access's name through the rewrites of a kernel."""
_MOST_APART = 4
"""Like accesses that are each searched alone. A norm's or an attention's are no more."""


@dataclass(frozen=True)
class NamedAccess:
    """A store, or all the equal loads that lie within loops over the same axes. It has one queue at each level."""

    name: str
    access: Access
    is_store: bool
    loops: tuple[str, ...]
    sites: tuple[tile.LoadOp | tile.StoreOp, ...]
    is_ordered: bool = False
    """Whether it must happen just where it is written, after the stores to its tensor that come before."""
    is_pooled: bool = False
    """Whether each site's block is copied out at once, as other loads need the slot. `access` is the first site's."""

    @property
    def stays_in_place(self) -> bool:
        """Whether each site has a transfer of its own, which is neither hoisted, held nor shared."""
        return self.is_ordered or self.is_pooled


class Pooling(Enum):
    """Which accesses take turns in a queue, for want of buffers."""

    NONE = auto()
    LIKE = auto()
    """Loads of one tensor, along the same axes."""
    ALL = auto()
    """Also any others whose blocks are of one size."""


class Neighbours(NamedTuple):
    """What passes between one launch and those that run beside it, by its movers' names."""

    awaits: Mapping[str, int]
    wakes: Mapping[str, tuple[tuple[int, int], ...]]


@dataclass(frozen=True, eq=False)
class Problem:
    kernel: Kernel
    machine: Machine
    options: Options
    integers: Mapping[str, Array] = field(default_factory=dict)
    """The kernel's tables, if they are known. Without them, times are for the worst case."""
    foreign_bytes: int = 0
    """Of each memory of the machine's holder, those that the Module's memory plan keeps for other launches' tensors."""
    pooling: Pooling = Pooling.NONE
    given_storage: Mapping[str, Storage] = field(default_factory=dict)
    """For the tensors of which the Module's memory plan says how they lie."""
    legalizes: bool = True
    """Whether a core with a packer is held to what its movers and units can do. Portable C has no such limits."""
    neighbours: Neighbours | None = None
    """If it shares the chip with other launches."""
    objective: str = "time"
    """What its plan is to have least of: `time`, `energy`, or `edp`, which is their product."""

    def __reduce__(self) -> tuple[Any, ...]:
        """What is derived points into the kernel, and is derived again."""
        return Problem, tuple(getattr(self, each.name) for each in fields(self))

    def fingerprint(self) -> str:
        """Equal for problems that have the same plans."""
        texts = {"kernel": text_of(self.kernel), "machine": self.machine.fingerprint()}
        return repr({each.name: texts.get(each.name) or getattr(self, each.name) for each in fields(self)})

    def for_backend(self, instructions: Collection[str], legalizes: bool) -> "Problem":
        """With no function that a back end lacks, if the table has an expansion of it."""
        kernel = expand_functions(self.kernel, instructions)
        if self.transfers.are_walked and not legalizes:
            return replace(self, kernel=kernel, legalizes=False)
        return self if kernel is self.kernel else replace(self, kernel=kernel)

    @staticmethod
    def of(
        kernel: Kernel, machine: Machine, options: Options | None = None, instructions: Collection[str] = FUNCTIONS
    ) -> "Problem":
        """Checks the options against the machine, fills in its default fidelity, and rewrites the kernel's arithmetic.

        Divisions are made cheaper, and functions are expanded unless they are among the back end's `instructions`.
        """
        _check_functions(machine)
        options = _completed(options or Options(), kernel, machine)
        _check_block_floats(kernel, machine)
        fast_forms = machine.vector.cycles.keys() if options.exp == "fast" else ()
        if "exp_fast" in fast_forms:  # exp2 has no fast form of its own.
            instructions = set(instructions) - {"exp2"}
        if "gelu_fast" not in fast_forms:  # An accurate one is no quicker than its expansion.
            instructions = set(instructions) - set(GELUS)
        return Problem(expand_functions(reduce_divisions(kernel), instructions), machine, options)

    @property
    def pools_loads(self) -> bool:
        return self.pooling is not Pooling.NONE

    @cached_property
    def units(self) -> Units:
        return Units(self.machine, self.options)

    @cached_property
    def transfers(self) -> Transfers:
        return Transfers(self.kernel, self.machine, self.options, self.granules, self.given_storage, self.legalizes)

    @cached_property
    def extents(self) -> dict[str, int]:
        return self.kernel.extents

    @cached_property
    def lengths(self) -> dict[str, Expr]:
        return self.kernel.lengths

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return self.kernel.tensors

    @cached_property
    def loop_axes(self) -> tuple[str, ...]:
        return self.kernel.loop_axes

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """The axes that are cut into blocks."""
        return (*self.kernel.grid, *self.loop_axes)

    @cached_property
    def levels(self) -> tuple[str, ...]:
        """The levels that a Plan decides for."""
        return self.machine.names[1:]

    @cached_property
    def accesses(self) -> dict[str, NamedAccess]:
        """Each is named for its tensor: `x`, then `x_2` and so on."""
        groups: dict[tuple[str, bool, tuple[str, ...]], list[tile.LoadOp | tile.StoreOp]] = {}
        ordered = self.kernel.signature.data.ordered
        for number, op in enumerate(self.kernel.accesses):
            loops = tuple(loop.axis.data for loop in tile.loops_around(op))
            is_store = isinstance(op, tile.StoreOp)
            access = op.access.data
            if is_store or access.tensor in ordered:
                key = str(number)
            elif self.pools_loads:
                key = repr((access.tensor, access.layout))
            else:
                key = repr(access)
            groups.setdefault((key, is_store, loops), []).append(op)
        named: dict[str, NamedAccess] = {}
        for (_, is_store, loops), sites in groups.items():
            access = sites[0].access.data
            name, number = access.tensor, 1
            while name in named or (number > 1 and name in self.tensors):
                number += 1
                name = f"{access.tensor}_{number}"
            are_unequal = len({repr(site.access.data) for site in sites}) > 1
            is_pooled = are_unequal or (self.pooling is Pooling.ALL and not is_store)
            named[name] = NamedAccess(name, access, is_store, loops, tuple(sites), access.tensor in ordered, is_pooled)
        return named

    def accesses_of(self, tensor: str) -> list[NamedAccess]:
        """A table that is only looked up has none."""
        return [each for each in self.accesses.values() if each.access.tensor == tensor]

    @cached_property
    def kin(self) -> dict[str, tuple[str, ...]]:
        """The accesses that the search decides for, each with those that follow it, itself first.

        Many like accesses, as in a long concatenation, change together. Apart, they would take quadratic time.
        """
        classes: dict[object, list[str]] = {}
        for name, named in self.accesses.items():
            likeness = named.access.layout, named.loops, named.is_store, named.stays_in_place, len(named.sites)
            classes.setdefault((*likeness, self.tensors[named.access.tensor].dtype), []).append(name)
        leaders = {names[0]: tuple(names) for names in classes.values() if len(names) > _MOST_APART}
        followers = {name for names in leaders.values() for name in names[1:]}
        return {name: leaders.get(name, (name,)) for name in self.accesses if name not in followers}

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
        ends = ((loop.axis.data, loop.stop.data) for loop in loops)
        return {axis: stop for axis, stop in ends if stop != expr(self.extents[axis])}

    @cached_property
    def worst_stops(self) -> dict[str, Expr]:
        """Those that end early whatever their tables hold."""
        worst = {axis: at_worst(stop, self.extents) for axis, stop in self.stops.items()}
        return {axis: stop for axis, stop in worst.items() if stop.variables or not self.stops[axis].lookups}

    @cached_property
    def clipped(self) -> set[str]:
        """The axes of loops whose last block is computed only up to the tile in which the loop ends."""
        if not self.transfers.are_walked:
            return set()
        loops = list(tile.find(self.kernel, tile.ForOp))
        counts = Counter(loop.axis.data for loop in loops)

        def can_clip(loop: tile.ForOp) -> bool:
            axis = loop.axis.data
            has_known_end = axis in self.stops and not loop.stop.data.lookups
            has_free_block = not self.kernel.axes[axis].block
            return has_known_end and has_free_block and counts[axis] == 1 and not any(tile.find(loop, tile.StoreOp))

        return {loop.axis.data for loop in loops if can_clip(loop)}

    @cached_property
    def splittable(self) -> dict[str, list[tile.ForOp]]:
        """The loops whose blocks may be spread over cores, by axis."""
        found = self.kernel.splittable_loops
        return {axis: loops for axis, loops in found.items() if len(loops) == 1 or self.machine.spreads_merges}

    def merges_by_sum(self, axis: str) -> bool:
        """Whether a network that adds can merge the partial results of a split loop."""
        return all(_only_adds(block) for loop in self.splittable[axis] for block in loop.combine.blocks)

    def held_as(self, dtype: DType) -> DType:
        """The type in which an intermediate value is kept."""
        if self.transfers.are_walked and dtype is fp8:
            return bf16
        is_accumulated = dtype is f32 or (self.transfers.are_walked and dtype is f16)
        return as_dtype(self.options.accumulate) if is_accumulated else dtype

    def padded_shape(self, tensor: str) -> tuple[int, int, int]:
        """A tensor as it lies, a stack of matrices of whole tiles or rows: how many, their rows and their columns."""
        storage = self.transfers.storage[tensor]
        stack, rows, columns = storage.matrices
        height, width = self.machine.tile
        if storage.format == ROWS:  # Each starts where a read can.
            height, width = 1, aligned_elements(self.machine, storage.dtype)
        return stack, -(-rows // height) * height, -(-columns // width) * width

    def may_shard_rows(self, tensor: str) -> bool:
        """Whether several of its rows can be one page, with no padding between them."""
        storage = self.transfers.storage[tensor]
        return not storage.lengths and storage.matrices == self.padded_shape(tensor) and storage.matrices[0] == 1

    def default_placement(self, tensor: str) -> Placement:
        """Interleaved over the home memory's banks: a tile or a row to a page, or with flat tiles a piece of a row."""
        memory, page = self.machine.memory(self.machine.home), self.machine.tile
        if self.transfers.storage[tensor].format == ROWS:
            return Placement(memory.name, (1, self.padded_shape(tensor)[2]), 1, "rows")
        if page[0] == 1:
            tiles = int(memory.page_bytes / self.tensors[tensor].dtype.bytes_per_element) // page[1]
            page = (1, max(1, tiles) * page[1])
        return Placement(memory.name, page, -(-self.padded_shape(tensor)[2] // page[1]), "tiles")

    @property
    def default_placements(self) -> dict[str, Placement]:
        return {name: self.default_placement(name) for name in self.tensors}

    def level_of(self, placement: Placement) -> str:
        machine = self.machine
        holders = {
            machine.memory(level).name: level for level in (machine.leaf, machine.holder or machine.leaf, machine.home)
        }
        if placement.memory not in holders:
            raise unknown("memory for a tensor", placement.memory, holders)
        return holders[placement.memory]

    def path(self, placement: Placement | None) -> tuple[str, ...]:
        """The staged levels that a tensor's blocks pass through, outermost first."""
        staged = self.machine.staged
        is_within_first = placement and len(staged) > 1 and self.level_of(placement) == staged[0]
        return staged[1:] if is_within_first else staged

    def bytes_per_instance(self, tensor: str, placement: Placement) -> int:
        level = self.level_of(placement)
        return self.bytes_per_bank(tensor, placement) * self.machine.banks(level) // self.machine.instances(level)

    def bytes_per_bank(self, tensor: str, placement: Placement) -> int:
        """The room that a tensor takes in each bank or scratchpad that it is dealt over."""
        stack, rows, columns = self.padded_shape(tensor)
        height, width = placement.page
        across = -(-columns // width)
        if placement.pitch < across:
            raise Error(f"tensors.{tensor}.pitch is {placement.pitch}, but a row has {across} pages. Raise it.")
        pages = (stack * -(-rows // height) - 1) * placement.pitch + across
        page_bytes = self.transfers.storage[tensor].dtype.nbytes(height * width)
        return -(-pages // self.machine.banks(self.level_of(placement))) * page_bytes


def _only_adds(combine: Block) -> bool:
    """Whether each result is the sum of its two partial results. The arguments are one core's, then the other's."""
    results = tile.yielded(combine)
    for position, result in enumerate(results):
        op, partials = result.owner, combine.args[position :: len(results)]
        if not (isinstance(op, tile.MapOp) and op.function.data == "add" and set(op.arguments) == set(partials)):
            return False
    return True


def _completed(options: Options, kernel: Kernel, machine: Machine) -> Options:
    """Spelled as the machine file has them. The default fidelity is the highest that any product's operand needs."""
    matrix = machine.matrix
    by_lowercase = {name.lower(): name for name in matrix.fidelities}
    if options.fidelity and options.fidelity.lower() not in by_lowercase:
        raise unknown("fidelity", options.fidelity, matrix.fidelities, machine.name)
    accumulate = as_dtype(options.accumulate).name
    if accumulate not in machine.core.datapath.accumulators:
        raise unknown("accumulator", accumulate, machine.core.datapath.accumulators, machine.name)
    if options.exp not in ("accurate", "fast"):
        raise unknown("exponential", options.exp, ("accurate", "fast"))
    multiplied = [tile.dtype_of(side) for dot in tile.find(kernel, tile.DotOp) for side in (dot.lhs, dot.rhs)]
    dtypes = multiplied or [tensor.dtype for tensor in kernel.tensors.values()]
    needed = max((for_type(matrix.default_fidelity, dtype) for dtype in dtypes), key=matrix.passes)
    return replace(options, fidelity=by_lowercase.get(options.fidelity.lower(), needed), accumulate=accumulate)


def _check_block_floats(kernel: Kernel, machine: Machine) -> None:
    for name, tensor in kernel.tensors.items():
        if isinstance(tensor.dtype, BlockFloat) and machine.tile[1] % EXPONENT_GROUP:
            raise Error(
                f"{name} is {tensor.dtype}, whose exponents are shared along {EXPONENT_GROUP} columns of a tile, "
                f"and {machine.name}'s tiles have {machine.tile[1]}. Use fp8 or bf16."
            )


def _check_functions(machine: Machine) -> None:
    """A machine file's costs are by function, and one that is misspelt would silently go unused."""
    vector, matrix = machine.vector, machine.matrix
    tables: list[tuple[str, Iterable[str], Collection[str]]] = [
        ("vector.cycles", vector.cycles, (*FUNCTIONS, "default", "exp_fast", "gelu_fast", "fill", "index")),
        ("vector.f32_cycles", vector.f32_cycles, (*FUNCTIONS, "exp_fast")),
        ("vector.from_packer", vector.from_packer, (*FUNCTIONS, "relu", "scale")),
        ("vector.by_faces", vector.by_faces, FUNCTIONS),
        ("vector.immediates", vector.immediates or (), FUNCTIONS),
        ("matrix.elementwise", matrix.elementwise, FUNCTIONS),
        ("matrix.reductions", matrix.reductions, COMBINES),
        ("matrix.column_reductions", matrix.column_reductions, COMBINES),
    ]
    for key, given, known in tables:
        misspelt = set(given).difference(known)
        if misspelt:
            raise unknown("function", min(misspelt), known, f"{machine.name}: {machine.leaf}.{key}")
