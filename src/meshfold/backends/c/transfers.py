"""Blocks that move by DMA, cut into the strided rows that the runtime takes."""

import math
from collections.abc import Callable, Mapping, Sequence

from meshfold.backends.c import scalars
from meshfold.backends.c.writer import Window, Writer, offset_in
from meshfold.backends.code import enclosed
from meshfold.ir import flow
from meshfold.ir.expr import TRUE, Expr, all_of, ceil_div, expr, maximum, minimum, var
from meshfold.ir.ranges import holds_throughout, simplify


def tensor_transfer(code: Writer, op: flow.TensorTransferOp) -> None:
    slot, access = op.slot.data, op.access.data
    shape, tensor = code.homes[access.tensor].shape, code.name(access.tensor, "tensor")
    call = "mf_read" if isinstance(op, flow.ReadOp) else "mf_write"
    with code.over(op.span.data, [slot], code.buffers[slot.buffer].axes) as window:
        if isinstance(op, flow.ReadOp) and access.valid != TRUE:
            _fill(code, op, window)
        mover = _Mover(code, slot, window, lambda near, far, rows: f"{call}(self, {near}, {tensor}, {far}, {rows});")
        at = window.positions(mover.lanes)
        offset = sum((index * math.prod(shape[d + 1 :]) for d, index in enumerate(access.index)), expr(0))
        mover.move(offset.substitute(at), access.valid.substitute(at))


def staged_transfer(code: Writer, op: flow.StagedTransferOp) -> None:
    slot, outer = op.slot.data, op.outer.data
    call, start = "mf_copy_in" if isinstance(op, flow.CopyInOp) else "mf_copy_out", f"(char *){code.pointer(outer)}"
    with code.over(op.span.data, [slot, outer], code.buffers[slot.buffer].axes) as window:
        mover = _Mover(code, slot, window, lambda near, far, rows: f"{call}(self, {near}, {start} + {far}, {rows});")
        mover.move(offset_in(code.buffers[outer.buffer], window.positions(mover.lanes)), TRUE)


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


def _stride(value: Expr, lane: str) -> int | None:
    """How much `value` grows with each step of `lane`, if that is constant."""
    step = value.coefficient(lane)
    return None if lane in (value - var(lane) * step).variables else step


class _Mover:
    """One transfer covers up to two axes: one along its rows and one across them. The others are loops."""

    def __init__(self, code: Writer, slot: flow.Slot, window: Window, call: Callable[[str, str, str], str]) -> None:
        self.code, self.slot, self.call, self.buffer = code, slot, call, code.buffers[slot.buffer]
        self.lanes = {axis: expr(0) if size == TRUE else var(f"{axis}.lane") for axis, size in window.sizes.items()}
        self.sizes = {f"{axis}.lane": window.sizes[axis] for axis in self.buffer.axes if window.sizes[axis] != TRUE}

    def move(self, far: Expr, valid: Expr) -> None:
        """`far` is each lane's offset at the other end, in elements."""
        near, tests = offset_in(self.buffer, self.lanes), valid.conjuncts()

        def is_straight(lane: str, beside: str | None = None) -> bool:
            own = [test for test in tests if lane in test.variables]
            bounded = all(_limit(test, lane) and beside not in test.variables for test in own)
            return bounded and _stride(far, lane) is not None

        inward = list(reversed(self.sizes))
        along = next((x for x in inward if is_straight(x) and near.coefficient(x) == far.coefficient(x) == 1), None)
        across = next((x for x in inward if x != along and is_straight(x, along)), None)
        self._nest([lane for lane in self.sizes if lane not in (along, across)], (across, along), near, far, tests)

    def _nest(
        self, loops: Sequence[str], plane: tuple[str | None, str | None], near: Expr, far: Expr, tests: list[Expr]
    ) -> None:
        code = self.code
        if loops:
            with code.loop(loops[0], self.sizes[loops[0]]):
                self._nest(loops[1:], plane, near, far, tests)
            return
        firsts, counts = {}, {}
        for lane in filter(None, plane):
            limits = [limit for test in tests if (limit := _limit(test, lane))]
            firsts[lane] = code.let(f"{lane}.first", maximum(0, *(at for at, is_end in limits if not is_end)))
            end = minimum(self.sizes[lane], *(at for at, is_end in limits if is_end))
            counts[lane] = code.let(f"{lane}.count", end - firsts[lane]) if limits else end
        needed = [test for test in tests if test.variables.isdisjoint(firsts)]
        needed += [count > 0 for lane, count in counts.items() if count != self.sizes[lane]]
        with code.when(simplify(all_of(needed), code.extents)):
            self._start(plane, counts, near, far, firsts)

    def _start(
        self,
        plane: tuple[str | None, str | None],
        counts: Mapping[str, Expr],
        near: Expr,
        far: Expr,
        at: Mapping[str, Expr],
    ) -> None:
        code, size = self.code, self.buffer.dtype.nbytes(1)
        across, along = plane
        pitches = [side.coefficient(across) * size if across else 0 for side in (near, far)]
        rows = [counts[across] if across else TRUE, (counts[along] if along else TRUE) * size, *pitches]
        start = f"&{code.pointer(self.slot)}[{code.text(near.substitute(at))}]"
        offset = enclosed(code.text(far.substitute(at))) + f" * {size}" * (size > 1)
        code.line(self.call(start, offset, f"(mf_rows){{{', '.join(map(code.text, rows))}}}"))


def _limit(test: Expr, lane: str) -> tuple[Expr, bool] | None:
    """If `test` only bounds `lane`: the first value that passes, or the first that fails and True."""
    call = test.call
    if not call or call.op != "neg" or not (step := _stride(call.args[0], lane)):
        return None
    rest = call.args[0] - var(lane) * step
    return (ceil_div(-rest, step), True) if step > 0 else (rest // -step + 1, False)
