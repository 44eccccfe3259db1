"""The simulator beside Tenstorrent's own measurements."""

import csv
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from meshfold.calibration.fitting import score, split
from meshfold.calibration.tables import of_own_chip, read_measurements

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def rows_of(table, chip, **wanted):
    own = of_own_chip(read_measurements([BENCHMARKS / "silicon" / f"{table}.csv"], chip), chip)
    return [each for each in own if wanted.items() <= each.row.cells.items()]


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["wormhole", "blackhole"])
@pytest.mark.parametrize(("table", "program"), [("gemm", "mcast_2d"), ("matmul", "dram_sharded")])
def test_products_left_out_of_the_fit_are_predicted(chip, table, program):
    _, left_out = split(rows_of(table, chip))
    rows = [each for each in left_out if each.row["program"] == program and each.row.count("m") < 4000]
    errors = [abs(score(each, {}).error) for each in rows]
    assert len(errors) > 10 and statistics.median(errors) <= 0.07 and max(errors) <= 0.4


def test_the_favourite_count_of_cores_is_nearly_the_fastest_on_silicon():
    sweep = rows_of("matmul", "blackhole", program="1d_mcast_in0", k="23040", fidelity="HiFi2")
    sweep = [each for each in sweep if "in0_block_w=8;" in each.row["config"]]
    favourite = min(sweep, key=lambda each: score(each, {}).simulated)
    assert len(sweep) > 5 and favourite.cycles <= 1.07 * min(each.cycles for each in sweep)


def test_the_routes_make_one_network_slow_for_reads_and_the_other_for_writes():
    rows = [
        each for each in rows_of("transfers", "wormhole", bytes="2048", count="256") if "all_" in each.row["pattern"]
    ]
    times = {
        (x.row["pattern"], x.row["noc"]): score(x, {}).simulated for x in rows if "interleaved" in x.row["pattern"]
    }
    assert 2 <= times["all_read_interleaved", "1"] / times["all_read_interleaved", "0"] <= 3
    assert 2 <= times["all_write_interleaved", "0"] / times["all_write_interleaved", "1"] <= 3


def test_predict_prints_microseconds_and_nan(call, tmp_path):
    heading, *rows = csv.reader((BENCHMARKS / "silicon/matmul.csv").read_text().splitlines())
    time = heading.index("time_us")
    known = next(row for row in rows if row[0] == "dram_sharded" and row[1] == "blackhole")
    lines = [",".join(row[:time]) for row in (heading, known, ["unheard_of", *known[1:]])]
    (table := tmp_path / "table.csv").write_text("\r\n".join(lines), "utf-8-sig")
    status, out, err = call("calibrate", "blackhole", table, "--predict")
    assert status == 0 and "table.csv:3: meshfold has no plan for the program 'unheard_of'" in err
    assert float(out.split()[0]) == pytest.approx(float(known[time]), rel=0.1) and out.split()[1:] == ["nan"]


def test_the_script_for_math_cycles_prints_one_integer_a_row(tmp_path):
    lines = (BENCHMARKS / "silicon/gemm.csv").read_text().splitlines()[:3]
    (table := tmp_path / "table.csv").write_text("".join(line.rsplit(",", 2)[0] + "\n" for line in lines))
    command = [sys.executable, BENCHMARKS / "silicon_gemm.py", table, "--predict"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert list(map(int, printed.split())) == pytest.approx([int(line.split(",")[-2]) for line in lines[1:]], rel=0.15)


@pytest.mark.parametrize("machine", ["wormhole-t3k", "blackhole-quietbox", "wormhole"])
def test_collectives_are_predicted(machine, call):
    table = BENCHMARKS / "silicon/collectives.csv"
    status, out, _ = call("calibrate", machine, table, "--predict")
    pairs = list(zip(csv.DictReader(table.read_text().splitlines()), map(float, out.split()), strict=True))
    own = [(row, time) for row, time in pairs if row["chip"].startswith(machine.partition("-")[0])]
    errors = [abs(time / float(row["time_us"]) - 1) for row, time in own]
    assert status == 0 and out.split().count("nan") == len(pairs) - len(own) == 72
    assert statistics.median(errors) <= 0.12 and statistics.quantiles(errors, n=10)[-1] <= 0.3
