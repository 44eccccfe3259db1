import json
import os
import re
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from support.runs import as_json, meshfold

from meshfold.backends import BACKENDS
from meshfold.ir.text import from_text
from meshfold.machine.load import machine_file

MATMUL = ["matmul", "-t", "wormhole", "-i", "a=100x70:bf16", "-i", "b=70X50:BF16"]


def test_run_prints_one_object_and_saves_the_arrays(tmp_path):
    result = as_json("run", *MATMUL, "--save", tmp_path / "out.npz")
    assert result["ok"] and result["max_error"] <= result["tolerance"]
    assert result["cycles"] >= result["bound_cycles"] > 0
    assert {
        "seconds",
        "model_cycles",
        "utilization",
        "dram_bytes",
        "scratchpad_bytes",
        "bottleneck",
        "plan",
    } < result.keys()
    saved = np.load(tmp_path / "out.npz")
    error = np.abs(saved["out0"] - saved["a"].astype(float) @ saved["b"]).max()
    assert error == pytest.approx(result["max_error"])


def test_an_exponential_that_overflows_is_no_failure(call):
    arguments = ["-i", "a=64x1024:f32", "-i", "b=1024x64:f32", "-i", "activation=silu"]
    assert call("run", "matmul", "-t", "wormhole", *arguments)[0] == 0


def test_plan_describes_the_mapping(call):
    status, out, _ = call("plan", "matmul", "-t", "wormhole", "-i", "a=1024x1024:bf16", "-i", "b=1024x1024:bf16")
    assert status == 0
    for phrase in (
        "core grid",
        "blocks",
        "multicasts",
        "scratchpad",
        "simulated",
        "lower bound",
        "bottleneck",
        "runners-up",
        "against silicon, median (90th percentile): ",
    ):
        assert phrase in out


def test_a_result_has_the_errors_of_what_it_leans_on(call):
    sizes = "-i", "a=32x4096:bf16", "-i", "b=4096x4096:bf16", "--no-tune", "--json"
    known, unknown = (json.loads(call("plan", "matmul", "-t", name, *sizes)[1]) for name in ("wormhole", "softhier"))
    stated = tomllib.loads(machine_file("wormhole").read_text())["errors"]["dram"]
    assert known["accuracy"]["dram"] == {"median": stated[0], "p90": stated[1]} and "vector" not in known["accuracy"]
    assert set(unknown["accuracy"].values()) == {None}


def test_a_place_in_the_first_column_is_no_hexadecimal_number(call):
    _, out, _ = call("plan", *MATMUL, "--json", "--no-tune", "--pin", "swap_from=0x3")
    assert json.loads(out)["plan"]["launches"][0]["levels"]["core"]["swap_from"] == "0x3"


def test_wrong_values_exit_1(call, monkeypatch):
    from meshfold.simulator.values.compute import Datapath

    sound = Datapath.run
    monkeypatch.setattr(Datapath, "run", lambda *arguments: sound(*arguments) * np.float32(1.02))
    status, out, _ = call("run", *MATMUL)
    assert status == 1 and re.search(r"WRONG: .* off by [2-9][.\d]*% of the result", out)


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("layer_norm -i x=32x4096:f32:1000..1002", "even zeros would pass"),
        ("matmul -i a=32x8192:bf16:0..3 -i b=8192x32:bf16:1..3 --pin blocks.k=32 --pin fold=m:1", "would hide a fault"),
    ],
)
def test_values_far_off_within_a_vast_tolerance_are_not_called_right(arguments, why, call):
    command = ["run", *arguments.split(), "-t", "wormhole", "--no-tune", "--accumulate"]
    result = json.loads(call(*command, "bf16", "--json")[1])
    assert result["ok"] is None and result["relative_error"] > 0.05 and why in result["unchecked"]
    assert re.search(r"cannot be checked: .*--accumulate f32", call(*command, "bf16")[1])
    assert json.loads(call(*command, "f32", "--json")[1])["ok"]


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_scatter_whose_indices_repeat_may_keep_any_of_its_rows(is_broken, call, tmp_path, monkeypatch):
    from meshfold.ir.access import Access

    (tmp_path / "scatter.py").write_text(
        "import meshfold as mf\n"
        "@mf.kernel\n"
        "def scatter(x, rows):\n"
        "    y = mf.empty(x.shape, x.dtype)\n"
        "    for m, n in mf.grid(m=128, n=32):\n"
        "        y[rows[m], n] = x[m, n]\n"
        "    return y\n"
    )
    if is_broken:
        sound = Access.write
        monkeypatch.setattr(Access, "write", lambda *given: sound(*given[:4], given[4][::-1], *given[5:]))
    inputs = ["-i", "x=128x32:f32", "-i", "rows=128:i32:0..15", "--pin", "fold=m:4"]
    for seed in range(3):
        assert call("run", f"{tmp_path}/scatter.py:scatter", "-t", "wormhole", *inputs, "--seed", seed)[0] == is_broken


def test_a_full_disk_is_no_fault_of_ours():
    if not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    with open("/dev/full", "w") as full:
        finished = subprocess.run(
            [sys.executable, "-m", "meshfold", "targets", "wormhole"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (finished.returncode, finished.stderr) == (2, "error: cannot write the output: No space left on device.\n")


def test_emit_reads_back_and_spares_other_files(call, tmp_path):
    arguments = ["emit", *MATMUL, "--to", "mlir", "-o", tmp_path]
    assert call(*arguments)[0] == call(*arguments, "--pin", "fold=m:2")[0] == 0
    assert from_text((tmp_path / "program.mlir").read_text())[0].engines
    (tmp_path / "program.mlir").write_text("mine")
    assert call(*arguments)[0] == 2
    assert (tmp_path / "program.mlir").read_text() == "mine"


def test_every_key_of_a_saved_plan_can_be_pinned(call, tmp_path):
    from meshfold.support.documents import flatten

    _, out, _ = call("plan", *MATMUL, "--json", "--save-plan", tmp_path / "plan.json")
    (launch,) = json.loads((tmp_path / "plan.json").read_text())["launches"]
    pins = [part for key, value in flatten(launch) for part in ("--pin", f"launches.0.{key}={value}")]
    assert json.loads(call("plan", *MATMUL, "--json", *pins)[1]) == json.loads(out)


def test_targets_prints_a_file_that_works(call, tmp_path):
    assert "blackhole-120" in call("targets")[1]
    assert call("targets", "wormhole")[1] == machine_file("wormhole").read_text()
    (path := tmp_path / "my chip é.toml").write_bytes(
        call("targets", "wormhole")[1].replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert call("plan", *MATMUL, "--json")[1] == call("plan", *MATMUL, "-t", path, "--json")[1]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["-t", "wormhol"], "unknown target 'wormhol'. Did you mean 'wormhole'?"),
        (["--set", "core.memory.sise=1"], "Did you mean 'size'?"),
        (["--set", "chip.networks.noc.hop_cycles=1"], "unknown network 'noc'. Did you mean 'noc"),
        (["--set", "core.vector.cycles.expp=1"], "Did you mean 'exp'?"),
        (["--set", "format=2"], "format 2 is not one"),
        (["--baseline", "TTNN"], "Did you mean 'ttnn'?"),
        (["--pin", "core.block.m=32"], "Did you mean 'core.blocks.m'?"),
        (["--pin", "blocks.m=33"], "multiples of 32"),
        (["--pin", "moves.a.share=broadcast"], "'separate', 'multicast' or 'forward'"),
        (["-i", "bias=49:bf16"], "the product has 50 columns"),
        (["-i", "bias=50:bf17"], "-i bias=50:bf17: unknown type"),
        (["-i", "bais=50:bf16"], "Did you mean 'bias'?"),
        (["-i", "bias=missing.npy"], "No such file"),
        (["-i", "transpose_b=true"], "a has 70 columns to b's 50 rows"),
        (["--fidelity", "HiFi5"], "LoFi, HiFi2"),
        (["--layout", "d=l1"], "unknown tensor 'd'"),
        (["--plan", "nowhere.json"], "cannot read nowhere.json"),
    ],
)
def test_bad_input_exits_2_with_the_remedy(call, extra, message):
    status, out, err = call("plan", *MATMUL, *extra, "--json")
    assert status == 2
    assert message in err and message in json.loads(out)["error"] and "Traceback" not in err


def test_help_loads_nothing_heavy():
    finished = meshfold("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "plan" in finished.stdout and "typer" in finished.stderr
    assert not any(name in finished.stderr for name in ("numpy", "xdsl", "numba", "pydantic"))


def test_help_names_every_back_end(call):
    assert all(name in call("emit", "--help")[1] for name in BACKENDS)
