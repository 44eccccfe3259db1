"""Sweeps and systems of chips.

    python benchmarks/systems.py [sweep] [chips]

sweep: the measured cost of a point, how near its time is to a tuned plan's, and whether more hardware is ever slower.
chips: simulated scaling.
"""

import csv
import random
import statistics
import sys
import tempfile
from pathlib import Path

from planning import ROOT, measure
from tables import detail, heading, row

import meshfold as mf

FIELDS = {
    "core.memory.size": [384 << 10, 512 << 10, 768 << 10, 1 << 20, 3 << 19, 2 << 20, 3 << 20, 4 << 20],
    "chip.networks.*.bytes_per_cycle": [8, 16, 32, 64, 128],
    "chip.memory.bytes_per_cycle": [6, 12, 24, 48, 96],
}
SWEEP = """machine = "wormhole"
[vary]
{}
[workloads.matmul]
source = "matmul"
inputs = {{ a = "4096x4096:bf16", b = "4096x4096:bf16" }}
"""


def sweep() -> None:
    yardstick, _ = measure([str(ROOT / "benchmarks" / "yardstick.py")], repeats=1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sweep.toml")
        path.write_text(SWEEP.format("\n".join(f'"{key}" = {values}' for key, values in FIELDS.items())))
        seconds, _ = measure(["-m", "meshfold", "explore", str(path), "-o", folder, "--workers", "1"], repeats=1)
        rows = list(csv.DictReader(Path(folder, "results.csv").read_text().splitlines()))
    each = seconds / len(rows)
    print(
        f"A point takes {each:.2f} CPU seconds (measured), 1/{yardstick / each:.0f} of ZigZag's, and "
        f"{sum(point['tuned'] == '1' for point in rows)} of the {len(rows)} are tuned."
    )
    cycles = {tuple(int(point[key]) for key in FIELDS): int(point["cycles"]) for point in rows}
    losses = {
        more: max(cycles[more] / cycles[less] - 1 for less in cycles if all(map(int.__le__, less, more)))
        for more in cycles
    }
    print(f"No machine ends over {max(losses.values()):.1%} slower than a lesser one.")
    detail("The worst is", max(losses, key=losses.get))
    a, excesses = mf.Tensor((4096, 4096), "bf16"), []
    for values in random.Random(0).sample(sorted(cycles), 20):
        tuned = mf.compile("matmul", a, a, target="wormhole", set=dict(zip(FIELDS, values, strict=True)))
        excesses.append(cycles[values] / tuned.timing.cycles - 1)
    print(
        f"Beside the time that `plan` gives, 20 drawn points have {statistics.median(excesses):+.1%} in the median, "
        f"and {max(excesses):+.1%} at worst."
    )


def chips() -> None:
    a, first = mf.Tensor((16384, 16384), "bf16"), None
    heading("Chips", "`--layout free`, ms", "Speed over one", "Interleaved, ms", "Speed over one")
    for shape in ((1, 1), (2, 1), (3, 1), (2, 2), (3, 2), (4, 2), (4, 3), (4, 4), (6, 4), (8, 4)):
        count, machine = shape[0] * shape[1], {"target": "wormhole-galaxy", "set": {"system.array.shape": shape}}
        free = mf.compile("matmul", a, a, accumulate="bf16", layout="free", **machine).timing.seconds
        first, interleaved = first or free, ("", "")
        if count > 1 and count.bit_count() == 1:
            seconds = mf.compile("matmul", a, a, accumulate="bf16", **machine).timing.seconds
            interleaved = f"{seconds * 1e3:.2f}", f"{first / seconds:.2f}"
        row(count, f"{free * 1e3:.2f}", f"{first / free:.2f}", *interleaved)


if __name__ == "__main__":
    for part in [part for part in (sweep, chips) if part.__name__ in sys.argv] or (sweep, chips):
        part()
