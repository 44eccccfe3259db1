"""Our plans beside TTNN's, on the same simulator, timed to the last byte written. All figures are simulated.

    python benchmarks/versus_ttnn.py [CHIP ...] [CLASS ...] [--plans]

A class's figures are geometric means. *Moved* is the range of that over TTNN when the fitted constants are moved 20%
either way, all together or each group alone, while both sides' plans stay as they are.
"""

import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tables import detail, heading, row

import meshfold as mf
from meshfold.calibration.constants import constants_of
from meshfold.calibration.fitting import as_changes
from meshfold.calibration.replay import machine_with
from meshfold.calibration.tables import of_own_chip, read_measurements
from meshfold.simulator.timing.run import run_timing

SETTINGS = {"fidelity": "HiFi2", "accumulate": "bf16", "exp": "fast"}
MATMULS = {
    "large": "2048 4096 8192 2048x4096x14336 2048x14336x4096 4096x4096x12288 8192x1024x8192 3072x8192x3072",
    "small": "256 512 1024 512x1024x2048 384x768x3072 1024x4096x512 128x2048x2048",
    "flat": "32x4096x4096 32x4096x14336 32x14336x4096 32768x256x32768 32768x32768x512 16384x512x256",
    "odd": "1009 4093x4099x1009 5376x288x288 197x768x2304",
}
CLASSES = (*MATMULS, "tuned", "attention", "decode")


class Case(NamedTuple):
    label: str
    kernel: str
    arguments: dict
    ours: dict = {}  # noqa: RUF012
    theirs: dict = {"baseline": "ttnn"}  # noqa: RUF012


def bf16(*shape: int) -> mf.Tensor:
    return mf.Tensor(shape, "bf16")


def cases(chip: str, name: str) -> Iterator[Case]:
    for label in MATMULS.get(name, "").split():
        m, k, n = (list(map(int, label.split("x"))) * 3)[:3]
        yield Case(f"{m}x{k}x{n}", "matmul", {"a": bf16(m, k), "b": bf16(k, n)})
    if name == "tuned":
        yield from tuned_cases(chip)
    if name == "attention":
        for dim, length, causal in ((d, n, c) for d in (64, 128) for n in (1024, 4096, 16384) for c in (False, True)):
            heads = bf16(1, 32, length, dim)
            yield Case(
                f"{length} by {dim}{', causal' * causal}", name, {"q": heads, "k": heads, "v": heads, "causal": causal}
            )
    if name == "decode":
        for batch, length in ((b, n) for b in (1, 8, 32) for n in (2048, 32768)):
            cache = bf16(batch, 8, length, 128)
            yield Case(f"batch {batch}, cache {length}", name, {"q": bf16(batch, 32, 1, 128), "k": cache, "v": cache})


def tuned_cases(chip: str) -> Iterator[Case]:
    """Tenstorrent's own blocks and placements. We must use the same memories."""
    for each in of_own_chip(read_measurements([Path(__file__).parent / "silicon/gemm.csv"], chip), chip):
        cells, (m, k, n) = each.row, map(each.row.count, "mkn")
        is_wanted = (cells["config_origin"], cells["dtype"], cells["fidelity"]) == ("benchmark_script", "bf16", "HiFi2")
        if is_wanted and m * k * n >= 2048**3:
            _, plan = each.replay.runs[0].planned
            layout = {name: "l1" for name, placement in plan.tensors.items() if placement.memory == "l1"}
            yield Case(f"{m}x{k}x{n}", "matmul", {"a": bf16(m, k), "b": bf16(k, n)}, {"layout": layout}, {"plan": plan})


def disturbances(chip: str) -> Iterator[dict[str, float]]:
    constants = constants_of(machine_with(chip, {}))
    moving = [each for each in constants if each.name.startswith(("chip.", "core.movers."))]
    for group in (constants, moving, [each for each in constants if each not in moving]):
        for factor in (0.8, 1.2):
            yield as_changes({each: min(max(each.value * factor, each.least), each.most) for each in group})


def compare(chip: str, name: str) -> None:
    pairs, gains, math_gains, shares, over_experts = [], [], [], [], []
    for label, kernel, arguments, *steering in cases(chip, name):
        compile_with = partial(mf.compile, kernel, target=chip, **arguments, **SETTINGS)
        ours, theirs = (compile_with(**side) for side in steering)
        pairs.append([side._launches[0] for side in (ours, theirs)])
        gains.append(theirs.timing.cycles / ours.timing.cycles)
        math_gains.append(pairs[-1][1].trace.math_cycles / pairs[-1][0].trace.math_cycles)
        shares.append(ours.timing.bound_cycles / ours.timing.cycles)
        detail(
            f"{chip}, {label}: {gains[-1]:.2f} times TTNN's, {shares[-1]:.0%} of the bound, {ours.timing.bottleneck}"
        )
        if name in MATMULS:
            over_experts.append(compile_with(baseline="expert").timing.cycles / ours.timing.cycles)
            detail(f"  {over_experts[-1]:.2f} times the experts'")
        if "--plans" in sys.argv:
            detail(ours, f"\n  model       {ours.timing.model_cycles:,} cycles")
    moved = []
    for constants in disturbances(chip):
        machine = machine_with(chip, constants)
        times = ([run_timing(launch.program, machine).cycles for launch in pair] for pair in pairs)
        moved.append(statistics.geometric_mean(theirs / ours for ours, theirs in times))
    row(
        f"{name} matmuls" if kernel == "matmul" else name,
        f"`{chip}`",
        f"**{statistics.geometric_mean(gains):.2f}**",
        f"{min(gains):.2f}",
        f"{min(moved):.2f} to {max(moved):.2f}",
        f"{statistics.geometric_mean(math_gains):.2f}" if kernel == "matmul" else "",
        f"{min(shares):.0%} to {max(shares):.0%}",
        f"{statistics.geometric_mean(over_experts):.2f}" if over_experts else "",
    )


def main() -> None:
    heading("Class", "Chip", "Over TTNN", "Worst case", "Moved", "By math", "Share", "Over experts")
    for chip in [chip for chip in ("wormhole", "blackhole") if chip in sys.argv] or ("wormhole", "blackhole"):
        for name in [name for name in CLASSES if name in sys.argv] or CLASSES:
            compare(chip, name)


if __name__ == "__main__":
    main()
