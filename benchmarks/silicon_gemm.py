"""Predicts the math cycles of TTNN matmuls, and scores the predictions against silicon.

python benchmarks/silicon_gemm.py [TABLE.csv]            score
python benchmarks/silicon_gemm.py TABLE.csv --predict    one integer a row, and nothing else
"""

import argparse
import itertools
import sys
from pathlib import Path

from silicon import gemm
from silicon.measurements import DATA, Row, read_table, summary

from meshfold import Error

CLEAR_MARGIN = 1.1


def score(rows: list[Row], predicted: list[float]) -> None:
    errors = [cycles / float(row["math_cycles"]) - 1 for row, cycles in zip(rows, predicted, strict=True)]
    published = read_table(DATA / "gemm.csv")
    print("| Chip | Rows | Count | Median | 90th percentile | Worst |\n|---|---|---|---|---|---|")
    for chip in dict.fromkeys(row["chip"] for row in rows):
        fitted = gemm.fitted_shapes([row for row in published if row["chip"] == chip])
        classes: dict[str, list[float]] = {"shapes left out of the fit": [], "shapes in the fit": []}
        for row, error in zip(rows, errors, strict=True):
            if row["chip"] == chip:
                classes[list(classes)[gemm.shape_of(row) in fitted]].append(error)
                classes.setdefault(f"all {row['dtype']}", []).append(error)
        for label, found in classes.items():
            if found:
                print(f"| {chip} | {label} | {summary(found)} |")

    pairs = agreed = 0
    for (one, ours), (other, theirs) in itertools.combinations(zip(rows, predicted, strict=True), 2):
        ratio = float(one["math_cycles"]) / float(other["math_cycles"])
        same_work = all(one[key] == other[key] for key in ("chip", "M", "K", "N", "dtype", "fidelity"))
        if same_work and max(ratio, 1 / ratio) > CLEAR_MARGIN:
            pairs, agreed = pairs + 1, agreed + (right := (ours > theirs) == (ratio > 1) and ours != theirs)
            if not right:
                print(f"ranked wrongly: {_label(one)}")
    print(f"\nPrograms for the same work that differ by over 10%: {agreed} of {pairs} pairs ranked as on silicon.\n")
    for error, row in sorted(zip(errors, rows, strict=True), key=lambda pair: -abs(pair[0]))[:5]:
        print(f"{error:+.0%} {_label(row)}")


def _label(row: Row) -> str:
    return f"{row['chip']} {row['M']}x{row['K']}x{row['N']} {row['dtype']} {row['fidelity']} {row['in0']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, nargs="?", default=DATA / "gemm.csv")
    parser.add_argument("--predict", action="store_true")
    flags = parser.parse_args()
    try:
        rows = read_table(flags.table, gemm.COLUMNS if flags.predict else (*gemm.COLUMNS, "math_cycles"))
        predicted = []
        for number, row in enumerate(rows, 1):
            try:
                predicted.append(gemm.experiment(row).predict())
            except (Error, ValueError, ZeroDivisionError) as error:
                raise Error(f"{flags.table}, row {number}: {error}") from None
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    if flags.predict:
        print("".join(f"{round(cycles)}\n" for cycles in predicted), end="")
    else:
        score(rows, predicted)


if __name__ == "__main__":
    main()
