"""Makes one launch of two.

    y = a @ b;  z = y @ c       =>      z = (a @ b) @ c, with each block of y computed where it is needed
    q = x @ u;  k = x @ v       =>      for k: { load x;  q += x @ u;  k += x @ v }

The earlier kernel's axes and tensors are renamed to the later one's, and its body is moved into that. Loops over one
axis that need nothing of each other then become one loop.
"""

import string
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import combinations, count

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.dtypes import BlockFloat, bf16
from meshfold.errors import verifying
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import NamesAttr, like
from meshfold.ir.expr import TRUE, Expr, lookup, var
from meshfold.ir.module import Launch
from meshfold.ir.simplify import infer_combines, retype, simplify_block
from meshfold.ir.storage import flat_offset
from meshfold.ir.tile import Kernel, Signature, SignatureAttr, axes_of, detach_all, dtype_of
from meshfold.ir.verify import verify_kernel

Names = dict[str, str]
"""The later kernel's, by the earlier one's."""


def merged(first: Launch, second: Launch, passed: str = "") -> Launch | None:
    """`passed` is a variable that only `second` reads. Without one, they must have the same axes."""
    if not _is_plain(first) or not _is_plain(second):
        return None
    tensors = _tensor_names(first, second, passed)
    common = _axes_of_chain(first, second, passed) if passed else _axes_of_siblings(first.kernel, second.kernel)
    if tensors is None or common is None:
        return None

    earlier, kernel = first.kernel.clone(), second.kernel.clone()
    site = _loads_of(kernel, second, passed)[0] if passed else kernel.body.block.first_op
    assert site
    axes = _with_other_axes(common, first.kernel, second.kernel, shares_loops=site.parent is kernel.body.block)
    _rename(earlier, axes, tensors)
    body = detach_all(earlier.body.block.ops)
    Rewriter.insert_op(body, InsertPoint.before(site))
    if isinstance(site, tile.LoadOp) and passed:
        _forward(next(op for op in body if _stores_to(op, site.access.data.tensor)), site)

    bound = {tensors[own]: name for own, name in first.bound.items()} | dict(second.bound)
    bound = {own: name for own, name in bound.items() if name != passed}
    kernel.title = StringAttr(f"{first.kernel.title.data}+{second.kernel.title.data}")
    kernel.signature = SignatureAttr(_signature(first.kernel, second.kernel, axes, tensors, bound))
    _fuse_loops(kernel.body.block)
    simplify_block(kernel.body.block)
    infer_combines(kernel)
    with verifying("merging"):
        verify_kernel(kernel)
    return replace(second, kernel=kernel, bound=bound)


def _is_plain(launch: Launch) -> bool:
    """Whether its blocks may be computed in any place and order, and any number of times."""
    kernel = launch.kernel
    if launch.variants or launch.views or launch.when != TRUE:
        return False
    runs_to_ends = all(map(kernel.runs_to_its_end, tile.find(kernel, tile.ForOp)))
    reads_an_output = any(op.access.data.tensor in kernel.outputs for op in tile.find(kernel, tile.LoadOp))
    is_atomic = any(op.access.data.combine for op in tile.find(kernel, tile.StoreOp))
    fixes_blocks = any(axis.block for axis in kernel.axes.values())
    binds_each_once = len(set(launch.bound.values())) == len(launch.bound)
    return runs_to_ends and binds_each_once and not (reads_an_output or is_atomic or fixes_blocks)


def _tensor_names(first: Launch, second: Launch, passed: str) -> Names | None:
    """None if they see a variable in different shapes."""
    theirs, names = {name: own for own, name in second.bound.items()}, Names()
    for own, name in first.bound.items():
        if name in theirs and name != passed and first.kernel.tensors[own] != second.kernel.tensors[theirs[name]]:
            return None
        names[own] = theirs.get(name) or _unused(own, {*second.bound, *names.values()})
    return names


def _unused(name: str, taken: Collection[str]) -> str:
    if name not in taken:
        return name
    numbered = (f"{name.rstrip(string.digits)}{number}" for number in count(1))
    return next(each for each in numbered if each not in taken)


def _loads_of(kernel: Kernel, launch: Launch, variable: str) -> list[tile.LoadOp]:
    return [op for op in tile.find(kernel, tile.LoadOp) if launch.bound[op.access.data.tensor] == variable]


def _stores_to(op: Operation, tensor: str) -> bool:
    return isinstance(op, tile.StoreOp) and op.access.data.tensor == tensor


def _axes_of_chain(first: Launch, second: Launch, passed: str) -> Names | None:
    """If the one load of `passed` takes the very blocks that the one store writes."""
    producer, consumer = first.kernel, second.kernel
    stores, loads = list(tile.find(producer, tile.StoreOp)), _loads_of(consumer, second, passed)
    if len(stores) != 1 or len(loads) != 1 or stores[0].parent is not producer.body.block:
        return None
    written, read = stores[0].access.data, loads[0].access.data
    is_looked_up = any(second.bound[table] == passed for table in consumer.tables)
    if is_looked_up or {written.valid, read.valid} != {TRUE} or written.axes != set(producer.grid):
        return None
    if len(written.layout) != len(read.layout):
        return None

    names = dict(zip(written.layout, read.layout, strict=True))
    names = {own: theirs for own, theirs in names.items() if own in producer.axes and theirs in consumer.axes}
    if any(producer.axes[own]._replace(name=theirs) != consumer.axes[theirs] for own, theirs in names.items()):
        return None
    offset = flat_offset(written.index, producer.tensors[written.tensor].sizes)
    is_same = _renamed(offset, names, {}) == flat_offset(read.index, consumer.tensors[read.tensor].sizes)
    return names if is_same and names.keys() == written.axes and not offset.lookups else None


def _axes_of_siblings(one: Kernel, other: Kernel) -> Names | None:
    return {axis: axis for axis in one.axes} if one.grid == other.grid and one.axes == other.axes else None


def _with_other_axes(common: Names, earlier: Kernel, later: Kernel, shares_loops: bool) -> Names:
    """A loop's axis keeps its name if the later kernel has the same loop, so that the two can be fused."""
    names = dict(common)
    for name, axis in earlier.axes.items():
        if name in names:
            continue
        is_like_loop = name in earlier.loop_axes and name in later.loop_axes and later.axes[name] == axis
        is_shared = shares_loops and is_like_loop and name not in names.values()
        names[name] = name if is_shared else _unused(name, {*later.axes, *names.values()})
    return names


def _renamed(value: Expr, axes: Names, tensors: Names) -> Expr:
    value = value.substitute({own: var(name) for own, name in axes.items()})
    return value.with_lookups(lambda table, offset: lookup(tensors.get(table, table), offset))


def _renamed_access(access: Access, axes: Names, tensors: Names) -> Access:
    return replace(
        access, tensor=tensors[access.tensor], repeats=_mapped(access.repeats, axes), plane=_mapped(access.plane, axes)
    )


def _mapped(names: Iterable[str], axes: Names) -> tuple[str, ...]:
    return tuple(axes.get(name, name) for name in names)


def _rename(kernel: Kernel, axes: Names, tensors: Names) -> None:
    tile.rewrite(kernel, lambda x: _renamed(x, axes, tensors), lambda x: _renamed_access(x, axes, tensors))
    tile.replace_held(kernel, NamesAttr, lambda names: tuple(sorted(_mapped(names, axes))))
    for op in tile.walk(kernel.body.block):
        values: list[SSAValue] = list(op.results)
        if isinstance(op, tile.CarryingOp):
            op.axis = StringAttr(axes[op.axis.data])
            values += [argument for block in op.blocks for argument in block.args]
        for value in values:
            retype(value, frozenset(_mapped(axes_of(value), axes)), dtype_of(value))


def _forward(store: Operation, load: tile.LoadOp) -> None:
    """The value is rounded as it would have been. No buffer in between holds a block float."""
    dtype = dtype_of(load.result)
    held = tile.MapOp("copy", store.operands, bf16 if isinstance(dtype, BlockFloat) else dtype, axes_of(load.result))
    Rewriter.replace_op(load, like(load, held))
    Rewriter.erase_op(store)


def _signature(earlier: Kernel, later: Kernel, axes: Names, tensors: Names, bound: Mapping[str, str]) -> Signature:
    one, other = earlier.signature.data, later.signature.data
    parameters = {tensors[each.name]: each._replace(name=tensors[each.name]) for each in one.tensors}
    parameters |= {each.name: each for each in other.tensors}
    added = (axis._replace(name=axes[axis.name]) for axis in one.axes if axes[axis.name] not in later.axes)
    padded = (name for name in (*_mapped(one.padded, tensors), *other.padded) if name in bound)
    return Signature(tuple(map(parameters.__getitem__, bound)), (*other.axes, *added), other.grid, padded=tuple(padded))


def _fuse_loops(body: Block) -> None:
    for one, other in combinations([op for op in body.ops if isinstance(op, tile.ForOp)], 2):
        if not one.parent or not other.parent:
            continue  # It has been fused already.
        if one.axis == other.axis and one.initial and other.initial:
            followers = _followers(one, until=other)
            if other not in followers:
                _fuse(one, other, followers)


def _followers(loop: tile.ForOp, until: Operation) -> list[Operation]:
    """The operations after it that need its results."""
    needed: set[SSAValue] = set(loop.results)
    found, op = [], loop.next_op
    while op and op is not until.next_op:
        if any(operand in needed for inner in op.walk() for operand in inner.operands):
            needed.update(op.results)
            found.append(op)
        op = op.next_op
    return found


def _fuse(one: tile.ForOp, other: tile.ForOp, followers: list[Operation]) -> None:
    carried = [*one.block.args, *other.block.args]
    block = Block(arg_types=[value.type for value in carried])
    for old, new in zip(carried, block.args, strict=True):
        old.replace_all_uses_with(new)
    for loop in (one, other):
        block.add_ops(detach_all(op for op in loop.block.ops if not isinstance(op, tile.YieldOp)))
    block.add_op(tile.YieldOp([*tile.yielded(one.block), *tile.yielded(other.block)]))
    fused = like(other, tile.ForOp(other.axis.data, other.stop.data, [*one.initial, *other.initial], block))
    Rewriter.insert_op([fused, *detach_all(followers)], InsertPoint.before(other))
    Rewriter.replace_op(one, [], fused.results[: len(one.results)])
    Rewriter.replace_op(other, [], fused.results[len(one.results) :])
