"""The compute kernel, which the unpacker, the matrix unit and the packer run as three threads.

Each of the Program's fences, settings and steps is one call here. A group is a nest of loops over rounds of DST.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.ir import Operation

from meshfold.backends.metalium import masks, scalars
from meshfold.backends.metalium.engine import source_line
from meshfold.backends.metalium.resources import FENCE, Resources, tile_count, tile_index, tile_shape
from meshfold.backends.metalium.steps import Spelling, Spot, spelling_of
from meshfold.backends.metalium.unpacker import UnpackingWriter
from meshfold.backends.names import plain
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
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
                self._heading(op)
                self._group(op)
            case flow.OverlapOp():
                self._overlap(op)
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

    def _heading(self, group: flow.ComputeOp) -> None:
        self.code.line(plain(f"// {group.pack.slot.data.buffer}, from {source_line(group)}"))

    def _group(self, group: flow.ComputeOp) -> None:
        if group.is_scalar:
            self.includes.append("meshfold_lanes.h")
            scalars.group(group, self)
        elif group.steps[0].instruction in _CHANGES_OF_FORMAT:
            self.includes.append("meshfold_rows.h")
            self._change_format(group)
        else:
            self._rounds(group)

    def _change_format(self, group: flow.ComputeOp) -> None:
        """A row of tiles at a time, across the slot's whole width."""
        (source,), code = group.sources.values(), self.code
        target = self.buffers[group.pack.slot.data.buffer]
        width, given, made = tile_shape(target)[-1], self.cb(source.buffer), self.cb(target.name)
        counts = {axis: tile_count(target, axis, group.span.data) for axis in target.layout[:-1]}
        is_to_rows = target.format == ROWS
        if is_to_rows:
            opening, ending = f"untilize_init<{width}>({given}, {made});", f"pack_untilize_uninit({made});"
        else:
            opening, ending = f"tilize_init({given}, {width}, {made});", f"tilize_uninit({given}, {made});"
        code.line(opening)
        with code.loops("at", counts) as row:
            at = {target.layout[-1]: expr(0), **row}
            unpacked, packed = code.text(self.unpack_index(source, at)), code.text(tile_index(target, at))
            if is_to_rows:
                code.line(f"untilize_row_of_tiles<{width}>({given}, {unpacked}, {made}, {packed});")
            else:
                code.line(f"tilize_block({given}, {width}, {made}, {unpacked}, {packed});")
        code.line(ending)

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

    def _rounds(self, group: flow.ComputeOp) -> None:
        target = self.buffers[group.pack.slot.data.buffer]
        strides = dict(zip(target.layout[-2:], group.subblock.data, strict=True))
        with (
            self._tile_counts(group) as counts,
            self.code.loops("at", {axis: counts[axis] for axis in target.axes}, strides) as corner,
        ):
            self._round(group, corner, counts)

    def _overlap(self, overlap: flow.OverlapOp) -> None:
        """A slice is a row of subblocks. The follower's rounds are a slice behind the leader's."""
        code, (leader, follower) = self.code, overlap.groups
        *stack, rows, depth = self.buffers[leader.pack.slot.data.buffer].layout
        columns = self.buffers[follower.pack.slot.data.buffer].layout[-1]
        height = follower.subblock.data[0]
        with self._tile_counts(follower) as counts:
            sides = {axis: counts[axis] for axis in stack} | {rows: ceil_div(counts[rows], height)}
            slices = code.let("slice.count", product(sides.values()))
            leader_turns = ceil_div(counts[depth], leader.subblock.data[1])
            follower_turns = ceil_div(counts[columns], follower.subblock.data[1])

            def take_turn(group: flow.ComputeOp, slice_number: Expr, across: str, turn: Expr) -> None:
                corner, rest = {across: turn * group.subblock.data[1]}, slice_number
                for axis, side in reversed(sides.items()):
                    corner[axis] = rest % side * (height if axis == rows else 1)
                    rest //= side
                self._heading(group)
                self._round(group, {axis: code.let(f"{axis}.corner", at) for axis, at in corner.items()}, counts)

            with (
                code.loop("slice.at", slices + 1) as number,
                code.loop("turn.at", maximum(leader_turns, follower_turns)) as turn,
            ):
                with code.when((number < slices) & (turn < leader_turns)):
                    take_turn(leader, number, depth, turn)
                    with code.when(turn.equals(leader_turns - 1)):
                        code.line(f"mark_packed({self.cb(FENCE)});")
                with code.when((number > 0) & (turn < follower_turns)):
                    with code.when(turn.equals(0)):
                        code.line(f"wait_for_mark({self.cb(FENCE)});")
                    take_turn(follower, number - 1, columns, turn)

    def _round(self, group: flow.ComputeOp, corner: dict[str, Expr], counts: dict[str, Expr]) -> None:
        """The subblock at `corner`, from taking the registers to releasing them."""
        code, target = self.code, self.buffers[group.pack.slot.data.buffer]
        plane, subblock = target.layout[-2:], group.subblock.data
        # A subblock that divides the buffer is computed whole, even past the span.
        height, width = (
            code.let(f"{axis}.now", minimum(size, counts[axis] - corner[axis])) if room % size else expr(size)
            for axis, size, room in zip(plane, subblock, tile_shape(target)[-2:], strict=True)
        )

        @contextmanager
        def each_tile(at_once: bool = False) -> Iterator[Spot]:
            with (
                code.loop("sub.row", 1 if at_once else height) as down,
                code.loop("sub.column", 1 if at_once else width) as across,
            ):
                shifts = zip(plane, (down, across), strict=True)
                moved = {axis: corner[axis] + shift for axis, shift in shifts if axis != UNIT}
                yield Spot(corner | moved, down * width + across)

        def issue(spelling: Spelling) -> None:
            with (
                each_tile(spelling.covers_subblock) as (position, place),
                code.loops("at", {axis: counts[axis] for axis in spelling.over}) as depth,
            ):
                code.line(*spelling.call(Spot({**position, **depth}, place), height, width).split("\n"))
            code.line(*spelling.ending)

        code.line("tile_regs_acquire();")
        for op in group.schedule.ops if group.schedule else ():
            if isinstance(op, flow.ConfigureOp):
                self._configure(op, (height, width))
            elif op in self.spellings and not self.spellings[op].step.from_packer:
                issue(self.spellings[op])
        code.line("tile_regs_commit();")
        from_packer = [self.spellings[op] for op in group.step_ops if op.step.data.from_packer]
        if from_packer:
            code.line("take_registers_for_vector_unit();")
            for spelling in from_packer:
                code.line(spelling.init(height, width))
                issue(spelling)
            code.line("pack_after_vector_unit();")
        else:
            code.line("tile_regs_wait();")
        with each_tile() as (position, place):
            index = code.text(tile_index(target, position))
            code.line(f"pack_tile<true>({code.text(place)}, {self.cb(target.name)}, {index});")
        code.line("tile_regs_release();")

    @contextmanager
    def _tile_counts(self, group: flow.ComputeOp) -> Iterator[dict[str, Expr]]:
        """Along each axis of the result and of the contraction. The scope runs only if there is something to sum."""
        code, target = self.code, self.buffers[group.pack.slot.data.buffer]
        holders = dict.fromkeys(target.axes, target)
        if group.contraction:
            holders |= dict.fromkeys(group.contraction.over.data, self.buffers[group.contracted[0]])
        sizes = {axis: tile_count(buffer, axis, group.span.data) for axis, buffer in holders.items()}
        with code.block():
            counts = {axis: code.let(f"{axis}.count", size) for axis, size in sizes.items()}
            summed = (axis for axis in sizes if axis not in target.axes)
            may_be_empty = [axis for axis in summed if bounds(sizes[axis], code.extents)[0] < 1]
            with code.when(all_of(counts[axis] > 0 for axis in may_be_empty)):
                yield {UNIT: expr(1)} | counts
