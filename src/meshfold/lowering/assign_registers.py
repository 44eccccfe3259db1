"""Turns each compute group into steps, each with a unit and registers, and splits a group that does not fit.

    compute { pack(x * 0.25 + exp(y)) }   =>   r0 = unpack x;  r0 = mul r0, 0.25     on the vector unit
                                               r1 = unpack y;  r1 = exp r1
                                               r0 = add r0, r1

Operands are computed neediest first, after Sethi and Ullman. A contraction goes before all, as it adds to a register
that must still be clear. Where that takes too many registers, an operand becomes a group of its own, and is read back
from a buffer. So does a value that passes between the units and a processor.
Masks and padding get their units here too.
"""

from collections import Counter
from dataclasses import replace

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.dtypes import BlockFloat, DType, bf16, boolean, f32
from meshfold.ir import flow, tile
from meshfold.ir.access import layout_of
from meshfold.ir.attributes import like
from meshfold.ir.flow import Buffer, Program, Slot
from meshfold.ir.lines import excess_of
from meshfold.ir.steps import MATRIX, PACKER, SCALAR, VECTOR, Immediate, Operand, Register, Step
from meshfold.ir.tile import detach_all
from meshfold.lowering import symbols
from meshfold.lowering.selection import Choice, Selector
from meshfold.plan.problem import Problem

_FEWEST_REGISTERS = 2
"""Any core can add two values, whatever its file says of its registers."""


def assign_registers(program: Program, problem: Problem) -> None:
    spills = _Spills(program, problem)
    for group in tile.find(program, flow.ComputeOp):
        spills.start_group()
        _Allocator(group, spills, problem).run()
    if not problem.machine.has_packer:
        return
    for op in tile.find(program, flow.FillOp):
        buffer = spills.buffers[op.target]
        op.unit = StringAttr(SCALAR if buffer.dtype.is_integer else VECTOR)
        if isinstance(op, flow.MaskOp) and not op.is_scalar:
            _cut_along_lines(op, buffer)


def _cut_along_lines(mask: flow.MaskOp, buffer: Buffer) -> None:
    """The vector unit cuts along one straight line at a time. For any other mask, a processor writes the lanes."""
    tests = mask.keep.data.conjuncts()
    if any(excess_of(test, buffer.layout[-2:]) is None for test in tests):
        mask.unit = StringAttr(SCALAR)
        return
    cuts = [like(mask, flow.MaskOp(mask.slot.data, test, mask.fill.data, mask.span.data)) for test in tests]
    for cut in cuts:
        cut.unit = StringAttr(VECTOR)
    Rewriter.replace_op(mask, cuts)


class _Spills:
    """Buffers for what leaves the registers. Each is read once, by its own group, so all groups share them."""

    def __init__(self, program: Program, problem: Problem) -> None:
        self.program, self.problem, self.buffers = program, problem, program.buffers
        self.names: dict[tuple[Buffer, int], str] = {}
        self.taken: Counter[Buffer] = Counter()

    def start_group(self) -> None:
        self.taken.clear()

    def take(self, dtype: DType, layout: tuple[str, ...]) -> Slot:
        kind = Buffer("", layout, self.problem.held_as(dtype))
        self.taken[kind] += 1
        key = kind, self.taken[kind]
        if key not in self.names:
            self.names[key] = name = f"spill.{len(self.names)}"
            self.buffers[name] = replace(kind, name=name)
            self.program.declare(self.buffers[name])
        return Slot(self.names[key])


class _Allocator:
    def __init__(self, group: flow.ComputeOp, spills: _Spills, problem: Problem) -> None:
        self.group, self.spills = group, spills
        self.target = spills.buffers[group.target]
        self.selector = Selector(problem.units, spills.buffers, self.target)
        self.limit = max(problem.units.registers, _FEWEST_REGISTERS)
        self.has_packer = problem.machine.has_packer
        self.packs_relu = self.has_packer and problem.machine.core.datapath.pack_relu
        self.needs: dict[Choice, int] = {}
        """How many registers computing each takes."""
        self.contracting: set[Choice] = set()
        """The group's dot or reduction, and all that is computed from it in registers."""

    def run(self) -> None:
        needs_processor = self.has_packer and self.target.dtype.is_integer
        root = self.selector.choose(self.group.pack.value, needs_processor)
        self._fit(self.selector.no_finer_than(self.target.dtype, root))
        # A processor cannot write a block float, as each lane's bits depend on its neighbours.
        needs_units = isinstance(self.target.dtype, BlockFloat)
        cannot_write_target = needs_units if _is_scalar(root) else needs_processor
        if cannot_write_target:
            root = self._spill(root, needs_processor)
        if self.has_packer and _is_on(root, VECTOR, "fill") and root.operands == [Immediate(0)]:
            root.step = replace(root.step, unit="")  # Fresh registers hold zeros.
        else:
            self._leave_relu_to_packer(root)
        self._schedule(self.group, root)

    def _leave_relu_to_packer(self, last: Choice) -> None:
        while not last.step.unit:  # A conversion that takes no work.
            (last,) = _in_registers(last)
        is_relu = _is_on(last, VECTOR, "max") and Immediate(0.0) in last.operands
        if is_relu and self.packs_relu and not self.group.accumulates:
            last.step = replace(last.step, unit=PACKER)

    def _fit(self, choice: Choice) -> None:
        """Spills operands until it fits the registers, and runs wholly on the units or wholly on a processor."""
        for operand in _in_registers(choice):
            self._fit(operand)
            if _is_scalar(operand) != _is_scalar(choice):
                choice.operands[choice.operands.index(operand)] = self._spill(operand, _is_scalar(choice))
        while self._measure(choice) > self.limit and not _is_scalar(choice):
            candidates = [each for each in _in_registers(choice) if self.needs[each] > 1 and _can_spill(each)]
            if not candidates:
                return
            neediest = max(candidates, key=self.needs.__getitem__)
            choice.operands[choice.operands.index(neediest)] = self._spill(neediest)

    def _measure(self, choice: Choice) -> int:
        """Brings its `needs` and `contracting` up to date, from those of its operands."""
        operands = self._in_order(choice)
        if choice.step.instruction in ("dot", "reduce") or self.contracting.intersection(operands):
            self.contracting.add(choice)
        else:
            self.contracting.discard(choice)
        held_meanwhile = (held + self.needs[operand] for held, operand in enumerate(operands))
        self.needs[choice] = max(held_meanwhile, default=choice.step.registers)
        return self.needs[choice]

    def _in_order(self, choice: Choice) -> list[Choice]:
        return sorted(_in_registers(choice), key=lambda each: (each not in self.contracting, -self.needs[each]))

    def _spill(self, choice: Choice, for_processor: bool = False) -> Choice:
        """Moves a value's operations to a group before this one. Gives the choice that reads the value back."""
        group, value = self.group, choice.value
        assert value
        dtype, layout = tile.dtype_of(value), self.target.layout
        if _is_scalar(choice):  # It is slow, so it leaves any broadcast to the units.
            layout = layout_of(tile.axes_of(value), *layout[-2:])
        if dtype.is_integer and not for_processor:  # The units read only floats.
            dtype = f32
        elif isinstance(dtype, BlockFloat):
            dtype = bf16
        slot = self.spills.take(dtype, layout)
        reload = flow.UnpackOp(slot, value.type)
        value.replace_all_uses_with(reload.result)
        Rewriter.insert_op(reload, InsertPoint.before(choice.source))
        moved = _operations_of(value)
        body = detach_all(op for op in group.body.ops if op in moved)
        span = group.span.data if choice in self.contracting else symbols.span(layout)
        earlier = like(group, flow.ComputeOp(span, [*body, flow.PackOp(value, slot)]))
        if choice in self.contracting:
            group.span = flow.SpanAttr(symbols.span(self.target.layout))
        self._schedule(earlier, choice)
        Rewriter.insert_op(earlier, InsertPoint.before(group))
        reloading = self.selector.choose(reload.result, for_processor)
        self._fit(reloading)
        return reloading

    def _schedule(self, group: flow.ComputeOp, root: Choice) -> None:
        steps: list[flow.StepOp] = []
        self._append_steps(root, 0, steps)
        group.add_region(Region(Block(steps)))

    def _append_steps(self, choice: Choice, result: int, steps: list[flow.StepOp]) -> None:
        """They leave `choice` in the register `result`, and may overwrite those above."""
        registers = {operand: result + held for held, operand in enumerate(self._in_order(choice))}
        for operand, register in registers.items():
            self._append_steps(operand, register, steps)
        adds_to_register = self.has_packer and _is_on(choice, MATRIX, "mul")
        if adds_to_register and any(result < earlier.step.data.registers for earlier in steps):  # It is not clear.
            steps.append(like(choice.source, flow.StepOp(Step("fill", VECTOR, result, (Immediate(0.0),)))))
        operands: list[Operand] = [Register(registers[x]) if isinstance(x, Choice) else x for x in choice.operands]
        steps.append(like(choice.source, flow.StepOp(replace(choice.step, result=result, operands=tuple(operands)))))


def _in_registers(choice: Choice) -> list[Choice]:
    return [operand for operand in choice.operands if isinstance(operand, Choice)]


def _is_on(choice: Choice, unit: str, instruction: str) -> bool:
    return choice.step.unit == unit and choice.step.instruction == instruction


def _is_scalar(choice: Choice) -> bool:
    return choice.step.unit == SCALAR


def _can_spill(choice: Choice) -> bool:
    """A position stays in registers: as an integer, a core might have no buffer for it."""
    dtype = choice.step.dtype
    is_position = isinstance(choice.source, tile.IndexOp) and not dtype.is_float and dtype is not boolean
    return choice.value is not None and not is_position


def _operations_of(value: SSAValue) -> set[Operation]:
    assert isinstance(value.owner, Operation)
    return {value.owner}.union(*map(_operations_of, value.owner.operands))
