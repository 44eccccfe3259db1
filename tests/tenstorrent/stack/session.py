"""Starts a script on the stack, under a time limit."""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from stack.device import OPENED
from stack.install import HERE, ROOT, is_ready, packages, python

OPENING_SECONDS = 60
OPENING_ATTEMPTS = 6


class Finished(NamedTuple):
    status: int | None
    """None if the time ran out."""
    output: str


def environment(release, chip, execute):
    variables = {
        "SIMULATED_CHIP": chip,
        "STACK_SOURCE": HERE,
        # Opening a device builds its firmware there, so two workers cannot share one.
        "TT_METAL_CACHE": ROOT / f"built-{release}{os.environ.get('PYTEST_XDIST_WORKER', '')}",
        "TT_METAL_SLOW_DISPATCH_MODE": 1,
        "TT_METAL_INSPECTOR": 0,
        "TT_SIM_NO_HOST_STOP": 1,
        "TT_LOGGER_LEVEL": "Warning",
        "LOGURU_LEVEL": "WARNING",
        "OPENBLAS_NUM_THREADS": 1,
    }
    if release == "legacy":
        # The driver names its socket after these two, and hangs without them.
        names = {"USER": f"meshfold{os.getpid()}", "NNG_SOCKET_NAME": f"s{time.monotonic_ns()}"}
        # With this, every core reports at once that it is done.
        variables |= {} if execute else {"TT_SIM_MOCK_TENSIX": 1}
        return variables | names | {"TT_METAL_HOME": ROOT / "home", "TT_METAL_SIMULATOR": ROOT / chip}
    simulator = packages(release) / "framework/sim" / chip
    variables |= {
        "TT_METAL_INSPECTOR_RPC": 0,
        "TT_METAL_DISABLE_SFPLOADMACRO": 1,
        "TT_METAL_MOCK_CLUSTER_DESC_PATH": simulator / "cluster_descriptor.yaml",
        "TT_SIMULATOR_LOCALHOST": 1,
        "WOLFPINE_PYTHON": ROOT / "serve.sh",
    }
    return variables | ({"TT_METAL_SIMULATOR": simulator} if execute else {})


def run_on_stack(release, chip, script, *arguments, seconds=240, execute=True, variables=None):
    """Without `execute`, kernels are compiled and linked for a mock device, and not run.

    Opening the device fails now and then, so that alone is tried again. `seconds` count from when it is open.
    """
    if not is_ready():
        raise RuntimeError("The Tenstorrent stack is missing or out of date. Install it with: make tenstorrent-stack")
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    chosen = environment(release, chip, execute) | (variables or {})
    # With a network and processes of its own, the simulator is private and ends when the script does.
    isolated = ["unshare", *(["--map-root-user"] if os.geteuid() else []), "--net", "--pid", "--fork", "--kill-child"]
    isolated += ["--mount-proc", "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
    command = [*isolated, python(release), "-u", HERE / "device.py", release, script, *arguments]
    for _ in range(OPENING_ATTEMPTS):
        finished = _attempt(list(map(str, command)), inherited | {k: str(v) for k, v in chosen.items()}, seconds)
        if OPENED in finished.output:
            return finished
    raise RuntimeError(f"The device did not open in {OPENING_ATTEMPTS} attempts:\n{finished.output[-4000:]}")


def _attempt(command, variables, seconds):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        with log.open("w") as file:
            process = subprocess.Popen(command, env=variables, cwd=folder, stdout=file, stderr=subprocess.STDOUT)
        deadline, opened = time.monotonic() + OPENING_SECONDS, False
        try:
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.2)
                output = log.read_text(errors="replace")
                if not opened and OPENED in output:
                    deadline, opened = time.monotonic() + seconds, True
                if _simulator_died(output):
                    deadline = min(deadline, time.monotonic() + 1)
            return Finished(process.poll(), log.read_text(errors="replace"))
        finally:
            process.kill()
            process.wait()


def _simulator_died(output):
    """The host would wait for it for ever."""
    return "Traceback" in output and "/framework/" in output
