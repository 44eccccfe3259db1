import pytest
from support.stages import all_of, matmul_around

from meshfold.ir import flow

STREAMED = {"moves.b.share": "separate", "moves.b.ahead": True, "moves.b.depth": 3, "moves.b.mover": "reader"}


@pytest.mark.parametrize(("other", "overlaps"), [("writer", True), ("reader", False)])
def test_two_reads_are_in_flight_only_on_a_mover_of_their_own(other, overlaps):
    _, program = matmul_around("insert-transfers", STREAMED | {"moves.a.mover": other, "moves.a.ahead": False})
    assert sum(read.access.data.tensor == "b" for read in all_of(program, flow.ReadOp)) == 2
    assert any("earlier" in str(op) for op in all_of(program, flow.AwaitOp)) == overlaps
