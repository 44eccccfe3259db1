"""Emitted matmuls beside `ttnn.matmul`, in cycles on wolfpine, and beside our prediction. All are simulated.

    make tenstorrent-stack && python benchmarks/metalium_cycles.py [CHIP ...] [MxKxN[:ACCUMULATE] ...]

Both have the whole chip to choose from.
wolfpine counts from the start of the cores to the end of the last, firmware included; we predict the kernels alone.
TTNN's plan in our code tells the waste of the emitted code from the gain of the plan.
"""

import sys
import tempfile
from pathlib import Path

import meshfold as mf

sys.path.append(str(Path(__file__).parents[1] / "tests/tenstorrent"))
from stack.install import CHIPS, HERE
from stack.session import run_on_stack

CASES = ("64x256x64:f32", "128x128x128:bf16", "32x256x256:bf16")


def cycles(chip: str, script: Path, *arguments: object) -> int:
    with tempfile.NamedTemporaryFile("r") as record:
        variables = {"CYCLES_FILE": record.name, "TT_SIM_COST_MODEL": 1}
        finished = run_on_stack(chip, script, *arguments, seconds=900, variables=variables)
        if finished.status != 0:
            raise RuntimeError(finished.output[-4000:])
        return int(record.read().split()[-1])


def emitted_cycles(chip: str, compiled: mf.Compiled) -> int:
    with tempfile.TemporaryDirectory() as folder:
        compiled.emit("metalium", folder)
        return cycles(chip, Path(folder) / "op.py", "--repeats", 0)


def compare(chip: str, case: str) -> None:
    shape, _, accumulate = case.partition(":")
    (m, k, n), accumulate = map(int, shape.split("x")), accumulate or "bf16"
    a, b = mf.Tensor((m, k), "bf16"), mf.Tensor((k, n), "bf16")
    best, imitation = (
        mf.compile("matmul", a, b, target=chip, accumulate=accumulate, baseline=baseline) for baseline in (None, "ttnn")
    )
    figures = [best.timing.cycles, emitted_cycles(chip, best), emitted_cycles(chip, imitation)]
    figures.append(cycles(chip, HERE / "ttnn_matmul.py", m, k, n, accumulate))
    cells = " | ".join(f"{figure:,}" for figure in figures)
    print(f"| {chip} | {shape} | {accumulate} | {cells} | {figures[3] / figures[1]:.2f} |", flush=True)


def main() -> None:
    print("| Chip | MxKxN | Accumulation | Predicted | Ours | TTNN's plan, our code | `ttnn.matmul` | Over TTNN |")
    print("|---|---|---|---|---|---|---|---|")
    for chip in [word for word in sys.argv[1:] if word in CHIPS] or CHIPS:
        for case in [word for word in sys.argv[1:] if word not in CHIPS] or CASES:
            compare(chip, case)


if __name__ == "__main__":
    main()
