"""Fits the free constants of a machine file to measurements.

    python benchmarks/calibrate.py MACHINE.toml --chip NAME --transfers TABLE.csv --gemm TABLE.csv --operators TABLE.csv

The tables have the columns of those in silicon/data, and their rows are chosen by the start of `chip`.
Every constant belongs to a mechanism: none depends on a shape, a kernel or a plan. The fit takes every
other matmul shape and one attention row in three, so that the rest can score it, and one
 transfer in `--stride`.
"""

import argparse
import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from silicon import gemm, operators, transfers
from silicon.measurements import DATA, Experiment, preset_of, read_table, summary

from meshfold.machine.load import load_machine
from meshfold.support.documents import flatten, locate
from meshfold.support.files import read_text, write_atomically

MOVING = (
    *("chip.memory.efficiency", "chip.memory.latency_cycles"),
    *(
        f"chip.networks.*.{key}"
        for key in ("entry_cycles", "contention_loss", "multicast_setup_cycles", "acknowledge_cycles")
    ),
    *(f"core.movers.*.{key}" for key in ("read_cycles", "write_cycles", "address_cycles")),
)
COMPUTING = (
    "core.movers.*.sync_cycles",
    "core.matrix.overhead_cycles",
    "core.matrix.operand_bytes_per_cycle",
    "core.datapath.setup_cycles",
)
"""Transfers alone cannot show these."""
EXPONENTIAL = ("core.vector.cycles.exp_fast",)


def keys_of(target: str) -> dict[str, dict[str, float]]:
    """For each constant, the keys of the machine file that share it, with their values."""
    machine = load_machine(target)
    values = dict(flatten({name: level.model_dump() for name, level in machine.levels.items()}))
    return {
        constant: {key: value for key, value in values.items() if re.fullmatch(constant.replace("*", r"\w+"), key)}
        for constant in (*MOVING, *COMPUTING, *EXPONENTIAL)
    }


def fit(
    target: str, measured: list[tuple[Experiment, float]], constants: tuple[str, ...], known: dict, steps: int
) -> dict:
    """Least squares on the logarithms of times and of constants, with outliers played down."""
    keys = keys_of(target)
    start = np.log([max(next(known.get(key, value) for key, value in keys[name].items()), 0.01) for name in constants])
    most = np.array([0 if name.endswith("efficiency") else np.inf for name in constants])

    def values(point: np.ndarray) -> dict[str, float]:
        return known | {
            key: float(f"{math.exp(x):.3g}") for name, x in zip(constants, point, strict=True) for key in keys[name]
        }

    def residuals(point: np.ndarray) -> np.ndarray:
        return np.log([experiment.predict(target, values(point)) / cycles for experiment, cycles in measured])

    def slopes(point: np.ndarray) -> np.ndarray:
        # Wide steps, as contention makes the times ragged at a small scale.
        here, widths = residuals(point), np.where(np.isfinite(most), -0.03, -0.2)
        return np.column_stack([(residuals(point + step) - here) / step.sum() for step in np.diag(widths)])

    bounds = (start - 3, np.minimum(start + 3, most + 1e-9))
    result = least_squares(residuals, start, slopes, bounds, loss="soft_l1", f_scale=0.05, max_nfev=steps, x_scale=0.3)
    print(
        f"| {', '.join(name.rpartition('.')[2] for name in constants)} | {summary(np.expm1(result.fun))} |", flush=True
    )
    return values(result.x)


def with_constants(text: str, constants: Mapping[str, float]) -> str:
    lines = text.splitlines()
    for key, value in constants.items():
        number = locate("", text, key.split(".")).lstrip(":")
        if not number or not lines[int(number) - 1].startswith(name := key.rpartition(".")[2]):
            raise SystemExit(f"Give {key} a line of its own in the machine file, with a first guess.")
        lines[int(number) - 1] = f"{name} = {value:g}  # fitted"
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("machine", type=Path)
    parser.add_argument("--chip", required=True)
    parser.add_argument("--transfers", type=Path, default=DATA / "transfers.csv")
    parser.add_argument("--gemm", type=Path, default=DATA / "gemm.csv")
    parser.add_argument("--operators", type=Path, default=DATA / "operators.csv")
    parser.add_argument("--stride", type=int, default=5)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--write", action="store_true", help="put the constants into the machine file")
    flags = parser.parse_args()
    target = str(flags.machine)
    moves = [row for row in read_table(flags.transfers, transfers.COLUMNS) if preset_of(row) == flags.chip]
    products = [row for row in read_table(flags.gemm, (*gemm.COLUMNS, "math_cycles")) if preset_of(row) == flags.chip]
    if not moves or not products:
        raise SystemExit(f"Both tables need rows whose chip starts with {flags.chip}.")
    shapes = gemm.fitted_shapes(products)
    moving = [(transfers.experiment(row, target), float(row["cycles"])) for row in moves[:: flags.stride]]
    computing = [
        (gemm.experiment(row, target), float(row["math_cycles"])) for row in products if gemm.shape_of(row) in shapes
    ]
    constants = fit(target, moving, MOVING, {}, flags.steps)
    constants = fit(target, computing, COMPUTING, constants, flags.steps)
    attending = operators.fitted_rows([row for row in read_table(flags.operators) if preset_of(row) == flags.chip])
    if attending:
        measured = [(operators.experiment(row, target), float(row["nanoseconds"])) for row in attending]
        constants = fit(target, measured, EXPONENTIAL, constants, flags.steps)
    for key, value in constants.items():
        print(f"{key} = {value:g}")
    if flags.write:
        write_atomically(flags.machine, with_constants(read_text(flags.machine), constants))


if __name__ == "__main__":
    main()
