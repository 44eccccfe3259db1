"""Scores the simulator on the published tables, on the rows that `meshfold calibrate` leaves out of its fit.

python benchmarks/accuracy.py [PICTURE.svg]
"""

import math
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tables import detail, heading, row

from meshfold.calibration.command import usable
from meshfold.calibration.fitting import score, split, spread_of
from meshfold.calibration.tables import Measurement, read_measurements

TABLES = Path(__file__).parent / "silicon"
COLOURS = {"wormhole": "#d95f02", "blackhole": "#1b6ca8"}
MESHES = {"wormhole": "wormhole-t3k", "blackhole": "blackhole-quietbox"}
PANELS = {"gemm": "Matmul", "matmul": "Matmul", "transfers": "Transfers"}
WORK = ("board", "grid", "m", "k", "n", "dtype", "a_dtype", "b_dtype", "fidelity", "time_measured_by")
"""Rows of one table that agree in these columns did the same work."""
TITLES = {
    "gemm": "multicast matmuls, by math cycles",
    "1d_mcast_in0": "1D decode products",
    "2d_mcast": "2D with f32 accumulation",
    "dram_sharded": "DRAM-sharded decode products",
    "minimal_matmul": "`minimal_matmul`",
    "small_m_matmul": "`small_m_matmul`",
    "tt-lang_summa": "tt-lang's SUMMA",
    "ttnn_auto_v2": "the automatic selector",
    "ttnn_default": "TTNN's default",
    "attention": "attention, with its chunks not given",
}
"""For the programs whose names in the tables say little."""


class Point(NamedTuple):
    chip: str
    table: str
    label: str
    is_left_out: bool
    work: tuple[str, ...]
    measured: float
    simulated: float


def label_of(each: Measurement) -> str:
    says_too_little = each.row.table.stem == "matmul" and not (each.row["config"] or "ttnn" in each.label)
    title = TITLES.get(each.label, each.label)
    return title + ", settings not given" * says_too_little + ", timed on the host" * each.is_timed_on_host


def points_of(chip: str) -> list[Point]:
    names = ("gemm", "matmul", "transfers", "operators")
    fitted, left_out = split(usable(read_measurements([TABLES / f"{name}.csv" for name in names], chip), chip))
    if chip == "wormhole":  # No fit has these, as they do not give their chunks.
        left_out += read_measurements([TABLES / "attention.csv"], chip)[::3]
    mesh = MESHES[chip]
    more_fitted, more_left_out = split(usable(read_measurements([TABLES / "collectives.csv"], mesh), mesh))
    fitted, left_out, points = fitted + more_fitted, left_out + more_left_out, []
    for each in (*fitted, *left_out):
        work = tuple(each.row[column] for column in WORK)
        times = each.cycles, score(each, {}).simulated
        points.append(Point(chip, each.row.table.stem, label_of(each), each in left_out, work, *times))
    return points


def print_errors(points: list[Point]) -> None:
    classes = defaultdict(lambda: {chip: [] for chip in COLOURS})
    for each in (each for each in points if each.is_left_out):
        classes[each.table, each.label][each.chip].append(each.simulated / each.measured - 1)
    heading(
        "Rows",
        *(title for chip in COLOURS for title in (f"{chip.title()}: count", "Median", "90th percentile")),
    )
    for (_, label), by_chip in sorted(classes.items()):
        cells = []
        for errors in by_chip.values():
            cells += [len(errors), *(f"{error:.1%}" for error in spread_of(errors))] if errors else ["", "", ""]
        row(label, *cells)


def print_favourites(points: list[Point]) -> None:
    """Where the same work was measured with several settings, what it costs to trust the simulator's choice."""
    rivals, losses = defaultdict(list), {}
    for each in (each for each in points if PANELS.get(each.table) == "Matmul" and "not given" not in each.label):
        rivals[each.chip, each.table, *each.work].append(each)
    for work, own in rivals.items():
        if len(own) > 1:
            favourite = min(own, key=lambda each: each.simulated)
            losses[work] = favourite.measured / min(each.measured for each in own) - 1
    misses = {work: loss for work, loss in losses.items() if loss > 0.05}
    print(
        "\nWhere one product was measured with several settings, the simulator's favourite is within 5% of the fastest "
        f"on silicon in {len(losses) - len(misses)} cases of {len(losses)}."
    )
    for work, loss in misses.items():
        detail(f"  {loss:.0%} slower:", *filter(None, work))


def plot(panels: dict[str, list[Point]], path: Path) -> None:
    side, margin = 240, 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {len(panels) * (side + margin) + 12} {side + 70}" '
        'font-family="sans-serif" font-size="11"><rect width="100%" height="100%" fill="white"/>'
    ]
    for number, (title, points) in enumerate(panels.items()):
        logs = [math.log10(time) for each in points for time in (each.measured, each.simulated)]
        low, high = math.floor(min(logs)), math.ceil(max(logs))
        scale = side / (high - low)
        parts += [
            f'<g transform="translate({margin + number * (side + margin)} 24)">',
            f'<text y="-8" font-weight="bold">{title}</text>',
            f'<path d="M0 0H{side}V{side}H0ZM0 {side}L{side} 0" fill="none" stroke="#999"/>',
            f'<text x="{side / 2}" y="{side + 32}" text-anchor="middle">measured</text>',
            f'<text transform="translate(-30 {side / 2}) rotate(-90)" text-anchor="middle">simulated</text>',
        ]
        for power in range(low, high + 1):
            at = (power - low) * scale
            parts.append(f'<text x="{at:.0f}" y="{side + 14}" text-anchor="middle">1e{power}</text>')
            parts.append(f'<text x="-4" y="{side - at + 4:.0f}" text-anchor="end">1e{power}</text>')
        for line, (chip, colour) in enumerate(COLOURS.items()):
            dots = {
                (round((math.log10(x) - low) * scale), round((high - math.log10(y)) * scale))
                for own, *_, x, y in points
                if own == chip
            }
            marks = "".join(f"M{x} {y}h0" for x, y in sorted(dots))
            parts.append(f'<path d="{marks}" stroke="{colour}" stroke-width="4" stroke-linecap="round" opacity=".6"/>')
            parts.append(f'<text x="8" y="{16 + 14 * line}" fill="{colour}">{chip}</text>')
        parts.append("</g>")
    path.write_text("\n".join([*parts, "</svg>\n"]))


def main() -> None:
    with ProcessPoolExecutor() as pool:
        points = [point for own in pool.map(points_of, COLOURS) for point in own]
    print_errors(points)
    print_favourites(points)
    if len(sys.argv) > 1:
        panels = defaultdict(list)
        for each in points:
            panels[f"{PANELS.get(each.table, 'Other operators')} (cycles)"].append(each)
        plot(panels, Path(sys.argv[1]))


if __name__ == "__main__":
    main()
