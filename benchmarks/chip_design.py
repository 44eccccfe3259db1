"""Designing chips.

    python benchmarks/chip_design.py [silicon] [search] [llama]

silicon: estimated area and power beside three real chips'. search: 150 points against a whole space of 2,000 machines.
llama: the sweep in examples/llama_study.
"""

import csv
import math
import sys
import tempfile
import tomllib
from pathlib import Path

from tables import heading, row

import meshfold as mf
from meshfold.explore.sweep import explore
from meshfold.machine.load import load_machine
from meshfold.machine.silicon import silicon_of
from meshfold.report.words import amount

CHIPS = [
    # The die: Yufeng98/AI-datacenter, chips/tenstorrent/layer-table.md, 2f1185f (secondary). The board's power, with
    # 72 cores enabled: docs.tenstorrent.com/aibs/wormhole/specifications.html.
    ("Wormhole, n150", "wormhole", {"chip.array.disabled_rows": [], "chip.array.shape": "8x10"}, 670, "8x9", 160),
    # The die: Graphcore's announcement of July 2020, as hexus.net has it. The power: the C600 card's datasheet.
    ("Graphcore GC200, C600", "ipu", {}, 823, "46x32", 185),
    # Both from NVIDIA's Hopper white paper, as screenhacker.com/?p=348824 has it. Of 144 SMs, 132 run.
    ("NVIDIA H100 SXM5", "h100", {"chip.array.shape": "144x1"}, 814, "132x1", 700),
]
"""A title, a preset, its changes for the whole die, mm2, the cores that run, and watts."""

SPACE = """machine = "wormhole"
[vary]
"chip.array.shape" = ["4x4", "6x6", "8x6", "8x8"]
"core.memory.size" = { from = "128 KiB", to = "2 MiB", factor = 2 }
"chip.networks.*.bytes_per_cycle" = { from = 8, to = 128, factor = 2 }
"chip.memory.bytes_per_cycle" = { from = 6, to = 96, factor = 2 }
"core.matrix.cycles.default" = { from = 8, to = 64, factor = 2 }
[limits]
area_mm2 = 200
[workloads.matmul]
source = "matmul"
inputs = { a = "1024x1024:bf16", b = "1024x1024:bf16" }
"""


def silicon() -> None:
    print("| Chip | Area, mm² | Published | Error | Peak power, W | Published TDP | Error |\n" + "|---" * 7 + "|")
    for title, preset, whole_die, mm2, running, watts in CHIPS:
        die = silicon_of(load_machine(preset, whole_die))
        sold = silicon_of(load_machine(preset, whole_die | {"chip.array.shape": running}))
        cells = [f"{die.area_mm2:.0f}", mm2, f"{die.area_mm2 / mm2 - 1:+.0%}"]
        cells += [f"{sold.peak_watts:.0f}", watts, f"{sold.peak_watts / watts - 1:+.0%}"]
        print(f"| {title} | {' | '.join(map(str, cells))} |")


def ranking(folder: Path, goal: str) -> list[dict[str, str]]:
    """Runs share a folder, so a point is planned once. What a search chooses does not depend on what is kept there."""
    (folder / "sweep.toml").write_text(SPACE + goal)
    explore(folder / "sweep.toml", folder)
    return list(csv.DictReader((folder / "ranking.csv").read_text().splitlines()))


def search() -> None:
    with tempfile.TemporaryDirectory() as folder:
        every = ranking(Path(folder), "")
        best = float(every[0]["seconds"])
        near = sum(float(each["over_best"]) <= 1.02 for each in every)
        found = [ranking(Path(folder), f"[goal]\npoints = 150\nseed = {seed}\n")[0] for seed in range(5)]
    misses = ", ".join(f"{float(each['seconds']) / best - 1:.1%}" for each in found)
    print(f"{len(every):,} are within the limit, and {near} of those are within 2% of the best.")
    print(f"With 150 points, the answers of five seeds are slower than the best by {misses}.")


def llama() -> None:
    path = Path(__file__).parents[1] / "examples/llama_study/sweep.toml"
    with tempfile.TemporaryDirectory() as folder:
        explore(path, Path(folder), processes=1)
        results = list(csv.DictReader(Path(folder, "results.csv").read_text().splitlines()))
    machines = {}
    for each in (each for each in results if each["seconds"]):
        cores = math.prod(map(int, each["chip.array.shape"].split("x")))
        changes = {key: each[key] for key in ("core.memory.size", "chip.memory.bytes_per_cycle")}
        machines.setdefault((cores, *changes.values(), each["estimated_area_mm2"]), []).append(float(each["seconds"]))

    work = tomllib.loads(path.read_text())["workloads"]["decode"]
    steering = {key: work[key] for key in ("storage", "accumulate", "exp")}
    own = mf.compile(f"hf:{path.parent / 'llama-8b'}", target="wormhole", **work["inputs"], **steering)
    base = own._planned.machine

    def show(cores: object, scratchpad: str, bank_rate: float, area: float, times: list[float]) -> None:
        bandwidth = bank_rate * base.banks(base.home) * base.header.clock_ghz
        row(cores, scratchpad, f"{bandwidth:,.0f}", f"{area:.0f}", *(f"{seconds * 1e3:.1f}" for seconds in times))

    heading("Cores", "Scratchpad", "DRAM, GB/s", "mm²", "Decode, ms", "Prefill, ms")
    sizes = amount(base.memory(base.leaf).size), base.memory(base.home).bytes_per_cycle, silicon_of(base).area_mm2
    show(f"`wormhole` itself: {base.instances(base.leaf)}", *sizes, [own._seconds("decode"), own._seconds("prefill")])
    for (cores, scratchpad, bank_rate, area), times in sorted(machines.items(), key=lambda pair: pair[1]):
        show(cores, scratchpad, float(bank_rate), float(area), times)


if __name__ == "__main__":
    parts = silicon, search, llama
    for part in [part for part in parts if part.__name__ in sys.argv] or parts:
        part()
