"""The compute kernel, which the unpacker, the matrix unit and the packer run as three threads.

Each of the Program's fences, settings and steps is one call here. A group is a nest of loops over rounds of DST.
"""

from contextlib import ExitStack
from pathlib import PureWindowsPath

from xdsl.ir import Operation

from meshfold.backends.metalium import masks, scalars
from meshfold.backends.metalium.resources import FENCE, Resources, tile_count, tile_index, tile_shape
from meshfold.backends.metalium.steps import Spelling, Spot, spelling_of
from meshfold.backends.metalium.unpacker import UnpackingWriter
from meshfold.backends.names import plain
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.attributes import place_of
from meshfold.ir.expr import Expr, all_of, ceil_div, expr, maximum, minimum, product
from meshfold.ir.ranges import bounds
from meshfold.ir.steps import CONSTANTS, PACKER, SCALAR
from meshfold.ir.storage import ROWS
from meshfold.plan.problem import Problem

_FENCES = {"wait": "wait_for_packer", "hold": "hold_packer", "release": "release_packer"}
_CHANGES_OF_FORMAT = ("tilize", "untilize")
_FORMATS = {
    "first": "reconfig_data_format_srca",
    "second": "reconfig_data_format_srcb",
    "packer": "pack_reconfig_data_format",
}


class ComputeWriter(UnpackingWriter):
    def __init__(self, engine: flow.EngineOp, resources: Resources, problem: Problem) -> None:
        super().__init__(engine, resources, problem)
        self.includes += [f"api/compute/{name}.h" for name in ("common", "compute_kernel_hw_startup")]
        self.spellings: dict[Operation, Spelling] = {
            op: spelling_of(op.step.data, group, self)
            for group in tile.find(engine, flow.ComputeOp)
            for op in group.step_ops
            if op.step.data.unit not in ("", PACKER, SCALAR) and op.step.data.instruction not in _CHANGES_OF_FORMAT
        }
        self.next_step: dict[Operation, Spelling] = {}
        """For each setting of a unit, the step whose mode it sets."""
        waiting: list[Operation] = []
        for op in engine.walk():
            if isinstance(op, flow.ConfigureOp):
                waiting.append(op)
            elif op in self.spellings:
                self.next_step |= dict.fromkeys(waiting, self.spellings[op])
                waiting.clear()
        self.draws_lines = any(each.step.draws_line for each in self.spellings.values())
        self.includes.append("meshfold_lines.h" if self.draws_lines else "meshfold_compute.h")

    def statement(self, op: Operation) -> None:
        match op:
            case flow.ComputeOp():
                self.code.line(plain(f"// {op.pack.slot.data.buffer}, from {PureWindowsPath(place_of(op)).name}"))
                self._group(op)
            case flow.OverlapOp():
                with self.code.block(), ExitStack() as scopes:
                    self._overlap(op, scopes)
            case flow.ConfigureOp():
                self._configure(op)
            case flow.FenceOp():
                self.code.line(f"{_FENCES[op.kind.data]}({self.cb(FENCE)});")
            case flow.MaskOp() | flow.PadOp() if op.is_scalar:
                self.includes.append("meshfold_lanes.h")
                scalars.fill(op, self)
            case flow.MaskOp():
                masks.mask(op, self)
            case flow.PadOp():
                masks.pad(op, self)
            case _:
                super().statement(op)

    def _group(self, group: flow.ComputeOp) -> None:
        if group.is_scalar:
            self.includes.append("meshfold_lanes.h")
            scalars.group(group, self)
        elif group.steps[0].instruction in _CHANGES_OF_FORMAT:
            self.includes.append("meshfold_rows.h")
            self._change_format(group)
        else:
            with self.code.block(), ExitStack() as loops:
                self._rounds(group, loops)

    def _change_format(self, group: flow.ComputeOp) -> None:
        """A row of tiles at a time, across the slot's whole width."""
        (source,), code = group.sources.values(), self.code
        target = self.buffers[group.pack.slot.data.buffer]
        width, given, made = tile_shape(target)[-1], self.cb(source.buffer), self.cb(target.name)
        is_to_rows = target.format == ROWS
        code.line(
            f"untilize_init<{width}>({given}, {made});" if is_to_rows else f"tilize_init({given}, {width}, {made});"
        )
        with ExitStack() as loops:
            at = {target.layout[-1]: expr(0)}
            for axis in target.layout[:-1]:
                at[axis] = loops.enter_context(code.loop(f"{axis}.at", tile_count(target, axis, group.span.data)))
            unpacked, packed = code.text(self.unpack_index(source, at)), code.text(tile_index(target, at))
            if is_to_rows:
                code.line(f"untilize_row_of_tiles<{width}>({given}, {unpacked}, {made}, {packed});")
            else:
                code.line(f"tilize_block({given}, {width}, {made}, {unpacked}, {packed});")
        code.line(f"pack_untilize_uninit({made});" if is_to_rows else f"tilize_uninit({given}, {made});")

    def _configure(self, op: flow.ConfigureOp, shape: tuple[Expr, Expr] | None = None) -> None:
        """`shape` is the subblock's, within a round."""
        setting = op.setting.data
        if setting.part == "all":
            self._start(*setting.buffers)
        elif setting.part == "accumulate":
            self.code.line(f"pack_reconfig_l1_acc({self.code.text(setting.is_on)});")
        elif setting.part == "relu":
            self.code.line(f"pack_relu_config(ReluConfig::{'zero' if setting.is_on.const else 'none'}());")
        elif setting.part == "unit":
            spelling = self.next_step[op]
            self.code.line(spelling.init(*(shape or map(expr, spelling.group.subblock.data))))
        else:
            self.code.line(f"{_FORMATS[setting.part]}({self.cb(*setting.buffers)});")

    def _start(self, first: str, second: str, target: str) -> None:
        if any(spelling.step.instruction == "dot" for spelling in self.spellings.values()):
            order, sources = "<SrcOrder::Reverse>", (second, first)
        else:
            order, sources = "", (first, second)
        self.code.line(f"compute_kernel_hw_startup{order}({', '.join(map(self.cb, (*sources, target)))});")
        if target == CONSTANTS:
            reduces = any(spelling.step.instruction == "reduce" for spelling in self.spellings.values())
            needs = ", ".join(str(is_needed).lower() for is_needed in (reduces, self.draws_lines))
            self.code.line(f"write_constants<{needs}>({self.cb(CONSTANTS)}, {self.cb(FENCE)});")

    def _rounds(self, group: flow.ComputeOp, loops: ExitStack) -> None:
        code, target = self.code, self.buffers[group.pack.slot.data.buffer]
        counts = self._tile_counts(group, loops)
        strides = dict(zip(target.layout[-2:], group.subblock.data, strict=True))
        corner = {
            axis: loops.enter_context(code.loop(f"{axis}.at", counts[axis], strides.get(axis, 1)))
            for axis in target.axes
        }
        self._round(group, corner, counts)

    def _overlap(self, overlap: flow.OverlapOp, scopes: ExitStack) -> None:
        """A slice is a row of subblocks. The follower's rounds are a slice behind the leader's."""
        code, (leader, follower) = self.code, overlap.groups
        counts = self._tile_counts(follower, scopes)
        *stack, rows, depth = self.buffers[leader.pack.slot.data.buffer].layout
        columns, (height, _) = self.buffers[follower.pack.slot.data.buffer].layout[-1], follower.subblock.data
        sides = [*(counts[axis] for axis in stack), ceil_div(counts[rows], height)]
        slices = code.let("slice.count", product(sides))
        turns = [ceil_div(counts[x], group.subblock.data[1]) for x, group in ((depth, leader), (columns, follower))]
        number = scopes.enter_context(code.loop("slice.at", slices + 1))
        turn = scopes.enter_context(code.loop("turn.at", maximum(*turns)))

        def take_turn(group: flow.ComputeOp, slice_number: Expr, across: str) -> None:
            corner, rest = {across: turn * group.subblock.data[1]}, slice_number
            for axis, side in reversed(list(zip((*stack, rows), sides, strict=True))):
                corner[axis], rest = rest % side * (height if axis == rows else 1), rest // side
            code.line(plain(f"// {group.pack.slot.data.buffer}, from {PureWindowsPath(place_of(group)).name}"))
            self._round(group, {axis: code.let(f"{axis}.corner", at) for axis, at in corner.items()}, counts)

        with code.when((number < slices) & (turn < turns[0])):
            take_turn(leader, number, depth)
            with code.when(turn.equals(turns[0] - 1)):
                code.line(f"mark_packed({self.cb(FENCE)});")
        with code.when((number > 0) & (turn < turns[1])):
            with code.when(turn.equals(0)):
                code.line(f"wait_for_mark({self.cb(FENCE)});")
            take_turn(follower, number - 1, columns)

    def _round(self, group: flow.ComputeOp, corner: dict[str, Expr], counts: dict[str, Expr]) -> None:
        code, target = self.code, self.buffers[group.pack.slot.data.buffer]
        plane, subblock = target.layout[-2:], group.subblock.data
        # A subblock that divides the buffer is computed whole, even past the span.
        height, width = (
            code.let(f"{axis}.now", minimum(size, counts[axis] - corner[axis])) if room % size else expr(size)
            for axis, size, room in zip(plane, subblock, tile_shape(target)[-2:], strict=True)
        )

        def each_tile(inner: ExitStack, at_once: bool = False) -> Spot:
            down = inner.enter_context(code.loop("sub.row", 1 if at_once else height))
            across = inner.enter_context(code.loop("sub.column", 1 if at_once else width))
            moved = {axis: corner[axis] + by for axis, by in zip(plane, (down, across), strict=True) if axis != UNIT}
            return Spot(corner | moved, down * width + across)

        def issue(spelling: Spelling) -> None:
            with ExitStack() as inner:
                position, place = each_tile(inner, spelling.covers_subblock)
                depth = {axis: inner.enter_context(code.loop(f"{axis}.at", counts[axis])) for axis in spelling.over}
                code.line(*spelling.call(Spot({**position, **depth}, place), height, width).split("\n"))
            code.line(*spelling.ending)

        code.line("tile_regs_acquire();")
        for op in group.schedule.ops if group.schedule else ():
            if isinstance(op, flow.ConfigureOp):
                self._configure(op, (height, width))
            elif (spelling := self.spellings.get(op)) and not spelling.step.from_packer:
                issue(spelling)
        code.line("tile_regs_commit();")
        if from_packer := [self.spellings[op] for op in group.step_ops if op.step.data.from_packer]:
            code.line("take_registers_for_vector_unit();")
            for spelling in from_packer:
                code.line(spelling.init(height, width))
                issue(spelling)
            code.line("pack_after_vector_unit();")
        else:
            code.line("tile_regs_wait();")
        with ExitStack() as inner:
            position, place = each_tile(inner)
            index = code.text(tile_index(target, position))
            code.line(f"pack_tile<true>({code.text(place)}, {self.cb(target.name)}, {index});")
        code.line("tile_regs_release();")

    def _tile_counts(self, group: flow.ComputeOp, scopes: ExitStack) -> dict[str, Expr]:
        """Along each axis of the result and of the contraction. What follows runs only if there is something to sum."""
        code, target = self.code, self.buffers[group.pack.slot.data.buffer]
        holders = dict.fromkeys(target.axes, target)
        if group.contraction:
            holders |= dict.fromkeys(group.contraction.over.data, self.buffers[group.contracted[0]])
        sizes = {axis: tile_count(buffer, axis, group.span.data) for axis, buffer in holders.items()}
        counts = {axis: code.let(f"{axis}.count", size) for axis, size in sizes.items()}
        may_be_empty = [axis for axis in sizes if axis not in target.axes and bounds(sizes[axis], code.extents)[0] < 1]
        scopes.enter_context(code.when(all_of(counts[axis] > 0 for axis in may_be_empty)))
        return {UNIT: expr(1)} | counts
