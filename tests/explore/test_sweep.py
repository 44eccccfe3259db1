import json
import os
import select
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from support.runs import meshfold
from support.sweeps import NAME, SWEEP, rows_of, with_a_fatal_workload, written

import meshfold as mf
from meshfold.explore.dominance import beaten, pareto_front
from meshfold.explore.file import Workload
from meshfold.explore.planning import Point, Row, plan_point
from meshfold.explore.points import read_sweep
from meshfold.explore.reuse import with_plans_reused
from meshfold.explore.sweep import explore


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    explore(written(folder), folder / "out", processes=1)
    return folder


def test_each_row_is_what_planning_that_machine_gives(done):
    rows, a = rows_of(done / "out"), mf.Tensor((512, 512), "bf16")
    changes = {"chip.array.shape": [2, 2], "core.memory.size": "256 KiB"}
    changes |= {f"chip.networks.noc{number}.bytes_per_cycle": 4 for number in (0, 1)}
    assert (
        int(rows[2]["cycles"]) == mf.compile("matmul", a, a, target="wormhole", set=changes, tune=False).timing.cycles
    )
    assert int(rows[3]["cycles"]) < int(rows[2]["cycles"])
    assert float(rows[2]["estimated_joules"]) > int(rows[2]["dram_bytes"]) * 60e-12


def test_a_row_leads_to_its_machine_and_its_plan(done):
    row, a = rows_of(done / "out")[3], mf.Tensor((512, 512), "bf16")
    timing = mf.compile(
        "matmul", a, a, target=done / "out" / row["machine_file"], plan=done / "out" / row["plan_file"]
    ).timing
    assert timing.cycles == int(row["cycles"])
    assert timing.joules == pytest.approx(float(row["estimated_joules"]) + float(row["estimated_static_joules"]))


def test_a_search_from_a_hint_keeps_its_decisions_and_fits_its_blocks(done):
    small, large = (read_sweep(done / "my sweep.toml").at(design, NAME) for design in ((1, 1), (2, 1)))
    odd = large.workload.model_copy(update={"pin": {"fold": "m:4", "blocks.k": 512}})
    hint = plan_point(replace(large, workload=odd)).plan
    (level,) = json.loads(plan_point(replace(small, hints=(hint,))).plan)["launches"][0]["levels"].values()
    assert level["fold"] == "m:4" and level["blocks"] != json.loads(hint)["launches"][0]["levels"]["core"]["blocks"]


def test_a_point_that_cannot_fit_is_a_row_with_its_reason(done):
    first = rows_of(done / "out")[0]
    assert (first["cycles"], "no plan fits" in first["reason"]) == ("", True)


def test_names_stay_text(done):
    assert rows_of(done / "out")[0]["workload"] == f"'{NAME}"
    assert "<img" not in (done / "out" / "index.html").read_text()


@pytest.mark.slow
def test_a_sweep_resumes_with_any_number_of_workers(done, tmp_path):
    shutil.copytree(done / "out" / "points", tmp_path / "points")
    lost, damaged, *_ = sorted((tmp_path / "points").iterdir())
    lost.unlink()
    damaged.write_text('{"workload": ')
    finished = meshfold("explore", done / "my sweep.toml", "-o", tmp_path, "--workers", 2)
    assert "6 points: 4 were done already" in finished.stdout, finished.stderr
    assert rows_of(tmp_path) == rows_of(done / "out")


def test_the_front():
    figures = [("1 MiB", 2, 5.0), ("2 MiB", 2, 4.0), ("2 MiB", 1, 4.0), ("4 MiB", 2, 4.5), ("512 KiB", 1, 9.0)]
    rows = [Row("w", {"size": size, "hop_cycles": hops}, seconds=seconds) for size, hops, seconds in figures]
    assert pareto_front(rows, "w") == [rows[1], rows[0], rows[4]]
    assert list(beaten(rows, "w")) == [(3, rows[1])]
    assert pareto_front(rows, "w", noise=1.3) == [rows[0], rows[4]]


@pytest.mark.parametrize("key", ["core.memory.reserved", "core.datapath.pack_stall"])
def test_more_of_a_drawback_is_less_hardware(key):
    better, worse = (Row("w", {key: value}, seconds=1.0) for value in (0, 1))
    assert pareto_front([better, worse], "w") == [worse]


def test_a_machine_that_a_loan_does_not_help_is_tuned_and_lends_its_plan_on():
    sizes = {1: 10.0, 2: 20.0, 3: 9.0}
    points = [Point("w", Workload(source="matmul"), "", {"size": size}, {}, False, "") for size in sizes]
    rows = [Row("w", {"size": size}, seconds=seconds, plan=f"own {size}") for size, seconds in sizes.items()]
    outcomes = {(2, "own 1", False): 15.0, (2, "", True): 5.0, (3, "tuned", False): 4.0}

    def plan(tries):
        keys = [(point.fields["size"], point.plan, point.tune) for point in tries]
        return [Row("w", {"size": key[0]}, seconds=outcomes.pop(key), plan=key[1] or "tuned") for key in keys]

    assert [row.seconds for row in with_plans_reused(points, rows, plan)] == [10.0, 5.0, 4.0]


def test_a_machine_that_tuning_does_not_help_tries_its_neighbours_plans():
    sizes = {1: 10.0, 2: 20.0, 3: 9.0}
    points = [Point("w", Workload(source="matmul"), "", {"size": size}, {}, False, "") for size in sizes]
    rows = [Row("w", {"size": size}, seconds=seconds, plan=f"own {size}") for size, seconds in sizes.items()]

    def plan(tries):
        return [Row("w", x.fields, seconds=9.5 if x.plan == "own 3" else 30.0, plan=x.plan) for x in tries]

    assert [row.seconds for row in with_plans_reused(points, rows, plan)] == [10.0, 9.5, 9.0]


def test_a_machine_borrows_the_better_plan_of_a_lesser_one(done, tmp_path):
    shutil.copytree(done / "out" / "points", tmp_path / "points")
    for path in (tmp_path / "points").iterdir():
        if list((row := json.loads(path.read_text()))["fields"].values()) == ["1 MiB", 32]:
            path.write_text(json.dumps(row | {"cycles": 10**9, "seconds": 1.0}))
    explore(done / "my sweep.toml", tmp_path, processes=1)
    *others, greatest = (int(row["cycles"]) for row in rows_of(tmp_path)[2:])
    assert greatest <= min(others)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memory.size", "memory.sise", "Did you mean 'size'"),
        ("source =", "sauce =", "Did you mean 'source'"),
        ('"matmul"', '"matmal"', "Did you mean 'matmul'"),
        ("machine =", "format = 2\nmachine =", "format 2 is not one"),
        ("[4, 32]", "[]", "at least 1 item"),
        ('a = "512x512:bf16"', 'a = "512x512"', "give the type too"),
    ],
)
def test_a_mistake_is_refused_before_any_planning(tmp_path, old, new, message):
    with pytest.raises(mf.Error, match=message):
        explore(written(tmp_path, SWEEP.replace(old, new)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_worker_sees_that_a_source_has_changed(tmp_path):
    text = 'machine = "wormhole"\n[vary]\nclock_ghz = [1]\n[workloads.w]\nsource = "k.py:f"\ninputs.x = "32x32:bf16"'
    for reason in ("old", "newer"):
        (tmp_path / "k.py").write_text(f"def f(x): raise ValueError('{reason}')")
        assert plan_point(read_sweep(written(tmp_path, text)).at((0,), "w")).reason.endswith(reason)


@pytest.mark.slow
def test_a_point_that_ends_its_worker_is_a_row(tmp_path):
    explore(with_a_fatal_workload(tmp_path), tmp_path / "out", processes=2)
    reasons = {(row["workload"], "ended its worker" in row["reason"]) for row in rows_of(tmp_path / "out")}
    assert reasons == {("sound", False), ("fatal", True)}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can wait for another's child")
def test_a_killed_sweep_takes_its_workers_with_it(tmp_path):
    sweep = with_a_fatal_workload(tmp_path, f"os.mkdir({str(tmp_path)!r} + f'/{{os.getpid()}}.pid'); time.sleep(600)")
    command = [sys.executable, "-m", "meshfold", "explore", sweep, "-o", tmp_path / "out", "--workers", "2"]
    with subprocess.Popen(command) as parent:
        while not (marks := list(tmp_path.glob("*.pid"))):
            assert parent.poll() is None
            time.sleep(0.05)
        worker = os.pidfd_open(int(marks[0].stem))
        parent.kill()
    has_ended, _, _ = select.select([worker], [], [], 60)
    os.close(worker)
    assert has_ended
