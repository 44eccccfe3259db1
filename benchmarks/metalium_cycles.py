"""Emitted matmuls beside `ttnn.matmul`, in cycles on wolfpine, and beside our prediction. All are simulated.

    make tenstorrent-stack && python benchmarks/metalium_cycles.py [CHIP ...] [MxKxN[:ACCUMULATE] ...]

Both run on ttnn 0.62, whose matmul the packaged compiler can build, with the whole chip to choose from.
wolfpine counts from the start of the cores to the end of the last, firmware included; we predict the kernels alone.
"""

import sys
import tempfile
from pathlib import Path

import meshfold as mf

sys.path.append(str(Path(__file__).parents[1] / "tests/tenstorrent"))
from stack.install import CHIPS, HERE
from stack.session import run_on_stack

CASES = ("64x256x64:bf16", "128x128x128:bf16", "32x256x256:bf16", "64x256x64:f32")


def cycles(chip: str, folder: Path, script: Path, *arguments: object) -> int:
    record = folder / "cycles"
    variables = {"CYCLES_FILE": record, "TT_SIM_COST_MODEL": 1}
    finished = run_on_stack("legacy", chip, script, *arguments, seconds=900, variables=variables)
    if finished.status != 0:
        raise RuntimeError(finished.output[-4000:])
    return int(record.read_text().split()[-1])


def compare(chip: str, case: str) -> None:
    shape, _, accumulate = case.partition(":")
    (m, k, n), accumulate = map(int, shape.split("x")), accumulate or "bf16"
    a, b = mf.Tensor((m, k), "bf16"), mf.Tensor((k, n), "bf16")
    compiled = mf.compile("matmul", a, b, target=chip, accumulate=accumulate)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compiled.emit("metalium", folder)
        ours = cycles(chip, folder, folder / "op.py", "--repeats", 0)
        theirs = cycles(chip, folder, HERE / "ttnn_matmul.py", m, k, n, accumulate)
    figures = f"{ours:,} | {theirs:,} | {theirs / ours:.2f} | {compiled.timing.cycles:,}"
    print(f"| {chip} | {shape} | {accumulate} | {figures} |", flush=True)


def main() -> None:
    print("| Chip | MxKxN | Accumulation | Ours | TTNN | Over TTNN | Predicted |\n|---|---|---|---|---|---|---|")
    for chip in [word for word in sys.argv[1:] if word in CHIPS] or CHIPS:
        for case in [word for word in sys.argv[1:] if word not in CHIPS] or CASES:
            compare(chip, case)


if __name__ == "__main__":
    main()
