"""TTNN's rules, and the simulator's agreement with silicon on its programs."""

import statistics
import subprocess
import sys

import pytest
from silicon import gemm, transfers
from silicon.measurements import DATA, machine_for, preset_of, read_table
from support.cases import case, verdict
from support.machines import machine

import meshfold as mf
from meshfold.ir.flow import Options
from meshfold.library import matmul
from meshfold.lowering.pipeline import lower
from meshfold.plan.problem import Problem
from meshfold.search.baselines import ttnn
from meshfold.search.baselines.ttnn_matmul import default_config
from meshfold.search.placements import Boundary

PRODUCTS = read_table(DATA / "gemm.csv")


def test_the_default_rule_gives_the_published_blocks():
    rows = [row for row in PRODUCTS if row["config_origin"] == "recomputed_from_ttnn_heuristic"]
    assert len(rows) > 50
    for row in rows:
        m, k, n = gemm.shape_of(row)
        kernel = matmul.trace({"a": mf.Tensor((m, k), row["dtype"]), "b": mf.Tensor((k, n), row["dtype"])}).kernel
        problem = Problem.of(kernel, machine_for(preset_of(row), ()), Options(accumulate="bf16"))
        assert default_config(problem) == gemm.config_of(row), row


@pytest.mark.parametrize(
    "example",
    [
        case("matmul", a=(200, 128), b=(128, 300), bias=(300,)),
        case("matmul", a=(20, 128), b=(128, 400)),
        case("matmul", a=(2, 900, 70), b=(70, 64)),
        case("attention", q=(1, 2, 256, 32), k=(1, 2, 256, 32), v=(1, 2, 256, 32)),
        case("attention", q=(1, 4, 200, 32), k=(1, 2, 200, 32), v=(1, 2, 200, 32), causal=True),
        case("decode", q=(1, 8, 1, 32), k=(1, 2, 500, 32), v=(1, 2, 500, 32)),
    ],
    ids=["2d", "1d-in0", "1d-in1", "attention", "causal", "decode"],
)
def test_its_programs_give_the_right_values(example):
    problem = Problem.of(example.kernel, machine("small-wormhole"))
    assert verdict(example, lower(problem, ttnn(problem, Boundary())), problem.machine).ok


@pytest.mark.parametrize("chip", ["wormhole", "blackhole"])
@pytest.mark.slow
def test_matmuls_left_out_of_the_fit_are_predicted(chip):
    rows = [row for row in PRODUCTS if preset_of(row) == chip]
    unseen = [row for row in rows if gemm.shape_of(row) not in gemm.fitted_shapes(rows) and int(row["M"]) < 4000]
    errors = [abs(gemm.experiment(row).predict() / float(row["math_cycles"]) - 1) for row in unseen]
    assert statistics.median(errors) <= 0.05 and statistics.quantiles(errors, n=10)[-1] <= 0.15


def test_the_routes_make_one_network_slow_for_reads_and_the_other_for_writes():
    wanted = {"chip": "wormhole_n150", "bytes": "2048", "count": "256"}
    rows = [row for row in read_table(DATA / "transfers.csv") if wanted.items() <= row.items()]
    times = {
        (row["pattern"], row["noc"]): transfers.experiment(row).predict()
        for row in rows
        if "interleaved" in row["pattern"]
    }
    assert 2 <= times["all_read_interleaved", "1"] / times["all_read_interleaved", "0"] <= 3
    assert 2 <= times["all_write_interleaved", "0"] / times["all_write_interleaved", "1"] <= 3


def test_predict_prints_one_integer_a_row(tmp_path):
    lines = (DATA / "gemm.csv").read_text().splitlines()[:4]
    (table := tmp_path / "table.csv").write_text(
        "".join(line.rsplit(",", 2)[0] + "\r\n" for line in lines), "utf-8-sig"
    )
    command = [sys.executable, "benchmarks/silicon_gemm.py", table, "--predict"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert list(map(int, printed.split("\n")[:-1])) == [round(gemm.experiment(row).predict()) for row in PRODUCTS[:3]]
