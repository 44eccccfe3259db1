from itertools import pairwise

from support.stages import TWO_BY_TWO, matmul_around


def test_buffers_lie_apart_aligned_and_above_what_is_reserved():
    reserved = TWO_BY_TWO["set"] | {"core.memory.reserved": 1001}
    before, program = matmul_around("assign-addresses", set=reserved)
    assert {buffer.address for buffer in before.buffers.values()} == {-1}
    buffers = sorted(program.buffers.values(), key=lambda buffer: buffer.address)
    assert buffers[0].address == 1024
    assert all(low.address + low.nbytes <= high.address for low, high in pairwise(buffers))


def test_a_shard_lies_below_the_buffers():
    plain, sharded = (matmul_around("assign-addresses", layout={"a": at})[1] for at in ("dram", "l1"))
    lowest = [min(buffer.address for buffer in each.buffers.values()) for each in (plain, sharded)]
    assert lowest[1] - lowest[0] == 128 * 256 * 2 // 4
