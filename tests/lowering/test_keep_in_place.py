import numpy as np
import pytest
from support.device_kernels import added
from support.stages import TWO_BY_TWO, bf16

import meshfold as mf

STRIPS = {"fold": "m:4", "blocks.m": 32, "blocks.n": 64, "deal": "blocked", "along": "x", "width": 2}


@pytest.mark.parametrize(
    ("changes", "is_in_place"),
    [({}, True), ({"deal": "cyclic"}, False), ({"blocks.n": 32}, False), ({"along": "y"}, False)],
)
def test_only_a_cores_own_shard_in_its_own_order_is_a_queue(changes, is_in_place):
    x, y = np.random.default_rng(0).integers(-50, 50, (2, 256, 64)).astype(bf16(1).dtype.numpy)
    compiled = mf.compile(added, x, y, layout="l1", pin=STRIPS | changes, **TWO_BY_TWO)
    shards = {buffer.shard for buffer in compiled._launches[0].program.buffers.values() if buffer.shard}
    assert len(shards) == 3 * is_in_place
    np.testing.assert_array_equal(compiled(x, y), x + y)
