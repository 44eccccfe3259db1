"""The compute kernel: groups as rounds of DST, and masks.

The unpacker, the matrix unit and the packer run this code as three threads. Scratch buffers are
circular buffers that are never pushed, so that their tiles keep their indices, and a fence holds the
unpacker back until the packer has written what it is about to read.
"""

from collections.abc import Mapping
from contextlib import ExitStack

from xdsl.ir import Operation

from meshfold.backends.metalium.engine import EngineWriter
from meshfold.backends.metalium.lanes import fill_lanes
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

Settings = dict[str, tuple[str, str]]
"""For each part of the core that is configured: what it is set to, and the call that sets it. In order."""


class ComputeWriter(EngineWriter):
    def __init__(self, engine: flow.EngineOp, resources: Resources) -> None:
        super().__init__(engine, resources)
        self.options = resources.program.options.data
        self.includes += [f"api/compute/{name}.h" for name in ("common", "compute_kernel_hw_startup")]
        self.trees = {op: Tree(op, self) for op in tile.find(engine, flow.ComputeOp)}
        self.includes.append("meshfold_compute.h")
        self.accumulates = any(op.pack.accumulate.data != FALSE for op in self.trees)
        self.state: dict[str, str] = {}
        """What each part is known to be set to."""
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
            self._configure({"accumulate": ("0", "pack_reconfig_l1_acc(0);")})

    def _start(self) -> None:
        target = next(iter(self.trees.values())).target.name
        sources = next((step.sources for tree in self.trees.values() for step in tree.steps if step.sources), (target,))
        first, second = sources[0], sources[-1]
        if any(tile.find(self.engine, tile.DotOp)):
            self.code.line(
                f"compute_kernel_hw_startup<SrcOrder::Reverse>({self.cb(second)}, {self.cb(first)}, {self.cb(target)});"
            )
        else:
            self.code.line(f"compute_kernel_hw_startup({self.cb(first)}, {self.cb(second)}, {self.cb(target)});")
        self.state = {"srca": self._format(first), "srcb": self._format(second), "packer": self._format(target)}
        if CONSTANTS in self.resources.circular:
            self.code.line(f"write_constants({self.cb(CONSTANTS)});")

    def statement(self, op: Operation) -> None:
        match op:
            case flow.ComputeOp():
                self._group(self.trees[op])
            case flow.MaskOp() | flow.PadOp():
                fill_lanes(op, self)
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
        """A loop's configuration goes before it where every pass agrees."""
        if isinstance(op, flow.ForOp):
            trees = [self.trees[group] for group in tile.find(op, flow.ComputeOp)]
            wanted = [self._packer(tree) for tree in trees]
            wanted += [self._unit(step, tree) for tree in trees for step in tree.steps]
            for part in ("srca", "srcb", "packer", "accumulate", "unit"):
                settings = [settings[part] for settings in wanted if part in settings]
                if settings and all(setting[0] and setting[0] == settings[0][0] for setting in settings):
                    self._configure({part: settings[0]})
                elif settings:
                    self._forget(part)
            self.unfenced |= {tree.target.name for tree in trees}
        state, unfenced = dict(self.state), set(self.unfenced)
        super().statement(op)
        self.state = {part: value for part, value in state.items() if self.state.get(part) == value}
        self.unfenced |= unfenced

    def _group(self, tree: Tree) -> None:
        op, code, target = tree.op, self.code, tree.target
        accumulate = op.pack.accumulate.data
        if op.pack.slot.data.end == "front" or op.pack.slot.data.offset != FALSE:
            raise tile.refuse(op, f"Metalium packs only into the next slot of a queue, unlike {target.name}.")
        if accumulate != FALSE and isinstance(target.dtype, BlockFloat):
            raise tile.refuse(op, f"the packer cannot accumulate in {target.dtype}. Accumulate in f32 or bf16.")
        code.line(plain(f"// {target.name}, from {place_of(op).replace(chr(92), '/').rpartition('/')[2]}"))
        if self.unfenced & {unpack.slot.data.buffer for unpack in tile.find(op, flow.UnpackOp)}:
            code.line(f"wait_for_packer({self.cb(FENCE)});")
            self.unfenced.clear()
        self.unfenced.add(target.name)
        self._configure(self._packer(tree))
        if len(tree.steps) == 1 and (unit := self._unit(tree.steps[0], tree))["unit"][0]:
            self._configure(unit)
        else:
            for step in tree.steps:
                for part, (value, _) in self._unit(step, tree).items():
                    if self.state.get(part) != value:
                        self._forget(part)
        before = dict(self.state)
        with code.block():
            self._rounds(tree)
        self.state = {part: value for part, value in before.items() if self.state.get(part) == value}
        if isinstance(op.contraction, tile.ReduceOp):
            code.line("reduce_uninit();")
            self._forget("unit")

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
                self._configure(unit | {"unit": (unit["unit"][0], step.init.format(**spelled))})
                with ExitStack() as inner:
                    place = each_tile(inner, step.covers_subblock)
                    depth = {axis: inner.enter_context(code.loop(f"{axis}.at", counts[axis])) for axis in step.over}
                    code.line(step.call(Place({**place.position, **depth}, place.register)).format(**spelled))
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

    def _packer(self, tree: Tree) -> Settings:
        name, accumulate = tree.target.name, tree.op.pack.accumulate.data
        settings = {"packer": (self._format(name), f"pack_reconfig_data_format({self.cb(name)});")}
        if self.accumulates:
            known = str(accumulate) if accumulate.is_const else ""
            settings["accumulate"] = (known, f"pack_reconfig_l1_acc({self.code.text(accumulate)});")
        return settings

    def _unit(self, step: Step, tree: Tree) -> Settings:
        """A setting of '' is not known until the kernel runs, and is made each time."""
        settings = {
            part: (self._format(name), f"reconfig_data_format_{part}({self.cb(name)});")
            for part, name in zip(("srca", "srcb"), step.sources, strict=False)
        }
        height, width = self._subblock(tree)
        rows, columns = tile_shape(tree.target)[-2:]
        varies = step.covers_subblock and (rows % height or columns % width)
        init = step.init.format(height=height, width=width)
        # `reduce_uninit` undoes a part of the init, so that cannot leave a loop.
        once = varies or step.init.startswith("reduce_init")
        return settings | {"unit": ("" if once else init, init)}

    def _configure(self, settings: Settings) -> None:
        for part, (value, call) in settings.items():
            if not value or self.state.get(part) != value:
                self.code.line(call)
                self._forget(part)
                self.state[part] = value

    def _forget(self, part: str) -> None:
        """An init depends on the unpackers' formats, and accumulation on the packer's."""
        for lost in (part, {"srca": "unit", "srcb": "unit", "packer": "accumulate"}.get(part, part)):
            self.state.pop(lost, None)

    def _format(self, name: str) -> str:
        self.cb(name)
        return self.resources.circular[name].dtype.name
