"""Sweeps on a real Dask scheduler and workers on loopback, which are killed or kill themselves."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.sweeps import SWEEP, rows_of, with_a_fatal_workload, written

from meshfold.explore.sweep import explore

LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", "at.json"]


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(program, *arguments):
            process = subprocess.Popen([Path(sys.executable).with_name(program), *map(str, arguments)], cwd=tmp_path)
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        yield start


@pytest.fixture
def address(start, tmp_path):
    start("dask", "scheduler", "--port", 0, *LOCAL)
    contact = tmp_path / "at.json"
    wait_for(lambda: contact.exists() and contact.read_text().rstrip().endswith("}"))
    return json.loads(contact.read_text())["address"]


def test_a_lost_worker_loses_no_row(start, address, tmp_path):
    sweep = written(tmp_path, SWEEP.replace("[4, 32]", "[2, 4, 8, 16, 32, 64]"))
    doomed = start("dask", "worker", "--nthreads", 1, "--no-nanny", *LOCAL)
    client = start("meshfold", "explore", sweep, "-o", tmp_path / "cluster", "--scheduler", address)
    wait_for(lambda: len(list(tmp_path.glob("cluster/points/*.json"))) >= 2)
    start("dask", "worker", "--nthreads", 1, "--no-nanny", *LOCAL)
    doomed.kill()
    assert len(list(tmp_path.glob("cluster/points/*.json"))) < 18
    assert client.wait(300) == 0
    explore(sweep, tmp_path / "local", processes=1)
    assert rows_of(tmp_path / "cluster") == rows_of(tmp_path / "local")


def test_a_point_that_ends_its_worker_is_a_row(monkeypatch, request, tmp_path):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    start, address = request.getfixturevalue("start"), request.getfixturevalue("address")
    start("dask", "worker", "--nthreads", 1, *LOCAL)
    client = start("meshfold", "explore", with_a_fatal_workload(tmp_path), "-o", "out", "--scheduler", address)
    assert client.wait(300) == 0
    reasons = {(row["workload"], "ended its worker" in row["reason"]) for row in rows_of(tmp_path / "out")}
    assert reasons == {("sound", False), ("fatal", True)}


def test_a_search_chooses_the_machines_that_it_does_locally(start, address, tmp_path):
    text = SWEEP.replace("[4, 32]", "{ from = 4, to = 32, step = 4 }").replace("512x512", "128x128")
    sweep = written(tmp_path, f"{text}[goal]\npoints = 6\nbatch = 2")
    for _ in range(2):
        start("dask", "worker", "--nthreads", 1, "--no-nanny", *LOCAL)
    explore(sweep, tmp_path / "cluster", scheduler=address)
    explore(sweep, tmp_path / "local", processes=1)
    rows = rows_of(tmp_path / "cluster")
    assert rows == rows_of(tmp_path / "local")
    assert len(rows) == 6 and any(row["cycles"] for row in rows)
