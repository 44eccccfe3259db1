"""Scores the simulator on all the published tables, and draws predicted against measured times."""

import math
import sys
from collections import defaultdict
from pathlib import Path

import silicon_gemm
from silicon import gemm, operators, transfers
from silicon.measurements import DATA, Row, preset_of, read_table, summary

Points = list[tuple[Row, float, float]]
"""Each row, with its measured and its predicted time."""

COLOURS = {"wormhole": "#d95f02", "blackhole": "#1b6ca8"}


def predictions(module, rows: list[Row], column: str) -> Points:
    return [(row, float(row[column]), module.experiment(row).predict()) for row in rows]


def table(points: Points, class_of) -> None:
    classes = defaultdict(list)
    for row, measured, predicted in points:
        for label in class_of(row):
            classes[preset_of(row), label].append(predicted / measured - 1)
    print("\n| Chip | Class | Count | Median | 90th percentile | Worst |\n|---|---|---|---|---|---|")
    for (chip, label), errors in sorted(classes.items()):
        print(f"| {chip} | {label} | {summary(errors)} |", flush=True)


def transfer_classes(row: Row) -> list[str]:
    pattern, who = row["pattern"], "all cores" if row["pattern"].startswith("all") else "one core"
    return ["all", f"{who}, {next(kind for kind in ('multicast', 'read', 'write') if kind in pattern)}"]


def operator_classes(row: Row) -> list[str]:
    if row["operator"] == "attention":
        rows = [each for each in read_table(DATA / "operators.csv") if preset_of(each) == preset_of(row)]
        return ["attention, in the fit" if row in operators.fitted_rows(rows) else "attention, left out"]
    if row["operator"] == "softmax":
        return ["softmax"]
    streams = "through DRAM" if "dram" in (row["memory"], row["other_memory"]) else "within L1"
    return [
        "element-wise, all",
        f"element-wise, {streams if row['other_shape'] in ('', row['shape']) else 'broadcast'}",
    ]


def network_gap(points: Points) -> None:
    print("\n| Chip | All cores, interleaved | Measured B/cycle | Predicted |\n|---|---|---|---|")
    for row, measured, predicted in points:
        if (
            row["pattern"].startswith("all")
            and row["pattern"].endswith("interleaved")
            and (row["bytes"], row["count"]) == ("2048", "256")
        ):
            total = 2048 * 256 * (64 if preset_of(row) == "wormhole" else 110)
            kind = row["pattern"].split("_")[1]
            print(f"| {preset_of(row)} | {kind}, NoC{row['noc']} | {total / measured:.0f} | {total / predicted:.0f} |")


def plot(panels: dict[str, Points], path: Path) -> None:
    side, margin = 240, 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {len(panels) * (side + margin) + 12} {side + 70}" '
        'font-family="sans-serif" font-size="11"><rect width="100%" height="100%" fill="white"/>'
    ]
    for number, (title, points) in enumerate(panels.items()):
        logs = [math.log10(time) for _, *times in points for time in times]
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
                for row, x, y in points
                if preset_of(row) == chip
            }
            marks = "".join(f"M{x} {y}h0" for x, y in sorted(dots))
            parts.append(f'<path d="{marks}" stroke="{colour}" stroke-width="4" stroke-linecap="round" opacity=".6"/>')
            parts.append(f'<text x="8" y="{16 + 14 * line}" fill="{colour}">{chip}</text>')
        parts.append("</g>")
    path.write_text("\n".join([*parts, "</svg>\n"]))


def main() -> None:
    products = predictions(gemm, read_table(DATA / "gemm.csv"), "math_cycles")
    silicon_gemm.score([row for row, _, _ in products], [predicted for _, _, predicted in products])
    moves = predictions(
        transfers, [row for row in read_table(DATA / "transfers.csv") if int(row["bytes"]) >= 1024], "cycles"
    )
    table(moves, transfer_classes)
    network_gap(moves)
    others = predictions(operators, read_table(DATA / "operators.csv"), "nanoseconds")
    table(others, operator_classes)
    if len(sys.argv) > 1:
        plot(
            {"Matmul (cycles)": products, "Transfers (cycles)": moves, "Other operators (ns)": others},
            Path(sys.argv[1]),
        )


if __name__ == "__main__":
    main()
