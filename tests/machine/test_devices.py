"""IBM's device files become machines."""

import re

import pytest
from support.cases import case
from support.devices import EXTRA_LEVEL, JOINED, TWO_CORES, device
from support.mutations import mutants
from support.runs import best, checked

from meshfold.errors import Error
from meshfold.ir import flow, tile
from meshfold.machine.device_file import as_machine_file
from meshfold.machine.load import load_machine

PRODUCT = case("matmul", "f16", a=(16, 128), b=(128, 128))


def test_a_device_gives_its_sizes_rates_and_units():
    machine = load_machine("examples/spyre/device.mlir")
    memory, datapath = machine.memory("core"), machine.core.datapath
    assert machine.instances("core") == 2
    assert (memory.name, memory.size, memory.bytes_per_cycle, memory.transfer_bytes) == ("SPAD", 262144, 64, 128)
    assert (machine.movers("core", inward=True), machine.movers("core", inward=False)) == (["FETCH"], ["FLUSH"])
    assert (datapath.units, datapath.registers, datapath.tile) == (("LOAD", "SIMD", "STORE"), 4096, (1, 64))


def test_only_what_the_device_leaves_out_is_assumed():
    given, bare = device(TWO_CORES).header.assumed, device(EXTRA_LEVEL).header.assumed
    assert "clock_ghz" in given
    assert "core.memory.bytes_per_cycle" in set(bare) - set(given)
    assert "clock_ghz" not in load_machine("examples/spyre/device.mlir", {"clock_ghz": 2}).header.assumed


def test_spyre_has_its_published_peaks():
    spyre = load_machine("spyre")
    corelets, step = spyre.instances("core") * spyre.core.datapath.count, spyre.matrix.shape
    assert corelets * 2 * step[0] * step[1] * step[2] / spyre.seconds(1) == pytest.approx(98.304e12)
    assert spyre.peak_bandwidth / spyre.seconds(1) == pytest.approx(204.8e9, rel=1e-4)


def test_blocks_are_routed_through_one_more_memory():
    machine = device(EXTRA_LEVEL)
    program = checked(PRODUCT, machine).program
    transfers = flow.TensorTransferOp | flow.StagedTransferOp
    moved = {op.engine.data.name: {each.name for each in tile.find(op, transfers)} for op in program.engines}
    assert machine.core.datapath.count == 2
    assert moved == {
        "MNILU": {"flow.read"},
        "L2LU": {"flow.copy_in"},
        "compute": set(),
        "L2SU": {"flow.copy_out"},
        "MNISU": {"flow.write"},
    }


def test_cores_exchange_blocks_only_where_a_path_joins_them():
    pins = {"fold": "n:2", "moves.a.share": "forward"}
    assert any(tile.find(checked(PRODUCT, device(JOINED), pins).program, flow.SendOp))
    for refused in (pins, {"fold": "k:2"}):
        with pytest.raises(Error, match="no path joins one core to another"):
            best(PRODUCT, device(TWO_CORES), refused)


def test_blocks_are_whole_transfers():
    coarse = device(TWO_CORES.replace("array<i64: 128>", "array<i64: 256>"))
    with pytest.raises(Error, match="multiples of 128 along k"):
        best(PRODUCT, coarse, {"blocks.k": 64})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("datapath #dma %fetch to %spad : exec_unit, memory", "", "22:13: no path leads from DRAM to SIMD, .* FETCH"),
        ("datapath #dma %spad to %flush : memory, exec_unit", "", "14:11: no path leads from SIMD to DRAM"),
        ("%dram to %fetch", "%dram to %fech", "24:28: unknown resource '%fech'. Did you mean '%fetch'"),
        ("%dram to %fetch : memory", "%dram to %fetch : port", "24:37: DRAM is of type memory, not port"),
        ("memory #scratchpad", 'memory {kind = "SPAD", size = 1024}', "All compute units must be alike"),
        ("ktdf_arch.device", "ktdf_arch.devise", "has no ktdf_arch.device"),
    ],
)
def test_refusals(old, new, message):
    with pytest.raises(Error, match=message):
        device(TWO_CORES.replace(old, new, 1))


def test_a_device_may_be_imported(tmp_path):
    (tmp_path / "real.mlir").write_text(TWO_CORES)
    (tmp_path / "kernel.mlir").write_text('module { ktdf_arch.device @two_cores import("real.mlir") }')
    (tmp_path / "loop.mlir").write_text('ktdf_arch.device @two_cores import("loop.mlir")')
    assert load_machine(tmp_path / "kernel.mlir").instances("core") == 2
    with pytest.raises(Error, match=r"loop\.mlir:1:29: an imported device cannot import"):
        load_machine(tmp_path / "loop.mlir")


@pytest.mark.parametrize("text", [JOINED, EXTRA_LEVEL], ids=["joined", "extra-level"])
def test_damaged_files_are_read_or_refused_with_their_place(text):
    for mutant in mutants(text, 150):
        try:
            as_machine_file(mutant, "device.mlir")
        except Error as error:
            assert re.match(r"device\.mlir:\d+:\d+: ", str(error)), error
