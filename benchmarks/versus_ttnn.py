"""Our plans beside TTNN's, on the same simulator, timed to the last byte written. All figures are simulated.

    python benchmarks/versus_ttnn.py [CHIP ...] [CLASS ...] [--plans] [--disturb] [--expert]

Each class ends with its geometric mean. --disturb adds the range of that mean when the fitted constants are
moved 20% either way, all together or each group alone, while both sides' plans stay as they are.
--expert takes the best of the experts' programs in place of TTNN's default.
"""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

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
    theirs: dict = {"baseline": "expert" if "--expert" in sys.argv else "ttnn"}  # noqa: RUF012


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
        row, (m, k, n) = each.row, map(each.row.count, "mkn")
        is_wanted = (row["config_origin"], row["dtype"], row["fidelity"]) == ("benchmark_script", "bf16", "HiFi2")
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
    pairs, gains, math_gains = [], [], []
    for label, kernel, arguments, *steering in cases(chip, name):
        ours, theirs = (mf.compile(kernel, target=chip, **arguments, **SETTINGS, **side) for side in steering)
        pairs.append([side._launches[0] for side in (ours, theirs)])
        gains.append(theirs.timing.cycles / ours.timing.cycles)
        math_gains.append(pairs[-1][1].trace.math_cycles / pairs[-1][0].trace.math_cycles)
        share = ours.timing.bound_cycles / ours.timing.cycles
        print(
            f"| {chip} | {label} | {gains[-1]:.2f} | {math_gains[-1]:.2f} | {share:.0%} | {ours.timing.bottleneck} |",
            flush=True,
        )
        if "--plans" in sys.argv:
            print(ours, f"\n  model       {ours.timing.model_cycles:,} cycles")
    means = " | ".join(f"{statistics.geometric_mean(ratios):.2f}" for ratios in (gains, math_gains))
    print(f"| {chip} | **{name}**, least {min(gains):.2f} | {means} | | |", flush=True)
    if "--disturb" in sys.argv:
        moved = []
        for constants in disturbances(chip):
            machine = machine_with(chip, constants)
            times = ([run_timing(launch.program, machine).cycles for launch in pair] for pair in pairs)
            moved.append(statistics.geometric_mean(theirs / ours for ours, theirs in times))
        print(f"| {chip} | **{name}**, constants moved | {min(moved):.2f} to {max(moved):.2f} | | | |", flush=True)


def main() -> None:
    print("| Chip | Case | Over TTNN | By math cycles | Share of the bound | Bottleneck |\n|---|---|---|---|---|---|")
    for chip in [chip for chip in ("wormhole", "blackhole") if chip in sys.argv] or ("wormhole", "blackhole"):
        for name in [name for name in CLASSES if name in sys.argv] or CLASSES:
            compare(chip, name)


if __name__ == "__main__":
    main()
