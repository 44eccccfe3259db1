"""Blocks that move by DMA, cut into the strided rows that the runtime takes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from meshfold.backends.c import scalars
from meshfold.backends.c.writer import Window, Writer, offset_in
from meshfold.backends.code import enclosed, stride_of
from meshfold.backends.coverage import Check, checked_indices
from meshfold.ir import flow
from meshfold.ir.expr import TRUE, Expr, all_of, ceil_div, expr, maximum, minimum, var
from meshfold.ir.ranges import holds_throughout, simplify
from meshfold.plan.native import flat_offset


class Far(NamedTuple):
    """The other end of a transfer, in terms of the axes' positions."""

    offset: Expr
    call: Callable[[str, str, str], str]
    """The statement, from the near address, the offset in bytes, and the rows."""
    valid: Expr = TRUE
    checked: Sequence[Check] = ()


class _Limit(NamedTuple):
    """What a test that only bounds a lane comes to."""

    at: Expr
    is_end: bool
    """Whether that is the first lane to fail, rather than the first to pass."""


def tensor_transfer(code: Writer, op: flow.TensorTransferOp) -> None:
    slot, access = op.slot.data, op.access.data
    tensor = code.name(access.tensor, "tensor")
    checked = checked_indices(code.problem, access)

    def call(near: str, offset: str, rows: str) -> str:
        arguments = f"self, {near}, {tensor}, {offset}, {rows}"
        if isinstance(op, flow.ReadOp):
            return f"mf_read({arguments});"
        if access.combine:
            return f"mf_combine({arguments}, MF_{access.combine.upper()});"
        return f"mf_write({arguments});"

    with code.over(op.span.data, [slot], code.buffers[slot.buffer].axes) as window:
        if isinstance(op, flow.ReadOp) and access.valid != TRUE:
            _fill(code, op, window)
        _Mover(code, slot, window, Far(flat_offset(code.problem, access), call, access.valid, checked)).move()


def staged_transfer(code: Writer, op: flow.StagedTransferOp) -> None:
    slot, outer = op.slot.data, code.buffers[op.outer.data.buffer]

    def call(near: str, offset: str, rows: str) -> str:
        name = "mf_copy_in" if isinstance(op, flow.CopyInOp) else "mf_copy_out"
        return f"{name}(self, {near}, (char *){code.pointer(op.outer.data)} + {offset}, {rows});"

    with code.over(op.span.data, [slot, op.outer.data], outer.axes) as window:
        _Mover(code, slot, window, Far(offset_in(outer, {axis: var(axis) for axis in outer.axes}), call)).move()


def _fill(code: Writer, op: flow.ReadOp, window: Window) -> None:
    """Gives every lane the fill value, for the read to overwrite the valid ones."""
    slot, access = op.slot.data, op.access.data
    buffer = code.buffers[slot.buffer]
    corners = {axis: (origin, origin + window.sizes[axis] - 1) for axis, origin in window.origins.items()}
    fill = scalars.stored(scalars.constant(access.fill, buffer.dtype), buffer.dtype)
    with (
        code.when(~holds_throughout(access.valid, corners)),
        code.lanes({axis: window.sizes[axis] for axis in buffer.axes}) as lanes,
    ):
        code.line(f"{code.element(slot, lanes)} = {fill};")


class _Mover:
    """One transfer covers up to two axes: one along its rows and one across them. The others are loops."""

    def __init__(self, code: Writer, slot: flow.Slot, window: Window, far: Far) -> None:
        self.code, self.slot, self.call, self.buffer = code, slot, far.call, code.buffers[slot.buffer]
        lanes = {axis: expr(0) if size == TRUE else var(f"{axis}.lane") for axis, size in window.sizes.items()}
        at = window.positions(lanes)
        self.sizes = {f"{axis}.lane": window.sizes[axis] for axis in self.buffer.axes if window.sizes[axis] != TRUE}
        self.near, self.far = offset_in(self.buffer, lanes), far.offset.substitute(at)
        self.tests = far.valid.substitute(at).conjuncts()
        self.checked = [check._replace(position=check.position.substitute(at)) for check in far.checked]
        inward = list(reversed(self.sizes))
        adjacent = (lane for lane in inward if self.near.coefficient(lane) == self.far.coefficient(lane) == 1)
        # Either is "" if no axis will do.
        self.along = next((lane for lane in adjacent if self._is_straight(lane)), "")
        self.across = next((lane for lane in inward if lane != self.along and self._is_straight(lane, self.along)), "")

    def move(self) -> None:
        code, plane = self.code, [lane for lane in (self.across, self.along) if lane]
        with ExitStack() as scopes:
            for lane in [lane for lane in self.sizes if lane not in plane]:
                scopes.enter_context(code.loop(lane, self.sizes[lane]))
            firsts, counts = {}, {}
            for lane in plane:
                limits = list(filter(None, (_limit(test, lane) for test in self.tests)))
                firsts[lane] = code.let(f"{lane}.first", maximum(0, *(at for at, is_end in limits if not is_end)))
                end = minimum(self.sizes[lane], *(at for at, is_end in limits if is_end))
                counts[lane] = code.let(f"{lane}.count", end - firsts[lane]) if limits else end
            needed = [test for test in self.tests if test.variables.isdisjoint(plane)]
            needed += [count > 0 for lane, count in counts.items() if count != self.sizes[lane]]
            with code.when(simplify(all_of(needed), code.extents)):
                self._check(firsts, counts)
                self._start(firsts, counts)

    def _is_straight(self, lane: str, beside: str = "") -> bool:
        """Whether the valid lanes are one run, evenly spaced at the far end, wherever the lane `beside` is."""
        own = [test for test in self.tests if lane in test.variables]
        steady = all(
            stride_of(value, lane) is not None for value in (self.far, *(each.position for each in self.checked))
        )
        return steady and all(_limit(test, lane) and beside not in test.variables for test in own)

    def _check(self, firsts: Mapping[str, Expr], counts: Mapping[str, Expr]) -> None:
        """Each index is linear in the plane, so it is enough to test its least and its greatest value."""
        for index, size, complaint in self.checked:
            least = greatest = index.substitute(firsts)
            for lane, count in counts.items():
                step = index.coefficient(lane)
                if step > 0:
                    greatest += (count - 1) * step
                else:
                    least += (count - 1) * step
            self.code.line(f'if ({self.code.text((least < 0) | (greatest >= size))}) mf_trap(self, "{complaint}");')

    def _start(self, firsts: Mapping[str, Expr], counts: Mapping[str, Expr]) -> None:
        code, size = self.code, self.buffer.dtype.nbytes(1)
        pitches = [expr(side.coefficient(self.across) * size) for side in (self.near, self.far)]
        rows = [counts.get(self.across, TRUE), counts.get(self.along, TRUE) * size, *pitches]
        start = f"&{code.pointer(self.slot)}[{code.text(self.near.substitute(firsts))}]"
        offset = enclosed(code.text(self.far.substitute(firsts))) + f" * {size}" * (size > 1)
        code.line(self.call(start, offset, f"(mf_rows){{{', '.join(map(code.text, rows))}}}"))


def _limit(test: Expr, lane: str) -> _Limit | None:
    """None unless `test` is `step * lane + rest < 0`, for a constant `step`."""
    if not test.call or test.call.op != "neg":
        return None
    tested = test.call.args[0]
    step = stride_of(tested, lane)
    if not step:
        return None
    rest = tested - var(lane) * step
    return _Limit(ceil_div(-rest, step), is_end=True) if step > 0 else _Limit(rest // -step + 1, is_end=False)
