import pytest
from support.stages import bf16, nest_of

from meshfold.ir import flow
from meshfold.lowering.share_block import Phase, share_block


def parts_in(share):
    """What each of a row of four cores does to get a block of `a`, in order."""
    pin = {"fold": "n:4", "moves.a.share": share, "moves.a.fetcher": "first", "moves.a.mover": "reader"}
    nest = nest_of("matmul", bf16(32, 64), bf16(64, 128), set={"chip.array.shape": "4x1"}, pin=pin)
    program = flow.Program("test", flow.Options(), [flow.FenceOp()])
    phases, fetches = share_block(program, nest, "core", nest.problem.accesses["a"], "a", [])
    phases[Phase.READ] = flow.when(fetches, flow.AwaitOp("reads"))
    ops = [op for phase in sorted(phases) for op in phases[phase]]
    return [", ".join(words_for(ops, {"core.x": x, "core.y": 0})) for x in range(4)]


def words_for(ops, core):
    for op in ops:
        match op:
            case flow.IfOp():
                if op.condition.data.at(core):
                    yield from words_for(op.block.ops, core)
            case flow.SignalOp():
                yield f"{op.subject.data} to {name_of(op.peers.data, core)}"
            case flow.AcquireOp():
                yield f"{op.count.data} {op.subject.data} from {name_of(op.peers.data, core)}"
            case flow.SendOp():
                yield f"send to {name_of(op.peers.data, core)}"
            case flow.AwaitOp():
                yield f"await {op.transfers.data}"
            case _:
                yield op.name.removeprefix("flow.")


def name_of(peers, core):
    return "all" if peers.are_many else peers.x.at(core)


@pytest.mark.parametrize(
    ("share", "expected"),
    [
        ("separate", ["reserve, await reads, push"] * 4),
        (
            "multicast",
            [
                "reserve, await reads, 3 a_ready from all, send to all, await sends, a_valid to all, push",
                *["reserve, a_ready to 0, 1 a_valid from 0, push"] * 3,
            ],
        ),
        (
            "forward",
            [
                "reserve, await reads, 1 a_ready from 1, send to 1, await sends, a_valid to 1, push",
                "reserve, a_ready to 0, 1 a_valid from 0, 1 a_ready from 2, send to 2, await sends, a_valid to 2, push",
                "reserve, a_ready to 1, 1 a_valid from 1, 1 a_ready from 3, send to 3, await sends, a_valid to 3, push",
                "reserve, a_ready to 2, 1 a_valid from 2, push",
            ],
        ),
    ],
)
def test_a_block_is_sent_only_into_room_and_pushed_only_once_it_has_arrived(share, expected):
    assert parts_in(share) == expected
