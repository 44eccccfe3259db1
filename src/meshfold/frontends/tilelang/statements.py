"""TIR's statements. Hints about threads, stages and layouts are passed over."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tilelang
from tilelang.ir import get_stmt_span
from tvm import tirx

from meshfold.dtypes import i32
from meshfold.frontends.lanes.loops import branches, counted, while_holding
from meshfold.frontends.lanes.values import Known, Symbolic
from meshfold.frontends.positions import is_lane
from meshfold.frontends.tilelang import regions
from meshfold.frontends.tilelang.expressions import constant, index_of, name_of, value_of
from meshfold.frontends.tilelang.program import THREAD_LEVEL, Program, line_of
from meshfold.ir.expr import Expr, ceil_div, expr, maximum, var

_HINTS = ("tvm_storage_sync", "assume", "device_assert", "device_assert_with_msg", "ptx_commit_group", "ptx_wait_group")
_TILELANG = str(Path(tilelang.__file__).parent)
_READS = 1
"""What a region says of itself if it is not written."""


def kernels_in(node: Any) -> Iterator[tuple[list[Any], Any]]:
    """Each `T.Kernel` in turn: the loops over its programs, and its body. Anything else comes with no loops."""
    loops = []
    while isinstance(node, tirx.For) and _bound_to(node).startswith("block"):
        loops.append(node)
        node = node.body
    if loops or not isinstance(node, tirx.SeqStmt | tirx.SBlockRealize | tirx.AttrStmt):
        yield loops, node
        return
    for inner in node.seq if isinstance(node, tirx.SeqStmt) else [getattr(node, "block", node).body]:
        yield from kernels_in(inner)


def _bound_to(loop: Any) -> str:
    """As "blockIdx.x", or nothing for a plain loop."""
    return "" if loop.thread_binding is None else str(loop.thread_binding.thread_tag)


def run_program(program: Program, loops: Sequence[Any], body: Any) -> None:
    for loop, axis in zip(loops, program.ids, strict=False):
        program.variables[loop.loop_var] = Symbolic(var(axis), (), i32)
    run(program, body)


def run(program: Program, node: Any) -> None:
    span = get_stmt_span(node)
    if span and not span.source_name.name.startswith(_TILELANG):  # One of its own macros has the line that used it.
        program.source = line_of(span)
    match type(node).__name__:
        case "SeqStmt":
            for inner in node.seq:
                run(program, inner)
        case "SBlockRealize":
            run(program, node.block.body)
        case "AttrStmt":
            run(program, node.body)
        case "Bind":
            _bind(program, node)
        case "BufferStore":
            program.write(node.buffer, index_of(program, node.indices), value_of(program, node.value))
        case "Evaluate":
            _evaluate(program, node.value)
        case "For" if node.kind == tirx.ForKind.PARALLEL:
            _parallel(program, node)
        case "For":
            _serial(program, node)
        case "While":
            _while(program, node)
        case "IfThenElse" if program.shape:
            _if_by_lane(program, node)
        case "IfThenElse":
            _if(program, node)
        case "AssertStmt" | "AllocBuffer" | "DeclBuffer":
            pass
        case kind:
            raise program.refuse(f"TileLang's {kind} is not supported. See docs/tilelang.md for what is.")


def _bind(program: Program, node: Any) -> None:
    if isinstance(node.value, tirx.Call) and name_of(node.value) == "launch_thread_idx":
        return  # To use it is refused.
    program.variables[node.var] = known = value_of(program, node.value)
    if isinstance(known, Symbolic) and not known.shape:
        program.draft.scalars[known.expr] = node.var.name


def _evaluate(program: Program, call: Any) -> None:
    if not isinstance(call, tirx.Call) or name_of(call) in _HINTS:
        return
    if name_of(call) not in regions.HANDLERS:
        raise program.refuse(
            f"T.{name_of(call)} is not supported. It may be code for single threads; see docs/tilelang.md."
        )
    regions.HANDLERS[name_of(call)](program, *call.args)


def _parallel(program: Program, loop: Any) -> None:
    (start,) = index_of(program, [loop.min])
    with program.over(constant(program, loop.extent, "the count of a T.Parallel")) as (position,):
        program.variables[loop.loop_var] = Symbolic(start + position, program.shape, i32)
        run(program, loop.body)


def _serial(program: Program, loop: Any) -> None:
    if _bound_to(loop):
        raise program.refuse(f"this loops over threads, {THREAD_LEVEL}")
    start, extent = index_of(program, [loop.min, loop.extent])
    stride = 1 if loop.step is None else constant(program, loop.step, "a loop's step")
    if any(map(is_lane, extent.variables)):
        raise program.refuse("this loop's count differs from lane to lane. Run to the largest, under an `if`.")
    carried = _carried_by(program, loop)

    def step(number: Expr, state: list[Known]) -> list[Known]:
        program.variables[loop.loop_var] = Symbolic(start + number * stride, program.shape, i32)
        return _with_contents(program, carried, state, lambda: run(program, loop.body))

    trips = program.simple(maximum(ceil_div(extent, stride), 0))
    if trips == expr(1):  # What it leaves in any buffer is then known.
        program.variables[loop.loop_var] = Symbolic(start, program.shape, i32)
        run(program, loop.body)
        return
    finals = counted(program, loop.loop_var.name, trips, list(carried.values()), step)
    program.contents |= zip(carried, finals, strict=True)


def _while(program: Program, loop: Any) -> None:
    carried = _carried_by(program, loop)

    def test(state: list[Known]) -> list[Known]:
        holds: list[Known] = []
        _with_contents(program, carried, state, lambda: holds.append(value_of(program, loop.condition)))
        return [*holds, *state]

    def body(state: list[Known]) -> list[Known]:
        return _with_contents(program, carried, state, lambda: run(program, loop.body))

    if program.shape:
        raise program.refuse("a `while` loop within T.Parallel is not supported. Use T.serial, and an `if`.")
    program.contents |= zip(carried, while_holding(program, list(carried.values()), test, body), strict=True)


def _carried_by(program: Program, loop: Any) -> dict[Any, Known]:
    """The buffers that it writes and that hold something already. Any other is of no use after a step."""
    written = {}

    def note(node: Any) -> None:
        if isinstance(node, tirx.BufferStore):
            written[node.buffer.data] = node.buffer
        elif isinstance(node, tirx.Call) and name_of(node) == "region" and node.args[1].value != _READS:
            written[node.args[0].buffer.data] = node.args[0].buffer

    tirx.stmt_functor.post_order_visit(loop.body, note)
    return {data: program.whole(buffer) for data, buffer in written.items() if data in program.contents}


def _with_contents(program: Program, buffers: Any, state: Sequence[Known], action: Callable[[], None]) -> list[Known]:
    """What the buffers hold after an action. The program's own contents are left as they were."""
    before, program.contents = program.contents, program.contents | dict(zip(buffers, state, strict=True))
    action()
    after, program.contents = program.contents, before
    return [program.shaped_like(after[data], first) for data, first in zip(buffers, state, strict=True)]


def _if_by_lane(program: Program, node: Any) -> None:
    """Within T.Parallel, both sides run, each under a mask."""
    condition, outer = value_of(program, node.condition), program.mask
    for test, side in ((condition, node.then_case), (program.apply("xor", condition, 1), node.else_case)):
        program.mask = program.apply("and", program.spread(outer), program.spread(test)) if outer else test
        if side is not None:
            run(program, side)
    program.mask = outer


def _if(program: Program, node: Any) -> None:
    """Each side runs on buffers of its own, and the condition then selects between those."""
    condition, before = value_of(program, node.condition), program.contents

    def after(side: Any) -> dict[Any, Known]:
        program.contents = dict(before)
        if side is not None:
            run(program, side)
        return program.contents

    sides = [partial(after, node.then_case), partial(after, node.else_case)]
    taken, other = (contents or {} for contents in branches(program, condition, sides))
    program.contents = other | taken
    for data, held in taken.items():
        if data in other and other[data] is not held:
            program.contents[data] = program.apply("select", condition, held, program.shaped_like(other[data], held))
