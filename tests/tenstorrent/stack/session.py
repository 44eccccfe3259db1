"""Starts a script on the stack: on wolfpine, on another simulator, or on a mock card."""

import math
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from stack import progress
from stack.install import CARDS, HERE, PACKAGES, PYTHON, ROOT, SERVER, install

OPENING_SECONDS = 120
OPENING_ATTEMPTS = 4


class Card(NamedTuple):
    architecture: str
    descriptor: str
    """Of the real card, which gives a mock its grid."""
    graph: str = ""
    """Of its chips, where ttnn does not find that by itself."""


CARD_OF = {
    "wormhole": Card("wormhole", "wormhole_N150.yaml"),
    "wormhole-n300": Card("wormhole", "wormhole_N300.yaml"),
    "wormhole-t3k": Card("wormhole", "t3k_cluster_desc.yaml"),
    "wormhole-galaxy": Card("wormhole", "6u_cluster_desc.yaml", "single_galaxy_mesh_graph_descriptor.textproto"),
    "blackhole-quietbox": Card("blackhole", "blackhole_4xP150.yaml"),
    "blackhole": Card("blackhole", "blackhole_P150.yaml"),
    "blackhole-120": Card("blackhole", "blackhole_P150.yaml"),
}
SOC_DESCRIPTORS = {"wormhole": "wormhole_b0_80_arch.yaml", "blackhole": "blackhole_140_arch.yaml"}


class Finished(NamedTuple):
    status: int | None
    """None if the time ran out, or the simulator crashed."""
    output: str


def named_simulator(chip):
    """The library that the user names for one architecture, or else for any."""
    architecture = CARD_OF[chip].architecture
    return os.environ.get(f"TT_METAL_SIMULATOR_{architecture.upper()}") or os.environ.get("TT_METAL_SIMULATOR")


def run_on_stack(chip, script, *arguments, mock=False, seconds=600, variables=None):
    """For tests: runs in a folder of its own, and keeps the output."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {"cwd": folder, "stdout": log, "stderr": subprocess.STDOUT}
        simulator = named_simulator(chip)
        status = run(chip, [script, *arguments], mock, simulator, seconds, variables, **options)
        log.seek(0)
        return Finished(status, log.read())


def run_on_each_chip(chip, count, script, *arguments, seconds=600):
    """As `run_on_stack`, for a line of chips whose collectives pass through the host. It gives each chip's ending."""
    install()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(count) as pool:

        def one(place):
            cache = {"TT_METAL_CACHE": f"{_common()['TT_METAL_CACHE']}-chip{place}"}
            words = HERE / "one_of_mesh.py", folder, place, count, script, *arguments
            finished = run_on_stack(chip, *words, seconds=seconds, variables=cache)
            (Path(folder) / "ended").touch()
            return finished

        return list(pool.map(one, range(count)))


def run(chip, command, mock=False, simulator=None, seconds=math.inf, variables=None, **process_options):
    """The script's status. On a `mock` card, kernels are compiled, allocated and launched, and nothing executes.

    Opening wolfpine fails now and then, so a script that gets no further than that is started again.
    """
    install()
    # With a network and processes of its own, the simulator is private and ends when the script does.
    isolated = ["unshare", *(["--map-root-user"] if os.geteuid() else []), "--net", "--pid", "--fork", "--kill-child"]
    isolated += ["--mount-proc", "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
    words = list(map(str, [*isolated, PYTHON, "-u", HERE / "device.py", *command]))
    for _ in range(1 if mock or simulator else OPENING_ATTEMPTS):
        with tempfile.TemporaryDirectory() as folder:
            record = Path(folder) / "progress"
            chosen = _common() | _of_device(CARD_OF[chip], mock, simulator, Path(folder)) | (variables or {})
            chosen[progress.VARIABLE] = record
            environment = _inherited() | {name: str(value) for name, value in chosen.items()}
            # A mock does not hang as it opens, and a mesh's first builds the routers of every chip.
            process = subprocess.Popen(words, env=environment, **process_options)
            status = _watch(process, record, seconds, seconds if mock else OPENING_SECONDS)
            stages = progress.stages_in(record)
        if progress.OPEN in stages or progress.OPENING not in stages:
            break
    return status


def _inherited():
    return {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TT_METAL_SIMULATOR")}


def _common():
    return {
        # Opening a device builds its firmware there, so two workers cannot share one.
        "TT_METAL_CACHE": os.environ.get("TT_METAL_CACHE") or ROOT / f"built{os.getenv('PYTEST_XDIST_WORKER', '')}",
        "TT_METAL_INSPECTOR": 0,
        "TT_METAL_INSPECTOR_RPC": 0,
        "TT_LOGGER_LEVEL": "Error",
        "TT_METAL_LOGGER_LEVEL": "Error",
        "LOGURU_LEVEL": "WARNING",
        "OPENBLAS_NUM_THREADS": 1,
    }


def _of_device(card, mock, simulator, folder):
    if mock:
        graph = PACKAGES / "ttnn/tt_metal/fabric/mesh_graph_descriptors" / card.graph
        return {"TT_METAL_MOCK_CLUSTER_DESC_PATH": CARDS / card.descriptor} | (
            {"TT_MESH_GRAPH_DESC_PATH": graph} if card.graph else {}
        )
    # No simulator has this instruction.
    simulated = {"TT_METAL_DISABLE_SFPLOADMACRO": 1}
    if simulator:
        # The driver reads the chip's descriptor from the library's own folder.
        library = shutil.copy(simulator, folder)
        descriptor = PACKAGES / "ttnn/tt_metal/soc_descriptors" / SOC_DESCRIPTORS[card.architecture]
        shutil.copy(descriptor, folder / "soc_descriptor.yaml")
        return simulated | {"TT_METAL_SIMULATOR": library}
    wolfpine = PACKAGES / "framework/sim" / card.architecture
    return simulated | {
        "TT_METAL_SIMULATOR": wolfpine,
        "TT_METAL_MOCK_CLUSTER_DESC_PATH": wolfpine / "cluster_descriptor.yaml",
        "TT_METAL_SLOW_DISPATCH_MODE": 1,
        "TT_SIMULATOR_LOCALHOST": 1,
        "TT_SIM_NO_HOST_STOP": 1,
        "WOLFPINE_PYTHON": SERVER,
        "SIMULATED_CHIP": card.architecture,
        "STACK_SOURCE": HERE,
    }


def _watch(process, record, seconds, opening_seconds):
    """Each stage has its own time limit."""
    stages, deadline = [], time.monotonic() + seconds
    try:
        while process.poll() is None and time.monotonic() < deadline and progress.SIMULATOR_DIED not in stages:
            time.sleep(0.1)
            if stages != (latest := progress.stages_in(record)):
                stages = latest
                deadline = time.monotonic() + (opening_seconds if stages[-1] == progress.OPENING else seconds)
        return process.poll()
    finally:
        process.kill()
        process.wait()
