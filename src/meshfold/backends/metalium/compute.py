"""The compute kernel: groups as rounds of DST, and masks.

The unpacker, the matrix unit and the packer run this code as three threads. Scratch buffers are
circular buffers that are never pushed, so that their tiles keep their indices, and a fence holds the
unpacker back until the packer has written what it is about to read.
"""

from collections.abc import Mapping, Set
from contextlib import ExitStack
from pathlib import PureWindowsPath

from xdsl.ir import Operation

from meshfold.backends.metalium import lanes
from meshfold.backends.metalium.configuration import UNKNOWN, Configuration, Setting, Settings
from meshfold.backends.metalium.engine import EngineWriter
from meshfold.backends.metalium.registers import Place, Step, Tree
from meshfold.backends.metalium.resources import (
    CONSTANTS,
    FENCE,
    Resources,
    slot_tiles,
    tile_count,
    tile_index,
    tile_shape,
)
from meshfold.backends.names import plain
from meshfold.dtypes import BlockFloat
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.attributes import place_of
from meshfold.ir.expr import FALSE, Expr, all_of, expr, minimum, var
from meshfold.ir.flow import Slot
from meshfold.ir.ranges import bounds
from meshfold.lowering.subblocks import best_subblock

_DST_TILES = {"f32": 4, "bf16": 8}
"""In the half of DST that one round has."""


class ComputeWriter(EngineWriter):
    def __init__(self, engine: flow.EngineOp, resources: Resources) -> None:
        super().__init__(engine, resources)
        self.options = resources.program.options.data
        self.includes += [f"api/compute/{name}.h" for name in ("common", "compute_kernel_hw_startup")]
        self.trees = {op: Tree(op, self) for op in tile.find(engine, flow.ComputeOp)}
        masks = tile.find(engine, flow.MaskOp)
        self.line_masks = [op for op in masks if lanes.excesses(op, self.buffers[op.slot.data.buffer])]
        self.draws_lines = bool(self.line_masks) or any(tile.find(engine, tile.IndexOp))
        self.includes.append("meshfold_lines.h" if self.draws_lines else "meshfold_compute.h")
        self.accumulates = any(op.pack.accumulate.data != FALSE for op in self.trees)
        self.configuration = Configuration(self.code)
        self.unfenced: set[str] = set()
        """The buffers that the packer may still be writing."""
        self.cursors = {name for op in engine.walk() for name in self._cursors_for(op)}

    def body(self) -> None:
        for name in sorted(self.cursors):
            self.declarations[self.code.name(f"{name}.slot")] = f"int32_t {self.code.name(f'{name}.slot')} = 0;"
            self.code.extents[f"{name}.slot"] = self.buffers[name].slots
        if self.trees:
            self._start()
        super().body()
        if self.accumulates:
            self.configuration.set({"accumulate": Setting("0", "pack_reconfig_l1_acc(0);")})

    def _start(self) -> None:
        reduces = any(tile.find(self.engine, tile.ReduceOp))
        constants = 3 if self.draws_lines else 2 if reduces else int(CONSTANTS in self.resources.circular)
        target = CONSTANTS if constants else next(iter(self.trees.values())).target.name
        sources = next((step.sources for tree in self.trees.values() for step in tree.steps if step.sources), (target,))
        first, second = sources[0], sources[-1]
        if any(tile.find(self.engine, tile.DotOp)):
            self.code.line(
                f"compute_kernel_hw_startup<SrcOrder::Reverse>({self.cb(second)}, {self.cb(first)}, {self.cb(target)});"
            )
        else:
            self.code.line(f"compute_kernel_hw_startup({self.cb(first)}, {self.cb(second)}, {self.cb(target)});")
        formats = {"srca": first, "srcb": second, "packer": target}
        self.configuration.known = {part: self._format(name) for part, name in formats.items()}
        if constants:
            self.code.line(f"write_constants<{constants}>({self.cb(CONSTANTS)}, {self.cb(FENCE)});")

    def statement(self, op: Operation) -> None:
        match op:
            case flow.ComputeOp():
                self._group(self.trees[op])
            case flow.MaskOp():
                lanes.mask(op, self)
            case flow.PadOp():
                lanes.pad(op, self)
            case flow.ForOp() | flow.IfOp():
                self._scope(op)
            case _:
                super().statement(op)
        if isinstance(op, flow.PushOp | flow.PopOp) and op.subject.data in self.cursors:
            cursor = var(f"{op.subject.data}.slot")
            following = (cursor + op.count.data) % self.buffers[op.subject.data].slots
            self.code.line(f"{self.code.text(cursor)} = {self.code.text(following)};")

    def unpack_index(self, slot: Slot, position: Mapping[str, Expr]) -> Expr:
        """Counts from the unpacker's pointer, which follows the front of an input and stays put otherwise."""
        buffer = self.buffers[slot.buffer]
        cursor = var(f"{slot.buffer}.slot") if slot.buffer in self.cursors else expr(0)
        place = (cursor + slot.offset) % buffer.slots if slot.buffer in self.cursors else slot.offset
        return (place - cursor if slot.end == "front" else place) * slot_tiles(buffer) + tile_index(buffer, position)

    def _cursors_for(self, op: Operation) -> list[str]:
        """The queues whose place in the ring `op` needs to know."""
        if not isinstance(op, flow.UnpackOp | flow.MaskOp | flow.PadOp):
            return []
        slot = op.slot.data
        slots = self.buffers[slot.buffer].slots
        if slot.end == "back":
            return [slot.buffer] if slots > 1 else []
        extents, parent = dict(self.code.extents), op.parent_op()
        while parent:
            if isinstance(parent, flow.ForOp):
                extents[parent.variable.data] = bounds(parent.count.data, self.code.extents)[1]
            parent = parent.parent_op()
        stride = self.stride(slot.buffer, flow.PopOp)
        wraps = slot.offset != FALSE and stride < slots and bounds(slot.offset, extents)[1] >= stride
        return [slot.buffer] if wraps else []

    def _scope(self, op: flow.ForOp | flow.IfOp) -> None:
        if isinstance(op, flow.ForOp):
            trees = [self.trees[group] for group in tile.find(op, flow.ComputeOp)]
            masked = {mask.slot.data.buffer for mask in self.line_masks if op.is_ancestor(mask)}
            wanted = [self._packer(tree.target.name, tree.op.pack.accumulate.data) for tree in trees]
            wanted += [self._unit(step, tree) for tree in trees for step in tree.steps]
            self.configuration.before_loop([UNKNOWN] if masked else wanted)
            self.unfenced |= masked | {tree.target.name for tree in trees}
        unfenced = set(self.unfenced)
        with self.configuration.perhaps():
            super().statement(op)
        self.unfenced |= unfenced

    def _group(self, tree: Tree) -> None:
        op, code, target = tree.op, self.code, tree.target
        accumulate = op.pack.accumulate.data
        if op.pack.slot.data.end == "front" or op.pack.slot.data.offset != FALSE:
            raise tile.refuse(op, f"Metalium packs only into the next slot of a queue, unlike {target.name}.")
        if accumulate != FALSE and isinstance(target.dtype, BlockFloat):
            raise tile.refuse(op, f"the packer cannot accumulate in {target.dtype}. Accumulate in f32 or bf16.")
        if isinstance(self.resources.program.buffers[target.name].dtype, BlockFloat) and target.layout[-1] == UNIT:
            raise tile.refuse(op, f"a single column of {target.dtype} would share exponents with padding. Use bf16.")
        code.line(plain(f"// {target.name}, from {PureWindowsPath(place_of(op)).name}"))
        self.prepare_to_pack(target.name, {each.slot.data.buffer for each in tile.find(op, flow.UnpackOp)}, accumulate)
        self.configuration.before_loop([self._unit(step, tree) for step in tree.steps])
        with self.configuration.perhaps(), code.block():
            self._rounds(tree)

    def _rounds(self, tree: Tree) -> None:
        op, code, target = tree.op, self.code, tree.target
        (height, width), (rows, columns) = self._subblock(tree), tree.plane
        holders = dict.fromkeys(target.axes, target)
        if op.contraction:
            summed = op.contraction.operands[0].owner
            assert isinstance(summed, flow.UnpackOp)
            holders |= dict.fromkeys(op.contraction.over.data, self.buffers[summed.slot.data.buffer])
        sizes = {axis: tile_count(buffer, axis, op.span.data) for axis, buffer in holders.items()}
        counts = {UNIT: expr(1)} | {axis: code.let(f"{axis}.count", size) for axis, size in sizes.items()}
        doubtful = [axis for axis in sizes if axis not in target.axes and bounds(sizes[axis], code.extents)[0] < 1]
        with ExitStack() as loops:
            loops.enter_context(code.when(all_of(counts[axis] > 0 for axis in doubtful)))
            strides = {rows: height, columns: width}
            corner = {
                axis: loops.enter_context(code.loop(f"{axis}.at", counts[axis], strides.get(axis, 1)))
                for axis in target.axes
            }
            # A subblock that divides the buffer is computed whole, even past the span.
            shape = [
                code.let(f"{axis}.now", minimum(size, counts[axis] - corner[axis])) if room % size else expr(size)
                for axis, size, room in zip(tree.plane, (height, width), tile_shape(target)[-2:], strict=True)
            ]
            spelled = {"height": code.text(shape[0]), "width": code.text(shape[1])}

            def each_tile(stack: ExitStack, whole: bool = False) -> Place:
                down, across = (
                    stack.enter_context(code.loop(name, 1 if whole else size))
                    for name, size in zip(("sub.row", "sub.column"), shape, strict=True)
                )
                moved = {axis: corner[axis] + by for axis, by in ((rows, down), (columns, across)) if axis != UNIT}
                return Place(corner | moved, lambda bank: code.text(down * shape[1] + across + bank * height * width))

            code.line("tile_regs_acquire();")
            for step in tree.steps:
                unit = self._unit(step, tree)
                self.configuration.set(unit | {"unit": unit["unit"]._replace(call=step.init.format(**spelled))})
                with ExitStack() as inner:
                    place = each_tile(inner, step.covers_subblock)
                    depth = {axis: inner.enter_context(code.loop(f"{axis}.at", counts[axis])) for axis in step.over}
                    code.line(step.call(Place({**place.position, **depth}, place.register)).format(**spelled))
                code.line(*filter(None, [step.uninit]))
            code.line("tile_regs_commit();", "tile_regs_wait();")
            with ExitStack() as inner:
                place = each_tile(inner)
                index = code.text(tile_index(target, place.position))
                code.line(f"pack_tile<true>({place.register(0)}, {self.cb(target.name)}, {index});")
            code.line("tile_regs_release();")

    def _subblock(self, tree: Tree) -> tuple[int, int]:
        """The Program's, unless the order of the steps takes more banks than it allowed for."""
        limit, (height, width) = _DST_TILES[self.options.accumulate], tree.op.subblock.data
        room = limit // len(tree.used)
        if not room:
            raise tile.refuse(
                tree.op, f"this expression needs {len(tree.used)} tiles of DST, which holds {limit}. Split it in two."
            )
        return (height, width) if height * width <= room else best_subblock(*tile_shape(tree.target)[-2:], room)

    def prepare_to_pack(self, target: str, reading: Set[str], accumulate: Expr = FALSE) -> None:
        if self.unfenced & reading:
            self.code.line(f"wait_for_packer({self.cb(FENCE)});")
            self.unfenced.clear()
        self.unfenced.add(target)
        self.configuration.set(self._packer(target, accumulate))

    def _packer(self, target: str, accumulate: Expr) -> Settings:
        settings = {"packer": Setting(self._format(target), f"pack_reconfig_data_format({self.cb(target)});")}
        if self.accumulates:
            known = str(accumulate) if accumulate.is_const else ""
            settings["accumulate"] = Setting(known, f"pack_reconfig_l1_acc({self.code.text(accumulate)});")
        return settings

    def _unit(self, step: Step, tree: Tree) -> Settings:
        settings = {
            part: Setting(self._format(name), f"reconfig_data_format_{part}({self.cb(name)});")
            for part, name in zip(("srca", "srcb"), step.sources, strict=False)
        }
        height, width = self._subblock(tree)
        rows, columns = tile_shape(tree.target)[-2:]
        varies = step.covers_subblock and (rows % height or columns % width)
        init = step.init.format(height=height, width=width)
        return settings | {"unit": Setting("" if varies or step.uninit else init, init)}

    def _format(self, name: str) -> str:
        self.cb(name)
        return self.resources.circular[name].dtype.name
