"""On a core with a packer, sets its formats and its units' modes wherever they change, and nowhere else.

    for k: c += a @ b      =>      configure first b, second a, packer c, unit
                                   for k: configure accumulate k > 0; c += a @ b

A setting on which a whole loop agrees is made before the loop. Within a group, the loop is that over its rounds.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.dtypes import bf16
from meshfold.ir import flow, tile
from meshfold.ir.attributes import like
from meshfold.ir.expr import FALSE, Expr, expr
from meshfold.ir.flow import Program
from meshfold.ir.steps import CONSTANTS, MATRIX, PACKER, Immediate, Setting, Step
from meshfold.lowering.editing import Work, packed_by, runs_once, work_in
from meshfold.lowering.subblocks import unit_of
from meshfold.plan.nest import Nest
from meshfold.plan.tiling import ceil_div

_PARTS = ("first", "second", "packer", "accumulate", "relu", "unit")
"""In the order in which they are set."""
_RESETS = {"first": "unit", "second": "unit", "packer": "accumulate"}
"""A unit's mode depends on its sources' formats, and accumulation on the packer's."""


class _Want(NamedTuple):
    state: str
    """Equal for settings that have the same effect. Empty if it cannot be known, and so must be set each time."""
    setting: Setting | None
    """None if the operation sets the part for itself."""


_Wants = dict[str, _Want]
_SETS_ITSELF = _Want("", None)


def set_formats(program: Program, nest: Nest) -> None:
    if nest.machine.has_packer and any(map(packed_by, work_in(program))):
        _Configurer(program, nest).run()


def sources_of(step: Step, group: flow.ComputeOp, buffers: dict[str, flow.Buffer]) -> tuple[str, ...]:
    """The buffers that a step unpacks into the first and the second source register."""
    if step.draws_line:
        return CONSTANTS, CONSTANTS
    if step.unit != MATRIX:
        return step.buffers
    if step.instruction == "broadcast":
        return CONSTANTS, *step.buffers
    if step.instruction == "dot":  # The unit multiplies its second source by its first.
        return step.buffers[::-1]
    if step.instruction == "reduce":
        reduction = group.contraction
        assert isinstance(reduction, tile.ReduceOp)
        rows, _ = buffers[step.buffers[0]].layout[-2:]
        sums_rows = reduction.combine.data == "add" and rows not in reduction.over.data
        return (CONSTANTS, *step.buffers) if sums_rows else (*step.buffers, CONSTANTS)
    return step.buffers


class _Configurer:
    def __init__(self, program: Program, nest: Nest) -> None:
        self.program, self.machine, self.buffers = program, nest.machine, program.buffers
        self.packing = [op for op in work_in(program) if packed_by(op)]
        self.groups = [op for op in self.packing if isinstance(op, flow.ComputeOp)]
        self.accumulates = any(group.accumulates for group in self.groups)
        self.clips = any(map(_clips, self.groups))
        self.known: dict[str, str] = {}
        """The state of each part, where it is the same on every path to here."""

    def run(self) -> None:
        block, start = self.program.block, self.program.statements[0]
        opening = self._opening()
        self._visit(block)
        first = next(op for op in block.ops if op is start or isinstance(op, flow.ConfigureOp))
        Rewriter.insert_op(flow.ConfigureOp(opening), InsertPoint.before(first))
        block.add_ops(self._changes(self._switches(FALSE, FALSE)))  # The next kernel must find the packer as this did.

    def _opening(self) -> Setting:
        """Suits the first step that unpacks. If the constants are needed, they are the first to be packed."""
        sources = [sources_of(step, group, self.buffers) for group in self.groups for step in group.steps]
        needs_constants = any(CONSTANTS in each for each in sources)
        target = CONSTANTS if needs_constants else packed_by((self.groups or self.packing)[0])
        earliest = next(filter(None, sources), (target,))
        formats = {"first": earliest[0], "second": earliest[-1], "packer": target}
        self.known = {part: self._format(name) for part, name in formats.items()}
        return Setting("all", tuple(formats.values()))

    def _visit(self, block: Block) -> None:
        for op in list(block.ops):
            if isinstance(op, flow.Scope) and runs_once(op):
                self._visit(op.block)
            elif isinstance(op, flow.OverlapOp):
                self._overlap(op)
            elif isinstance(op, flow.Scope):
                if isinstance(op, flow.ForOp):
                    self._before_loop(op, [wants for work in work_in(op) for wants in self._wants_of(work)])
                with self._perhaps():
                    self._visit(op.block)
            elif isinstance(op, flow.ComputeOp) and not op.is_scalar:
                self._group(op)
            elif isinstance(op, flow.MaskOp | flow.PadOp):
                for wants in self._wants_of(op):
                    self._set_before(op, wants)

    def _group(self, group: flow.ComputeOp) -> None:
        packing, *stepping = self._wants_of(group)
        self._set_before(group, packing)
        self._before_loop(group, stepping)
        with self._perhaps():
            for op, wants in zip(group.step_ops, stepping, strict=True):
                self._set_before(op, wants)

    def _overlap(self, overlap: flow.OverlapOp) -> None:
        """A round of either group may follow a round of either, so each sets all on which they differ."""
        self._before_loop(overlap, [wants for group in overlap.groups for wants in self._wants_of(group)])
        for group in overlap.groups:
            packing, *stepping = self._wants_of(group)
            with self._perhaps():
                self._set_before(group.step_ops[0], packing)
                for op, wants in zip(group.step_ops, stepping, strict=True):
                    self._set_before(op, wants)

    def _wants_of(self, op: Work) -> list[_Wants]:
        """The packer's, then those of each step."""
        if not packed_by(op):
            return []
        if isinstance(op, flow.ComputeOp):
            packing = self._packing(packed_by(op), op.pack.accumulate.data, expr(int(_clips(op))))
            return [packing, *(self._running(step, op) for step in op.steps)]
        return [self._packing(packed_by(op), FALSE, FALSE), dict.fromkeys(("first", "second", "unit"), _SETS_ITSELF)]

    def _packing(self, target: str, accumulate: Expr, relu: Expr) -> _Wants:
        return {"packer": _Want(self._format(target), Setting("packer", (target,))), **self._switches(accumulate, relu)}

    def _switches(self, accumulate: Expr, relu: Expr) -> _Wants:
        """Those of the packer's that the Program ever turns on."""
        wants = {}
        if self.accumulates:
            wants["accumulate"] = _switch("accumulate", accumulate)
        if self.clips:
            wants["relu"] = _switch("relu", relu)
        return wants

    def _running(self, step: Step, group: flow.ComputeOp) -> _Wants:
        if not step.is_issued_by_arithmetic:  # The packer's thread sets its own mode, in each round.
            return {}
        sources = zip(("first", "second"), sources_of(step, group, self.buffers), strict=False)
        wants = {part: _Want(self._format(name), Setting(part, (name,))) for part, name in sources}
        sets_itself = step.draws_line or step.instruction in ("tilize", "untilize")
        return wants | {"unit": _SETS_ITSELF if sets_itself else _Want(self._mode(step, group), Setting("unit"))}

    def _mode(self, step: Step, group: flow.ComputeOp) -> str:
        immediates = [isinstance(operand, Immediate) for operand in step.operands]
        mode = repr((step.unit, step.instruction, step.form, step.scale, step.buffers, immediates))
        if step.instruction == "reduce":  # It undoes its mode as it ends.
            return ""
        if step.instruction != "dot":
            return mode
        # A product's mode has the shape of its subblock, which shrinks at the edge of a block that it does not divide.
        target = self.buffers[packed_by(group)]
        counts = map(ceil_div, target.shape[-2:], unit_of(group, self.machine))
        is_ragged = any(count % side for count, side in zip(counts, group.subblock.data, strict=True))
        return "" if is_ragged else f"{mode} {target.layout} {group.subblock.data}"

    def _format(self, buffer: str) -> str:
        return (bf16 if buffer == CONSTANTS else self.buffers[buffer].dtype).name

    def _set_before(self, op: Operation, wants: _Wants) -> None:
        Rewriter.insert_op([like(op, change) for change in self._changes(wants)], InsertPoint.before(op))

    def _changes(self, wants: _Wants) -> list[Operation]:
        changes: list[Operation] = []
        for part, (state, setting) in wants.items():
            if not state or self.known.get(part) != state:
                if setting:
                    changes.append(flow.ConfigureOp(setting))
                self._forget(part)
                self.known[part] = state
        return changes

    def _forget(self, part: str) -> None:
        self.known.pop(part, None)
        self.known.pop(_RESETS.get(part, part), None)

    def _before_loop(self, loop: Operation, within: Sequence[_Wants]) -> None:
        """Makes the settings on which the whole loop agrees, and forgets those that it changes."""
        for part in _PARTS:
            wanted = [wants[part] for wants in within if part in wants]
            if wanted and wanted[0].state and all(want.state == wanted[0].state for want in wanted):
                self._set_before(loop, {part: wanted[0]})
            elif wanted:
                self._forget(part)

    @contextmanager
    def _perhaps(self) -> Iterator[None]:
        """For code that may not run."""
        before = dict(self.known)
        yield
        self.known = {part: state for part, state in before.items() if self.known.get(part) == state}


def _switch(part: str, is_on: Expr) -> _Want:
    return _Want(str(is_on) if is_on.is_const else "", Setting(part, is_on=is_on))


def _clips(group: flow.ComputeOp) -> bool:
    return any(step.unit == PACKER for step in group.steps)
