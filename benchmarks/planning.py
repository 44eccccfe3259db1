"""Measures the CPU time and memory of whole meshfold processes, beside ZigZag's in the same run.

The simulator is compiled already, so is the bytecode as an install leaves it, and the plan cache is off.
Each figure is the median of as many runs as the argument says; by default, three.
"""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tables import heading, row, this_computer

ROOT = Path(__file__).parent.parent


def cubed(size: int, dtype: str = "bf16") -> str:
    return f"-i a={size}x{size}:{dtype} -i b={size}x{size}:{dtype}"


COMMANDS = {
    "plan 4096 cubed on `wormhole`": f"plan matmul -t wormhole {cubed(4096)}",
    "run the Triton example, 4096 cubed": f"run examples/triton_matmul.py:matmul -t wormhole {cubed(4096)}",
    "plan 8192 cubed on `softhier`": f"plan matmul -t softhier {cubed(8192, 'fp8')} --layout free",
    "time TTNN's 16384 cubed on `wormhole`": f"plan matmul -t wormhole {cubed(16384)} --baseline ttnn",
    "plan 32768 cubed on 128x128 cores": f"plan matmul -t examples/large_mesh.toml {cubed(32768, 'fp8')} --layout free",
}


def measure(arguments: list[str], repeats: int, **variables: str) -> tuple[float, float]:
    """CPU seconds, and peak megabytes."""
    usages = []
    for _ in range(repeats):
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=os.environ | variables, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"failed: {' '.join(arguments)}")
        usages.append(usage)
    return statistics.median(u.ru_utime + u.ru_stime for u in usages), max(u.ru_maxrss for u in usages) / 1e3


def first_plan() -> tuple[float, float]:
    """Of a copy of the package that has its bytecode, as an install leaves it, and no compiled simulator."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "src", Path(folder, "src"), ignore=shutil.ignore_patterns("*.code"))
        command = f"-m meshfold plan matmul -t wormhole {cubed(512)}".split()
        return measure(command, 1, PYTHONPATH=f"{folder}/src", MESHFOLD_CACHE=folder)


def main(repeats: int = 3) -> None:
    compileall.compile_dir(ROOT / "src", quiet=2)
    measure(["-m", "meshfold", *f"plan matmul -t wormhole {cubed(64)} --no-cache".split()], repeats=1)
    yardstick, memory = measure([str(ROOT / "benchmarks" / "yardstick.py")], repeats)

    def show(label: str, seconds: float, megabytes: float) -> None:
        row(label, f"{seconds:.1f}", f"{seconds / yardstick:.2f}", f"{megabytes:,.0f}")

    heading(f"Measured on {this_computer()}", "CPU seconds", "Over ZigZag", "Peak MB")
    show("ZigZag, 4096 cubed", yardstick, memory)
    show(
        "the first plan of all, 512 cubed, which compiles the simulator",
        *sorted(first_plan() for _ in range(repeats))[repeats // 2],
    )
    for label, command in COMMANDS.items():
        show(label, *measure(["-m", "meshfold", *command.split(), "--no-cache"], repeats))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
