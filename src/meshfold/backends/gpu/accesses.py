"""Loads and stores, as pointers and masks."""

from collections.abc import Iterator

from meshfold.backends.code import enclosed
from meshfold.backends.coverage import checked_indices
from meshfold.backends.gpu.compute import Computer
from meshfold.backends.gpu.values import constant
from meshfold.dtypes import f16, f32, i32, i64
from meshfold.errors import Error
from meshfold.ir import flow, tile
from meshfold.ir.attributes import ExprAttr
from meshfold.ir.expr import FALSE, TRUE, Call, Expr, expr, linear, var
from meshfold.ir.ranges import bounds
from meshfold.plan.native import flat_offset
from meshfold.plan.problem import Problem

_BARRIER = "tl.debug_barrier()  # Other threads of this program touch the same elements."
_ATOMIC = {"add": (f32, f16, i32, i64), "max": (f32, i32, i64), "min": (f32, i32, i64)}
_MOST_LANES = 2**20
"""Of any of Triton's tensors. Lanes past an axis count up to a block further."""


class Accessor:
    def __init__(self, computer: Computer) -> None:
        self.computer, self.code, self.problem = computer, computer.code, computer.code.problem
        self.loaded = {named.access.tensor for named in self.problem.accesses.values() if not named.is_store}
        self.ordered = self.problem.kernel.signature.data.ordered
        self.asserts = False

    def _address(self, op: flow.SiteOp) -> tuple[str, str]:
        """The pointers of an access, and the argument for its mask if it needs one."""
        code, access = self.code, op.access.data
        dimensions, offset = self.computer.held(op.subject.data).dimensions, flat_offset(self.problem, access)
        pointers = f"{code.pointer(access.tensor)} + {enclosed(code.over(offset, dimensions))}"
        if not offset.variables.issuperset(dimensions):
            pointers += f" + tl.zeros({code.shape(dimensions)}, tl.int32)"
        mask = code.known(access.valid & code.inside(dimensions))
        for index, size, complaint in checked_indices(self.problem, access):
            within = (index >= 0) & (index < size)
            code.line(f'require({code.over(within | ~mask, dimensions)}, "{complaint}")')
            mask &= within
            self.asserts = True
        if mask == TRUE:
            return pointers, ""
        return pointers, f", mask={'False' if mask == FALSE else code.over(mask, dimensions)}"

    def load(self, op: flow.LoadOp) -> None:
        access, target = op.access.data, self.computer.held(op.subject.data)
        pointers, mask = self._address(op)
        fill = constant(access.fill if access.valid != TRUE else 0, target.dtype).text
        if access.tensor in self.ordered:
            self.code.line(_BARRIER)
        masking = f"{mask}, other={fill}" if mask else ""
        self.code.line(f"{target.text} = tl.load({pointers}{masking})")

    def store(self, op: flow.StoreOp) -> None:
        code, access, value = self.code, op.access.data, self.computer.held(op.subject.data)
        pointers, mask = self._address(op)
        if access.tensor in self.loaded or access.tensor in self.ordered:
            code.line(_BARRIER)
        if access.combine:
            code.line(f'tl.atomic_{access.combine}({pointers}, {value.text}{mask}, sem="relaxed")')
        else:
            code.line(f"tl.store({pointers}, {value.text}{mask})")


def lacking_atomics(kernel: tile.Kernel) -> Iterator[Error]:
    for op in tile.find(kernel, tile.StoreOp):
        access = op.access.data
        dtype = kernel.tensors[access.tensor].dtype
        if access.combine and dtype not in _ATOMIC[access.combine]:
            lack = f"the Triton back end has no atomic {access.combine} of {dtype}"
            yield tile.refuse(op, f"{lack}. Make {access.tensor} f32 or i32.")


def is_wide(problem: Problem) -> bool:
    """Whether 32 bits are too few for some index."""
    held = [each.data for op in problem.kernel.walk() for each in op.properties.values() if isinstance(each, ExprAttr)]
    for op in problem.kernel.accesses:
        held += [flat_offset(problem, op.access.data), op.access.data.valid]
    plain_values = [part for value in (*held, *map(var, problem.extents)) for part in _without_lookups(value)]
    return any(_reach(value, problem) >= 2**31 - _MOST_LANES for value in plain_values)


def _without_lookups(value: Expr) -> list[Expr]:
    """The parts that may be computed in 32 bits. A lookup has 64."""
    offsets = [lookup.args[0] for lookup in value.lookups]
    return [whole.with_lookups(lambda table, offset: expr(1)) for whole in (value, *offsets)]


def _reach(value: Expr, problem: Problem) -> int:
    """The greatest magnitude on the way to a value."""
    terms = sum(max(map(abs, bounds(linear([term]), problem.extents))) for term in value.terms)
    inner = (_reach(arg, problem) for atom, _ in value.terms if isinstance(atom, Call) for arg in atom.args)
    return max(terms + abs(value.const), *inner, 0)
