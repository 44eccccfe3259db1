"""An engine's program: each of its operations in turn, as a call to the runtime or a nest of loops."""

from collections.abc import Iterable

from xdsl.ir import Operation

from meshfold.backends.c import compute, scalars, transfers
from meshfold.backends.c.writer import Writer
from meshfold.backends.interface import unexpected
from meshfold.ir import flow
from meshfold.ir.expr import TRUE, expr


def engine_function(code: Writer, engine: flow.EngineOp, head: str) -> list[str]:
    for number, name in enumerate(code.problem.kernel.dims):
        code.line(f"const int64_t {code.length(name)} = mf_length(self, {number});")
    _scope(code, engine, code.locate(engine.engine.data.level))
    return code.function(head)


def _scope(code: Writer, scope: flow.Scope, variables: frozenset[str]) -> None:
    with code.naming(scope, variables):
        _statements(code, scope.block.ops, variables)


def _statements(code: Writer, ops: Iterable[Operation], variables: frozenset[str]) -> None:
    for op in ops:
        match op:
            case flow.ForOp():
                code.extents[op.variable.data] = 1  # If one pass needs no loop, its counter reads as 0.
                with code.block() if op.count.data == TRUE else code.loop(op.variable.data, op.count.data):
                    _scope(code, op, variables | {op.variable.data})
            case flow.IfOp():
                with code.when(op.condition.data):
                    _statements(code, op.block.ops, variables)
            case flow.InterleaveOp():  # One processor stands for both units.
                _statements(code, op.block.ops, variables)
            case flow.ReserveOp() | flow.PushOp() | flow.WaitOp() | flow.PopOp():
                _call(code, op, code.buffer(op.subject.data), code.text(op.count.data))
            case flow.AcquireOp():
                _call(code, op, code.name(op.subject.data, "semaphore"), code.text(op.count.data))
            case flow.SignalOp():
                _call(code, op, code.name(op.subject.data, "semaphore"), _peers(code, op.peers.data))
            case flow.AwaitOp():
                _call(code, op, f"MF_{op.transfers.data.upper()}")
            case flow.SendOp() | flow.CollectOp():
                source = code.buffers[op.source.data.buffer]
                slots = [code.address(op.source.data), code.address(op.target.data), str(source.slot_bytes)]
                summed = [scalars.tag(source.dtype)] if isinstance(op, flow.CollectOp) else []
                _call(code, op, *slots, *summed, _peers(code, op.peers.data))
            case flow.ReadOp() | flow.WriteOp():
                transfers.tensor_transfer(code, op)
            case flow.CopyInOp() | flow.CopyOutOp():
                transfers.staged_transfer(code, op)
            case flow.ComputeOp():
                compute.compute(code, op)
            case flow.MaskOp():
                compute.mask(code, op)
            case flow.PadOp() | flow.FenceOp() | flow.ConfigureOp():
                pass  # Padding is never read, and one processor does all of an engine's work, in order.
            case _:
                raise unexpected(op, "the C back end")


def _call(code: Writer, op: Operation, *arguments: str) -> None:
    code.line(f"mf_{op.name.removeprefix('flow.')}(self, {', '.join(arguments)});")


def _peers(code: Writer, peers: flow.Peers) -> str:
    fields = (peers.x, peers.y, *map(expr, (peers.columns, peers.rows, peers.x_step, peers.y_step)))
    return f"(mf_peers){{{code.name(peers.level, 'level')}, {', '.join(map(code.text, fields))}}}"
