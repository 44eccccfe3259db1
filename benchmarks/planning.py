"""Measures the CPU time and memory of whole meshfold processes, beside ZigZag's in the same run.

The simulator is compiled already, so is the bytecode as an install leaves it, and the plan cache is off.
Each figure is the median of as many runs as the argument says; by default, three.
"""

import compileall
import os
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def cubed(size: int, dtype: str = "bf16") -> str:
    return f"-i a={size}x{size}:{dtype} -i b={size}x{size}:{dtype}"


COMMANDS = {
    "plan 4096 cubed, wormhole": f"plan matmul -t wormhole {cubed(4096)}",
    "run the Triton example, 4096 cubed": f"run examples/triton_matmul.py:matmul -t wormhole {cubed(4096)}",
    "plan 8192 cubed, softhier": f"plan matmul -t softhier {cubed(8192, 'fp8')} --layout free",
    "simulate TTNN's 16384 cubed, wormhole": f"plan matmul -t wormhole {cubed(16384)} --baseline ttnn",
    "plan 32768 cubed, 128x128 mesh": f"plan matmul -t examples/large_mesh.toml {cubed(32768, 'fp8')} --layout free",
}


def measure(arguments: list[str], repeats: int) -> tuple[float, float]:
    """CPU seconds, and peak megabytes."""
    usages = []
    for _ in range(repeats):
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"failed: {' '.join(arguments)}")
        usages.append(usage)
    return statistics.median(u.ru_utime + u.ru_stime for u in usages), max(u.ru_maxrss for u in usages) / 1e3


def main(repeats: int = 3) -> None:
    compileall.compile_dir(ROOT / "src", quiet=2)
    measure(["-m", "meshfold", *f"plan matmul -t wormhole {cubed(64)} --no-cache".split()], repeats=1)
    yardstick, memory = measure([str(ROOT / "benchmarks" / "yardstick.py")], repeats)
    print("| Measured | CPU seconds | Over ZigZag | Peak MB |\n|---|---|---|---|")
    print(f"| ZigZag, 4096 cubed | {yardstick:.1f} | 1.00 | {memory:.0f} |")
    for label, command in COMMANDS.items():
        seconds, memory = measure(["-m", "meshfold", *command.split(), "--no-cache"], repeats)
        print(f"| {label} | {seconds:.1f} | {seconds / yardstick:.2f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
