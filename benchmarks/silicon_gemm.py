"""Predicts the math cycles of TTNN matmuls, for a table with the columns of `silicon/gemm.csv`.

python benchmarks/silicon_gemm.py [TABLE.csv]            score each chip's rows
python benchmarks/silicon_gemm.py TABLE.csv --predict    one integer a row, and nothing else
"""

import argparse
import sys
from pathlib import Path

from meshfold import Error
from meshfold.calibration.fitting import spread_of
from meshfold.calibration.products import with_blocks
from meshfold.calibration.reading import read_rows
from meshfold.calibration.rows import Row


def chip_of(row: Row) -> str:
    return row["chip"].partition("_")[0].lower()


def math_cycles(row: Row) -> float:
    return with_blocks(row, chip_of(row)).simulate(chip_of(row), {})[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, nargs="?", default=Path(__file__).parent / "silicon/gemm.csv")
    parser.add_argument("--predict", action="store_true")
    flags = parser.parse_args()
    rows = read_rows(flags.table, ("m", "k", "n"))
    if flags.predict:
        print("".join(f"{round(math_cycles(row))}\n" for row in rows), end="")
        return
    print("| Chip | Count | Median | 90th percentile |\n|---|---|---|---|")
    for chip in dict.fromkeys(map(chip_of, rows)):
        errors = [math_cycles(row) / row.number("math_cycles") - 1 for row in rows if chip_of(row) == chip]
        print("| {} | {} | {:.1%} | {:.1%} |".format(chip, len(errors), *spread_of(errors)))


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
