"""The value simulator reports each way of breaking a sound Program."""

from dataclasses import replace

import pytest
from support.cases import case, verdict
from support.runs import best
from xdsl.rewriter import Rewriter

from meshfold.errors import Fault
from meshfold.ir import flow, tile
from meshfold.ir.attributes import ExprAttr
from meshfold.simulator.timing.run import run_timing

EXAMPLE = case("matmul", a=(64, 200), b=(200, 256))
PINS = {"fold": "m:2 n:2", "blocks.m": 32, "blocks.n": 64, "blocks.k": 64, "moves.a.hold": "n", "moves.b.hold": ""}
PINS |= {"order": "m n", "moves.a.share": "multicast", "moves.b.share": "multicast"}
PINS |= {f"moves.{name}.{key}": value for name in "ab" for key, value in (("ahead", False), ("mover", "reader"))}


@pytest.fixture(scope="module")
def sound():
    problem, trial = best(EXAMPLE, "small-wormhole", PINS)
    assert verdict(EXAMPLE, trial.program, problem.machine).ok
    return trial.program, problem.machine


@pytest.fixture
def program(sound):
    return sound[0].clone()


@pytest.fixture
def run(sound, program):
    return lambda: [verdict(EXAMPLE, program, sound[1], seed) for seed in range(5)]


def first(program, kind, subject=None):
    return next(op for op in tile.find(program, kind) if subject is None or op.subject.data == subject)


@pytest.mark.parametrize(
    ("kind", "subject", "message"),
    [
        (flow.WaitOp, "b", "uses a slot of b that it has not waited for"),
        (flow.ReserveOp, "b", "uses a slot of b that it has not reserved"),
        (flow.AcquireOp, "b_ready", "has not set aside"),
        (flow.AcquireOp, "b_valid", "nothing has landed|has not set aside"),
        (flow.AwaitOp, None, "before awaiting the reads|nothing has landed"),
        (flow.PopOp, "b", r"(?s)deadlock:.*reader of core \(0, 0\) waits for 1 free in queue b"),
    ],
)
def test_a_dropped_operation(program, run, kind, subject, message):
    Rewriter.erase_op(first(program, kind, subject))
    with pytest.raises(Fault, match=message):
        run()


def test_overlapping_buffers(program, run):
    program.declare(replace(program.buffers["a"], address=program.buffers["b"].address))
    with pytest.raises(Fault, match=r"reads \w+, which overlaps"):
        run()


def test_a_buffer_in_reserved_memory(program, run):
    program.declare(replace(program.buffers["a"], address=0))
    with pytest.raises(Fault, match="outside the usable"):
        run()


def test_a_queue_too_shallow(sound, program, run):
    program.declare(replace(program.buffers["a"], slots=2))
    with pytest.raises(Fault, match="needs 3 slots of a at once, but that queue has only 2"):
        run()
    with pytest.raises(Fault, match="deadlock"):
        run_timing(program, sound[1])


def test_a_read_past_the_tensor(program, run):
    read = first(program, flow.ReadOp)
    read.span = flow.SpanAttr(tuple(extent._replace(origin=extent.origin + 64) for extent in read.span.data))
    with pytest.raises(Fault, match="is outside dimension"):
        run()


def test_padding_left_unmasked(program, run):
    Rewriter.erase_op(first(program, flow.PadOp))
    assert not any(result.ok for result in run())


def test_an_accumulator_never_started(program, run):
    pack = next(op for op in tile.find(program, flow.PackOp) if op.accumulate.data.variables)
    pack.accumulate = ExprAttr(pack.accumulate.data + 1)
    with pytest.raises(Fault, match="nothing has landed"):
        run()
