"""Writes into part of a tensor, and state that outlives a call."""

import copy

import numpy as np
import pytest
from support.stages import TWO_BY_TWO

import meshfold as mf

torch = pytest.importorskip("torch")
nn = torch.nn

CPU = {"target": "cpu", "tune": False}
TARGETS = pytest.mark.parametrize("steering", [CPU, TWO_BY_TWO], ids=["cpu", "wormhole"])
CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""A few chained sums of up to a hundred f32 terms of size 1."""


pytestmark = pytest.mark.usefixtures("inference")


class Attending(nn.Module):
    """One token of each sequence, each at a length of its own."""

    def __init__(self, capacity=70):
        super().__init__()
        self.mix = nn.Linear(16, 48)
        self.register_buffer("keys", torch.zeros(3, 1, capacity, 16))
        self.register_buffer("values", torch.zeros(3, 1, capacity, 16))

    def forward(self, x, lengths):
        q, k, v = self.mix(x).chunk(3, -1)
        self.keys[torch.arange(3), 0, lengths] = k
        self.values[torch.arange(3), 0, lengths] = v
        seen = torch.arange(self.keys.shape[2]) <= lengths[:, None, None, None]
        return nn.functional.scaled_dot_product_attention(q[:, None, None], self.keys, self.values, seen)


@TARGETS
@pytest.mark.parametrize("way", ["module", "torch.compile"])
@pytest.mark.slow
def test_a_cache_is_written_in_place(way, steering):
    module, planned, lengths = Attending(), [], torch.tensor([0, 30, 66])
    reference = copy.deepcopy(module)
    if way == "module":
        planned.append(run := mf.compile(module, torch.zeros(3, 16), lengths, **steering))
    else:
        torch.compiler.reset()
        run = torch.compile(module, backend="meshfold", options=steering | {"planned": planned})
    for step in range(4):
        torch.testing.assert_close(run(x := torch.randn(3, 16), lengths + step), reference(x, lengths + step), **CLOSE)
    (model,) = planned
    assert "+".join(launch.plan.kernel for launch in model._launches) == "matmul+scatter+scatter+attention"
    with pytest.raises(mf.Error, match="outside"):
        run(x, lengths + 4)


def test_only_the_filled_part_of_a_cache_is_read():
    def traffic(length):
        lengths, pin = torch.tensor([length] * 3), {"launches.3.blocks.n": 128}
        return mf.compile(Attending(2048), torch.zeros(3, 16), lengths, pin=pin, **TWO_BY_TWO).timing

    assert traffic(100).dram_bytes < traffic(2000).dram_bytes / 2


def _twice(x, ids):
    before = x.sum(0)
    x[ids] = before
    between = x * 1
    x[1:4, ::2] += 1
    return before, between, x.amax(1)


WRITES = {
    "index_put": lambda x, ids: x.index_put((ids,), x[:3] * 2) + x,
    "accumulate": lambda x, ids: x.index_put((ids // 4, ids), x[0, :3], accumulate=True),
    "index_copy": lambda x, ids: x.index_copy_(1, ids, x[:, :3] + 1) * 1,
    "index_add": lambda x, ids: x.index_add(0, ids % 2, x[4:7], alpha=2),
    "slice_scatter": lambda x, ids: x.slice_scatter(x[:, :4].exp(), 1, 3, 11, 2),
    "select_scatter": lambda x, ids: x.select_scatter(x[0] + 1, 0, -2),
    "scatter": lambda x, ids: x.scatter(1, ids[None].expand(9, 3), 5.0),
    "scatter_add": lambda x, ids: x.scatter_add(0, ids[:, None].expand(3, 40) % 2, x),
    "negative": lambda x, ids: x.index_put((-1 - ids,), x[0]),
    "twice": _twice,
}


@TARGETS
@pytest.mark.parametrize("name", WRITES)
def test_writes(name, steering):
    module, x, ids = nn.Module(), torch.randn(9, 40), torch.tensor([7, 0, 5])
    module.forward = WRITES[name]
    ours, theirs = x.clone(), x.clone()
    torch.testing.assert_close(mf.compile(module, x, ids, **steering)(ours, ids), module(theirs, ids), **CLOSE)
    torch.testing.assert_close(ours, theirs, **CLOSE)


@TARGETS
def test_onnx_scatters(steering, tmp_path):
    graphs = pytest.importorskip("support.graphs")
    path = graphs.saved(
        tmp_path, "float[6,5] x, int64[2,1] at, float[2,5] new", "float[] y", "y = ScatterND(x, at, new)"
    )
    x, at, new = np.arange(30, dtype=np.float32).reshape(6, 5), np.array([[4], [-5]]), np.ones((2, 5), np.float32)
    np.testing.assert_array_equal(
        mf.compile(path, **steering)(x, at, new), np.where(np.arange(6)[:, None] % 3 == 1, 1, x)
    )
    assert x[4, 0] == 20
