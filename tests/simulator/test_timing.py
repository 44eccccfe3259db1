"""Times that can be worked out by hand."""

import pytest
from support.machines import TEXTS

import meshfold as mf

ONE_BLOCK = {"fold": "", "blocks.m": 64, "blocks.n": 64, "blocks.k": 64}


def cycles(tmp_path, changes, size=64, pins=ONE_BLOCK):
    (tmp_path / "ring.toml").write_text(TEXTS["ring"])
    a = mf.Tensor((size, size), "f32")
    return mf.compile("matmul", a, a, target=tmp_path / "ring.toml", set=changes, pin=pins).timing.cycles


def test_one_core_reads_computes_and_writes_in_turn(tmp_path):
    reading, writing, computing = 2 * 64 * 64 * 4 / 32, 64 * 64 * 4 / 32, 8**3 * 100
    fast = {"core.datapath.registers": 256, "chip.memory.bytes_per_cycle": 1000, "core.matrix.cycles.default": 100}
    total = cycles(tmp_path, fast)
    # What is left is the latency of a few hops, and the packing of one last tile.
    assert 0 < total - (reading + computing + writing) < 40


def test_memory_latency_is_paid_once_each_way(tmp_path):
    slow, slower = (cycles(tmp_path, {"chip.memory.latency_cycles": n}) for n in (1000, 3000))
    assert slower - slow == pytest.approx(2 * 2000, abs=1)


def test_cores_contend_for_a_shared_bank(tmp_path):
    pins = {"fold": "m:4", "moves.b.share": "separate", "moves.b.hold": "", "blocks.m": 16, "blocks.n": 64}
    traffic = (1 + 4 + 1) * 64 * 64 * 4
    assert cycles(tmp_path, {"chip.memory.banks": [[0, 0]], "chip.memory.bytes_per_cycle": 1}, pins=pins) >= traffic
