"""Everything that Metalium cannot spell, each with its place and a remedy. The writers assume that there is none."""

import math
from collections.abc import Iterator

from meshfold.backends.metalium import functions
from meshfold.backends.metalium.host import reshapes_in_place
from meshfold.backends.metalium.pages import is_as_ttnn_has_it, moves_whole_tiles
from meshfold.backends.metalium.processors import has_a_processor_each
from meshfold.backends.metalium.resources import EDGE, FIDELITIES, TTNN_TYPES, Resources, slot_tiles
from meshfold.backends.metalium.steps import ON_MATRIX, POOLS
from meshfold.backends.request import Request
from meshfold.dtypes import BlockFloat, Tensor, bfp4, boolean
from meshfold.errors import Error
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import FALSE, TRUE
from meshfold.ir.flow import Buffer, Program
from meshfold.ir.steps import MATRIX, VECTOR, Immediate, Step
from meshfold.ir.tile import refuse
from meshfold.machine.machine import Machine
from meshfold.plan.problem import Problem

_DST_BYTES = 16384
"""Of the half of DST that one round has."""
_CODE_BYTES = 70656
"""ttnn's room for all the kernels of a core."""
_BYTES_BESIDE_GROUPS, _BYTES_PER_STEP = 4000, 60
_BYTES_PER_ROUND, _BYTES_PER_LOOP_OF_ROUNDS = 500, 1100
"""Near the least that SFPI 7.87 gives, so as not to refuse a kernel that fits. `op.py` explains any that then fails."""


def check(request: Request) -> Iterator[Error]:
    if of_machine := list(_machine(request.items[0].problem)) if request.items else []:
        yield from of_machine
        return
    for problem, versions in request.distinct_items:
        yield from _kernel(problem)
        yield from check_program(problem, versions[0].program)
        yield from _computing(problem, versions[0].program)
        yield from _size(versions[0].program)
    yield from _host(request)


def check_program(problem: Problem, program: Program) -> Iterator[Error]:
    """The obstacles that another plan might not meet. If no plan of this kernel can be emitted, there are none."""
    if any(_machine(problem)) or any(_kernel(problem)):
        return
    for home in program.homes.values():
        if not is_as_ttnn_has_it(home, problem.machine):
            yield refuse(
                program,
                "the Metalium back end takes tensors interleaved in DRAM by tiles, or sharded in L1. "
                f"Use --layout {home.name}=dram.",
            )
    for collect in tile.find(program, flow.CollectOp):
        yield refuse(collect, "a NoC cannot add on the way. Pin combine=tree.")
    for op in tile.walk(program):
        if isinstance(op, flow.SendOp | flow.SignalOp) and not _is_rectangle(op.peers.data):
            yield refuse(op, "a NoC multicasts to rectangles only. Plan for wormhole or blackhole.")
    if not has_a_processor_each(Resources(program, problem.machine)):
        yield refuse(
            program,
            "on Metalium each of two movers keeps to a NoC of its own. Plan for wormhole or blackhole with their own "
            "movers.",
        )


def _is_rectangle(peers: flow.Peers) -> bool:
    return (peers.columns == 1 or peers.x_step == 1) and (peers.rows == 1 or peers.y_step == 1)


def _machine(problem: Problem) -> Iterator[Error]:
    machine = problem.machine
    if machine.tile != (EDGE, EDGE) or problem.options.fidelity not in FIDELITIES or not machine.has_packer:
        yield Error(f"{machine.name} is not a chip of Tensix cores, which Metalium needs. Use wormhole or blackhole.")
    elif len(machine.names) != 2:
        yield Error(f"{machine.name} has several chips, and Metalium is emitted for one. {_for_one_chip(machine)}")
    elif machine.core.datapath.registers > _DST_BYTES:
        yield Error(f"{machine.name} has more registers than DST's {_DST_BYTES:,} bytes. Leave that setting out.")
    if machine.header.signals == "ordered":
        yield Error(f"Metalium's signals have names, and {machine.name} has signals=ordered. Leave that setting out.")


def _for_one_chip(machine: Machine) -> str:
    columns, rows = machine.array(machine.leaf).shape
    return f"For one of its chips, use -t wormhole or -t blackhole with --set chip.array.shape={columns}x{rows}."


def _kernel(problem: Problem) -> Iterator[Error]:
    looked_up: set[str] = set()
    for op in problem.kernel.body.walk(region_first=True):
        if tables := tile.tables_in(op) - looked_up:
            looked_up |= tables
            yield refuse(
                op,
                f"this looks up {tile.names(tables)}, and the Metalium back end has no gathers or bounds that depend "
                "on data. Do that step with ttnn, and emit the rest.",
            )
    mistyped = {name for name, tensor in problem.tensors.items() if tensor.dtype not in TTNN_TYPES}
    for op in problem.kernel.accesses:
        name = op.access.data.tensor
        if op.access.data.combine or op.access.data.repeats:
            yield refuse(
                op, f"the Metalium back end has no atomic or repeated store, as to {name}. Store each element once."
            )
        if name in mistyped:
            mistyped.remove(name)
            dtype = problem.tensors[name].dtype
            lack = "ttnn's tensors lack" if dtype.is_float else "the Metalium back end does not compute with"
            yield refuse(op, f"{name} is {dtype}, which {lack}. Pass bf16, or one of f32, bfp8 and bfp4.")


def _computing(problem: Problem, program: Program) -> Iterator[Error]:
    buffers, homes = program.buffers, program.homes
    reported = {tensor.dtype for tensor in problem.tensors.values()}  # A tensor's type is an obstacle of the kernel's.
    for op in program.walk():
        for slot in flow.slots_of(op):
            if (dtype := buffers[slot.buffer].dtype) not in TTNN_TYPES and dtype not in reported:
                reported.add(dtype)
                yield refuse(op, f"a value of type {dtype} must be kept in L1, which Metalium does not do. Use bf16.")
        if isinstance(op, flow.TensorTransferOp) and not op.access.data.tables:
            yield from _transfer(op, buffers[op.slot.data.buffer], homes[op.access.data.tensor], problem)
        elif isinstance(op, flow.ComputeOp):
            yield from _group(op, buffers, problem)
        elif isinstance(op, flow.PadOp) or (isinstance(op, flow.MaskOp) and op.is_scalar):
            dtype, fill = buffers[op.slot.data.buffer].dtype, op.fill.data
            if dtype in (bfp4, boolean) or (isinstance(dtype, BlockFloat) and fill != 0):
                yield refuse(op, f"lanes of {dtype} cannot be set to {fill:g}. Pass bf16, or whole tiles of {EDGE}.")


def _size(program: Program) -> Iterator[Error]:
    buffers, groups = program.buffers, list(tile.find(program, flow.ComputeOp))
    least = _BYTES_BESIDE_GROUPS
    for group in groups:
        is_one_round = slot_tiles(buffers[group.pack.slot.data.buffer]) <= math.prod(group.subblock.data)
        least += _BYTES_PER_ROUND if is_one_round else _BYTES_PER_LOOP_OF_ROUNDS
        least += _BYTES_PER_STEP * len(group.steps)
    if least > _CODE_BYTES:
        yield refuse(
            groups[-1],
            f"{len(groups)} groups of operations take at least {least:,} bytes of code, and a core has "
            f"{_CODE_BYTES:,}. Split the kernel in two.",
        )


def _transfer(op: flow.TensorTransferOp, buffer: Buffer, home: flow.PlacedTensor, problem: Problem) -> Iterator[Error]:
    access = op.access.data
    shown = f"{home.name}[{', '.join(map(str, access.index))}]"
    if access.valid != TRUE:
        yield refuse(op, f"{shown} is masked by `{access.valid}`, and Metalium moves whole tiles. Pad it instead.")
    if not moves_whole_tiles(op, buffer, home, problem):
        yield refuse(
            op,
            f"{shown} is not made of the tensor's {EDGE}x{EDGE} tiles, which are all that Metalium moves. Walk each "
            f"of the last two dimensions one element at a time, in blocks that start at multiples of {EDGE}.",
        )


def _group(op: flow.ComputeOp, buffers: dict[str, Buffer], problem: Problem) -> Iterator[Error]:
    slot = op.pack.slot.data
    target = buffers[slot.buffer]
    if slot.end == "front" or slot.offset != FALSE:
        yield refuse(op, f"Metalium packs only into the next slot of a queue, unlike {target.name}.")
    if isinstance(target.dtype, BlockFloat) and op.pack.accumulate.data != FALSE:
        yield refuse(op, f"the packer cannot accumulate in {target.dtype}. Accumulate in f32 or bf16.")
    if isinstance(target.dtype, BlockFloat) and target.layout[-1] == UNIT:
        yield refuse(op, f"a single column of {target.dtype} would share exponents with padding. Use bf16.")
    if op.registers > problem.units.registers:
        yield refuse(op, f"these positions take {op.registers} tiles of DST. Pass them as a tensor.")
    for step_op in op.step_ops:
        if reason := _lack(step_op.step.data, op, buffers, problem):
            yield refuse(step_op, reason)


def _lack(step: Step, group: flow.ComputeOp, buffers: dict[str, Buffer], problem: Problem) -> str:
    """Why a step has no spelling, if it has none."""
    target = buffers[group.pack.slot.data.buffer]
    sources = [buffers[name] for name in step.buffers]
    # Constants and positions are floats in DST, and picking between those rounds nothing.
    is_held = step.dtype.is_float or step.dtype is boolean or step.instruction in ("fill", "index", "min", "max")
    if not is_held and all(source.dtype in TTNN_TYPES for source in sources):  # Any other is an obstacle already.
        return f"the Metalium back end does not compute with {step.dtype}. Use floats."
    if step.instruction == "index" and not step.form:
        return f"the Metalium back end cannot make `{step.position}` as data. Pass it as a tensor."
    if step.instruction == "rearrange" or (step.instruction == "transpose" and step.form):
        return (
            f"a value laid out as {list(sources[0].layout)} is needed as {list(target.layout)}, and Metalium only "
            "transposes within tiles. Keep the same two axes last in every tensor."
        )
    if group.contraction and step.instruction == "dot":
        return _lack_of_dot(group.contraction.over.data, *sources, target=target)
    if isinstance(reduction := group.contraction, tile.ReduceOp) and step.instruction == "reduce":
        return _lack_of_reduction(reduction, step, sources[0], target)
    if step.instruction == "broadcast":
        return "" if step.unit == MATRIX else "Metalium broadcasts by adding. List add in core.matrix.elementwise."
    if step.unit == MATRIX and step.instruction not in ON_MATRIX:
        return f"Tensix's matrix unit has no {step.instruction}. Take it out of core.matrix.elementwise."
    if step.unit == VECTOR and not step.draws_line and not functions.call_for(step, problem.options.accumulate):
        if step.instruction in functions.INSTRUCTIONS and any(isinstance(x, Immediate) for x in step.operands):
            return f"Tensix's {step.instruction} takes no constant. Take it out of core.vector.immediates."
        known = ", ".join(sorted(set(functions.INSTRUCTIONS) - {"copy"}))
        return f"the Metalium back end has no {step.instruction}. Write it with these: {known}."
    return ""


def _lack_of_dot(over: tuple[str, ...], lhs: Buffer, rhs: Buffer, *, target: Buffer) -> str:
    (rows, depth), plane = lhs.layout[-2:], target.layout[-2:]
    if depth in over and rows == plane[0] and rhs.layout[-2:] in ((depth, plane[1]), (plane[1], depth)):
        return ""
    return (
        f"the matrix unit cannot multiply {list(lhs.layout)} by {list(rhs.layout)} into {list(target.layout)}. "
        "Sum over one of the last two dimensions of each side."
    )


def _lack_of_reduction(op: tile.ReduceOp, step: Step, source: Buffer, target: Buffer) -> str:
    over, plane = op.over.data, source.layout[-2:]
    if op.combine.data not in POOLS or step.unit != MATRIX:
        return f"the matrix unit cannot reduce by {op.combine.data}. It has sum and max, and a min is -max(-x)."
    left = tuple(UNIT if axis in over else axis for axis in plane)
    if left == plane or left != target.layout[-2:]:
        return f"the matrix unit reduces within tiles, not over {tile.names(over)}. Make that a last dimension."
    return ""


def _host(request: Request) -> Iterator[Error]:
    module = request.module
    tensors = {name: value for name, value in module.arguments.items() if isinstance(value, Tensor)}
    if not tensors:
        yield Error(f"{module.name} takes no tensor, so op.py could not know the device. Pass it its output.")
    bound = {name for launch in module.launches for name in launch.bound.values()}
    for name, tensor in tensors.items():
        if tensor.dtype not in TTNN_TYPES and name not in bound:
            yield Error(f"{name} is {tensor.dtype}, which the Metalium back end does not take. Pass bf16.")
    for kernel, name, view in reshapes_in_place(module):
        yield refuse(
            kernel, f"{name} is written in place as {view}, whose tiles are not its own. Pass it in that shape."
        )
