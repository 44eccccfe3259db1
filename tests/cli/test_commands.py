import json

import numpy as np
import pytest
from support.runs import as_json, meshfold

from meshfold.compiler import BACKENDS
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
        "not calibrated against silicon: f32-accumulation",
    ):
        assert phrase in out


def test_wrong_values_exit_1(call, tmp_path):
    (tmp_path / "steps.py").write_text(
        "import meshfold as mf\n"
        "@mf.kernel\n"
        "def sum_of_block_maxima(x):\n"
        "    y = mf.empty((32,), 'f32')\n"
        "    for m in mf.grid(m=32):\n"
        "        total = mf.zeros(m)\n"
        "        for n in mf.loop(n=128):\n"
        "            total += x[m, n].max(n)\n"
        "        y[m] = total\n"
        "    return y\n"
    )
    status, out, _ = call(
        "run",
        f"{tmp_path}/steps.py:sum_of_block_maxima",
        "-t",
        "wormhole",
        "-i",
        "x=32x128:f32",
        "--pin",
        "blocks.n=32",
    )
    assert status == 1 and "WRONG" in out


def test_emit_reads_back_and_spares_other_files(call, tmp_path):
    arguments = ["emit", *MATMUL, "--to", "mlir", "-o", tmp_path]
    assert call(*arguments)[0] == call(*arguments, "--pin", "fold=m:2")[0] == 0
    assert from_text((tmp_path / "program.mlir").read_text())[0].engines
    (tmp_path / "program.mlir").write_text("mine")
    assert call(*arguments)[0] == 2
    assert (tmp_path / "program.mlir").read_text() == "mine"


def test_every_key_of_a_saved_plan_can_be_pinned(call, tmp_path):
    from meshfold.documents import flatten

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
