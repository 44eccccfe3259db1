"""Measures the CPU time and memory of whole meshfold processes, at a usual size and at ten times that.

python benchmarks/ten_times.py [WORD ...]     only the rows that hold one of the words
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from planning import cubed, measure
from tables import heading, row, this_computer

SWEEP = """machine = "wormhole"
[vary]
"core.memory.size" = {{ from = "512 KiB", to = "1511 KiB", step = "1 KiB" }}
"chip.networks.*.bytes_per_cycle" = {{ from = 16, to = {last} }}
[workloads.matmul]
source = "matmul"
inputs = {{ a = "256x256:bf16", b = "256x256:bf16" }}
"""


def command(text: str) -> tuple[float, float]:
    return measure(["-m", "meshfold", *text.split(), "--no-cache"], repeats=1)


def matmul(source: str, size: int) -> tuple[float, float]:
    return command(f"plan {source} -t wormhole {cubed(size)}")


def mesh(shape: str) -> tuple[float, float]:
    return command(f"plan softmax -t examples/large_mesh.toml -i x=16384x1024:bf16 --set chip.array.shape={shape}")


def softmax(rows: int) -> tuple[float, float]:
    return command(f"run softmax -t wormhole -i x={rows}x2048:bf16")


def attention(length: int) -> tuple[float, float]:
    heads = " ".join(f"-i {name}=1x32x{length}x128:bf16" for name in "qkv")
    return command(f"plan attention -t wormhole {heads} -i causal=true")


def convolution(side: int) -> tuple[float, float]:
    return command(f"plan conv2d -t wormhole -i x=8x64x{side}x{side}:bf16 -i w=64x64x3x3:bf16 -i padding=1")


def llama(layers: int) -> tuple[float, float]:
    config = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
        return command(f"plan hf:{folder} -t wormhole --no-tune")


def first_row(thousands: int) -> tuple[float, float]:
    """Of the sweep and its one worker, together."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "sweep.toml")).write_text(SWEEP.format(last=15 + thousands))
        arguments = "-m", "meshfold", "explore", path, "-o", folder, "--workers", "1"
        environment = os.environ | {"MESHFOLD_CACHE": folder}
        with subprocess.Popen([sys.executable, *arguments], env=environment, start_new_session=True) as sweep:
            while not any(Path(folder).glob("points/*.json")):
                if sweep.poll() is not None:
                    raise SystemExit("the sweep ended without a row")
                time.sleep(0.05)
            family = [parent := psutil.Process(sweep.pid), *parent.children(recursive=True)]
            seconds = sum(each.cpu_times().user + each.cpu_times().system for each in family)
            megabytes = sum(each.memory_info().rss for each in family) / 1e6
            os.killpg(sweep.pid, signal.SIGKILL)
    return seconds, megabytes


PAIRS = {
    "`plan` a matmul: 4,096, then 40,960 along each axis": (partial(matmul, "matmul"), 4096, 40960),
    "the same from Triton": (partial(matmul, "examples/triton_matmul.py:matmul"), 4096, 40960),
    "`plan` a softmax: 1,024 cores, then 10,240": (mesh, "32x32", "128x80"),
    "`run` a softmax: 4 million elements, then 42": (softmax, 2048, 20480),
    "`plan` causal attention, 32 heads of 128: length 4,096, then 40,960": (attention, 4096, 40960),
    "`plan` a 3x3 convolution, 8 images of 64 channels: 56 pixels a side, then 560": (convolution, 56, 560),
    "`plan --no-tune` a Llama that is 512 wide: 32 layers, then 320": (llama, 32, 320),
    "`explore` until its first row: 100,000 points, then a million": (first_row, 100, 1000),
}


def main(*words: str) -> None:
    heading(f"Measured on {this_computer()}", "CPU seconds", "Peak MB")
    for label, (work, *sizes) in PAIRS.items():
        if not words or any(word in label for word in words):
            seconds, megabytes = zip(*map(work, sizes), strict=True)
            row(label, "{:.0f}, then {:.0f}".format(*seconds), "{:,.0f}, then {:,.0f}".format(*megabytes))


if __name__ == "__main__":
    main(*sys.argv[1:])
