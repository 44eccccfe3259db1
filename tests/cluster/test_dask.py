"""A sweep on a real Dask scheduler and two workers on loopback, one of which is killed midway."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from support.sweeps import SWEEP, rows_of, written

from meshfold.explore.sweep import explore


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_lost_worker_loses_no_row(tmp_path):
    sweep, contact = written(tmp_path, SWEEP.replace("[4, 32]", "[2, 4, 8, 16, 32, 64]")), tmp_path / "scheduler.json"
    with ExitStack() as stack:

        def start(program, *arguments):
            process = subprocess.Popen([Path(sys.executable).with_name(program), *map(str, arguments)], cwd=tmp_path)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        local = [
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--scheduler-file",
            contact,
        ]
        start("dask", "scheduler", "--port", 0, *local)
        wait_for(lambda: contact.exists() and contact.read_text().rstrip().endswith("}"))
        address = json.loads(contact.read_text())["address"]
        doomed = start("dask", "worker", "--nthreads", 1, "--no-nanny", *local)
        client = start("meshfold", "explore", sweep, "-o", tmp_path / "cluster", "--scheduler", address)
        wait_for(lambda: len(list(tmp_path.glob("cluster/points/*.json"))) >= 2)
        start("dask", "worker", "--nthreads", 1, "--no-nanny", *local)
        doomed.kill()
        assert len(list(tmp_path.glob("cluster/points/*.json"))) < 18
        assert client.wait(300) == 0
    explore(sweep, tmp_path / "local", processes=1)
    assert rows_of(tmp_path / "cluster") == rows_of(tmp_path / "local")
