"""Everything that Metalium cannot spell, each with its place and a remedy. The writers assume that there is none."""

import math
from collections.abc import Iterator

import numpy as np

from meshfold.backends.metalium import functions, scalars
from meshfold.backends.metalium.layouts import offsets_in_arena
from meshfold.backends.metalium.processors import has_a_processor_each
from meshfold.backends.metalium.resources import EDGE, FIDELITIES, Resources, is_dealt_in_order, slot_tiles
from meshfold.backends.metalium.steps import ON_MATRIX, POOLS
from meshfold.backends.request import Request
from meshfold.dtypes import EXPONENT_GROUP, BlockFloat, Tensor, i64
from meshfold.errors import Error
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import FALSE, TRUE
from meshfold.ir.flow import Buffer, PlacedTensor, Program
from meshfold.ir.functions import GELUS
from meshfold.ir.steps import MATRIX, SCALAR, VECTOR, Immediate, Step
from meshfold.ir.storage import ROWS
from meshfold.ir.tile import refuse
from meshfold.ir.walks import RunWalk
from meshfold.machine.machine import Machine
from meshfold.machine.mesh import Mesh
from meshfold.plan.problem import Problem

_DST_BYTES = 16384
"""Of the half of DST that one round has."""
_CODE_BYTES = 70656
"""ttnn's room for all the kernels of a core."""
_BYTES_BESIDE_GROUPS, _BYTES_PER_STEP = 4000, 60
_BYTES_PER_ROUND, _BYTES_PER_LOOP_OF_ROUNDS = 500, 1100
"""Near the least that SFPI 7.87 gives, so as not to refuse a kernel that fits. `op.py` explains any that then fails."""


def check(request: Request) -> Iterator[Error]:
    of_machine = list(_machine(request.items[0].problem)) if request.items else []
    if of_machine:
        yield from of_machine
        return
    for problem, versions in request.distinct_items:
        yield from _kernel(problem)
        yield from check_program(problem, versions[0].program)
        yield from check_code(problem, versions[0].program)
    yield from _host(request)
    yield from _weights(request)


def check_code(problem: Problem, program: Program) -> Iterator[Error]:
    """The obstacles in a program's compute kernel."""
    yield from _computing(problem, program)
    yield from _size(program)


def check_program(problem: Problem, program: Program) -> Iterator[Error]:
    """The obstacles that another plan might not meet. If no plan of this kernel can be emitted, there are none."""
    if any(_machine(problem)) or any(_kernel(problem)):
        return
    for home in program.homes.values():
        if not is_dealt_in_order(home, problem.machine) and not _is_as_ttnn_has_it(home):
            yield _strange_pages(program, home.name)
    for tensor in {named.access.tensor for named in problem.accesses.values() if named.access.combine}:
        writers = [op for op in program.engines if any(_combines_with(each, tensor) for each in op.walk())]
        if len(writers) > 1:
            yield refuse(program, f"two movers would add to {tensor} at once. Pin one mover for all its stores.")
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


def _is_as_ttnn_has_it(home: PlacedTensor) -> bool:
    """In rows, or in tiles or shards of whole tiles, dealt in order."""
    if home.stored.format == ROWS:
        return home.page[0] == 1
    return not any(side % EDGE for side in home.page) and home.pitch == home.pages_across


def _strange_pages(program: Program, tensor: str) -> Error:
    return refuse(
        program,
        "the Metalium back end takes tensors whose pages are dealt in order, with no gap between their rows. "
        f"Use --layout {tensor}=dram.",
    )


def _combines_with(op: object, tensor: str) -> bool:
    return isinstance(op, flow.WriteOp) and op.access.data.tensor == tensor and bool(op.access.data.combine)


def _is_rectangle(peers: flow.Peers) -> bool:
    return (peers.columns == 1 or peers.x_step == 1) and (peers.rows == 1 or peers.y_step == 1)


def _machine(problem: Problem) -> Iterator[Error]:
    machine = problem.machine
    if machine.tile != (EDGE, EDGE) or problem.options.fidelity not in FIDELITIES or not machine.has_packer:
        yield Error(f"{machine.name} is not a chip of Tensix cores, which Metalium needs. Use wormhole or blackhole.")
    elif Mesh.of(machine):
        yield Error(
            f"this plan deals each tensor over all of {machine.name}'s chips, and on Metalium a chip reaches only its "
            f"own DRAM. Use --layout free, with no baseline and no pin for the level of chips. {_for_one_chip(machine)}"
        )
    elif len(machine.names) != 2:
        yield Error(
            f"{machine.name} has several chips, and its file has no table {machine.names[0]}.chips. "
            + _for_one_chip(machine)
        )
    elif machine.core.datapath.registers > _DST_BYTES:
        yield Error(f"{machine.name} has more registers than DST's {_DST_BYTES:,} bytes. Leave that setting out.")
    if machine.header.signals == "ordered":
        yield Error(f"Metalium's signals have names, and {machine.name} has signals=ordered. Leave that setting out.")


def _for_one_chip(machine: Machine) -> str:
    columns, rows = machine.array(machine.leaf).shape
    return f"For one of its chips, use -t wormhole or -t blackhole with --set chip.array.shape={columns}x{rows}."


def _kernel(problem: Problem) -> Iterator[Error]:
    if not problem.legalizes:
        yield refuse(problem.kernel, "this plan of release 0.1 leaves the movers no room to stage in. Plan it again.")
        return
    for op in problem.kernel.accesses:
        access = op.access.data
        is_store = isinstance(op, tile.StoreOp)
        storage, walk = problem.transfers.storage[access.tensor], problem.transfers.walk(access, is_store)
        if isinstance(walk, RunWalk) and math.prod(storage.shape) >= 1 << 31:
            yield refuse(
                op, f"{access.tensor} has 2**31 elements or more, and a mover's offsets have 32 bits. Split it."
            )
        if isinstance(storage.dtype, BlockFloat):
            if not problem.transfers.keeps_groups(access, is_store):
                yield refuse(
                    op,
                    f"{access.tensor} is {storage.dtype}, in which {EXPONENT_GROUP} neighbours share an exponent, and "
                    f"{access.tensor}[{', '.join(map(str, access.index))}] would part them. Pass bf16.",
                )
            elif access.valid != TRUE and access.fill != 0:
                yield refuse(op, f"a mover cannot fill lanes of {storage.dtype} with {access.fill:g}. Pass bf16.")


def _computing(problem: Problem, program: Program) -> Iterator[Error]:
    buffers = program.buffers
    for op in program.walk():
        if isinstance(op, flow.ComputeOp):
            yield from _group(op, buffers, problem)
        elif isinstance(op, flow.FillOp):
            dtype = buffers[op.slot.data.buffer].dtype
            if isinstance(dtype, BlockFloat) and (op.is_scalar or op.fill.data != 0):
                yield refuse(op, f"lanes of {dtype} share exponents, and cannot be masked so. Convert to bf16 first.")


def _size(program: Program) -> Iterator[Error]:
    buffers, groups = program.buffers, [op for op in tile.find(program, flow.ComputeOp) if not op.is_scalar]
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


def _group(op: flow.ComputeOp, buffers: dict[str, Buffer], problem: Problem) -> Iterator[Error]:
    slot = op.pack.slot.data
    target = buffers[slot.buffer]
    if slot.end == "front" or slot.offset != FALSE:
        yield refuse(op, f"Metalium packs only into the next slot of a queue, unlike {target.name}.")
    if isinstance(target.dtype, BlockFloat) and op.pack.accumulate.data != FALSE:
        yield refuse(op, f"the packer cannot accumulate in {target.dtype}. Accumulate in f32 or bf16.")
    if isinstance(target.dtype, BlockFloat) and target.layout[-1] == UNIT:
        yield refuse(op, f"a single column of {target.dtype} would share exponents with padding. Use bf16.")
    if not op.is_scalar and op.registers > problem.units.registers:
        yield refuse(op, f"these positions take {op.registers} tiles of DST. Pass them as a tensor.")
    for step_op in op.step_ops:
        if reason := _lack(step_op.step.data, op, buffers, problem):
            yield refuse(step_op, reason)


def _lack(step: Step, group: flow.ComputeOp, buffers: dict[str, Buffer], problem: Problem) -> str:
    """Why a step has no spelling, if it has none."""
    target = buffers[group.pack.slot.data.buffer]
    sources = [buffers[name] for name in step.buffers]
    if step.unit == SCALAR:
        is_known = step.instruction in scalars.INSTRUCTIONS
        return "" if is_known else f"{step.instruction} takes floats, and is given integers. Convert them first."
    if group.contraction and step.instruction == "dot":
        return _lack_of_dot(group.contraction.over.data, *sources, target=target)
    if isinstance(group.contraction, tile.ReduceOp) and step.instruction == "reduce":
        combine = group.contraction.combine.data
        is_known = step.unit != MATRIX or combine in POOLS
        return "" if is_known else f"Tensix cannot reduce by {combine}. Take it out of core.matrix.reductions."
    if step.instruction == "broadcast":
        return "" if step.unit == MATRIX else "Metalium broadcasts by adding. List add in core.matrix.elementwise."
    if step.unit == MATRIX and step.instruction not in ON_MATRIX:
        return f"Tensix's matrix unit has no {step.instruction}. Take it out of core.matrix.elementwise."
    if step.unit == VECTOR and not step.draws_line and not functions.call_for(step, problem.options.accumulate):
        return _lack_on_vector_unit(step)
    return ""


def _lack_on_vector_unit(step: Step) -> str:
    if step.instruction not in functions.INSTRUCTIONS:
        known = ", ".join(sorted(set(functions.INSTRUCTIONS) - {"copy", *GELUS}))
        return f"the Metalium back end has no {step.instruction}. Write it with these: {known}."
    if any(isinstance(operand, Immediate) for operand in step.operands):
        return f"Tensix's {step.instruction} takes no constant. Take it out of core.vector.immediates."
    key = "from_packer" if step.from_packer else "by_faces"
    return f"Metalium has no such form of {step.instruction}. Take it out of core.vector.{key}."


def _lack_of_dot(over: tuple[str, ...], lhs: Buffer, rhs: Buffer, *, target: Buffer) -> str:
    (rows, depth), plane = lhs.layout[-2:], target.layout[-2:]
    if depth in over and rows == plane[0] and rhs.layout[-2:] in ((depth, plane[1]), (plane[1], depth)):
        return ""
    return (
        f"the matrix unit cannot multiply {list(lhs.layout)} by {list(rhs.layout)} into {list(target.layout)}. "
        "Sum over one of the last two dimensions of each side."
    )


def _host(request: Request) -> Iterator[Error]:
    module, resident = request.module, offsets_in_arena(request)
    for launch, (problem, versions) in zip(module.launches, request.items, strict=True):
        for own, home in versions[0].program.homes.items():
            is_ttnns = launch.bound[own] not in resident
            if is_ttnns and is_dealt_in_order(home, problem.machine) and not _is_as_ttnn_has_it(home):
                yield _strange_pages(versions[0].program, launch.bound[own])
    if not any(isinstance(value, Tensor) for value in module.arguments.values()):
        yield Error(f"{module.name} takes no tensor, so op.py could not know the device. Pass it its output.")


def _weights(request: Request) -> Iterator[Error]:
    for name, variable in request.module.variables.items():
        if variable.value and variable.tensor.dtype is i64:
            values = np.asarray(variable.value())
            if (values != values.astype(np.int32)).any():
                yield Error(
                    f"{name} holds integers of more than 32 bits, which no ttnn tensor does. Make them smaller."
                )
