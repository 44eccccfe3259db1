"""What `meshfold calibrate` does."""

import fnmatch
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from meshfold.calibration.constants import Constant, constants_of, moved, with_values
from meshfold.calibration.fitting import Fit, Score, as_changes, fit, score, split, spread_of
from meshfold.calibration.replay import Replay, machine_with
from meshfold.calibration.tables import Measurement, of_own_chip, read_measurements
from meshfold.errors import Error, unknown
from meshfold.machine.load import machine_file, machine_text
from meshfold.report.progress import on_terminal
from meshfold.support.files import write_atomically

_FEWEST_FOR_AN_ERROR = 3
"""Rows that lean on a mechanism, for its errors to be written to the file."""
_POOR_MEDIAN = 0.2


def predict(target: str, tables: Sequence[Path]) -> None:
    for measurement in read_measurements(tables, target):
        if not isinstance(measurement.replay, Replay):
            print(f"warning: {measurement.replay}", file=sys.stderr)
        print(f"{measurement.predicted_microseconds():.6g}", flush=True)


def calibrate(target: str, tables: Sequence[Path], output: Path | None, kept: Sequence[str]) -> None:
    if output and (output.is_dir() or any(output.resolve() == table.resolve() for table in tables)):
        raise Error(f"-o {output} is a folder, or one of the tables. Name a file for the fitted machine.")
    free = _free_constants(target, kept)
    fitted, left_out = split(usable(read_measurements(tables, target), target))
    with on_terminal("fitting") as advance:
        found = fit(fitted, free, advance)
    _print_constants(found, len(fitted))
    scores = [score(each, as_changes(found.values)) for each in left_out]
    _print_errors(scores)
    if scores and (median := spread_of(each.error for each in scores)[0]) > _POOR_MEDIAN:
        remedy = "Check the times' unit and the machine's rates, or measure more shapes and kernels."
        print(f"warning: the fit is poor, with a median error of {median:.0%}. {remedy}", file=sys.stderr)
    if output:
        _write_machine(target, found, scores, output)


def _free_constants(target: str, kept: Sequence[str]) -> list[Constant]:
    constants = {constant.name: constant for constant in constants_of(machine_with(target, {}))}
    for pattern in kept:
        if not fnmatch.filter(constants, pattern):
            raise unknown("constant", pattern, constants, "--keep")
    return [each for name, each in constants.items() if not any(fnmatch.fnmatch(name, pattern) for pattern in kept)]


def _write_machine(target: str, found: Fit, scores: Sequence[Score], output: Path) -> None:
    by_mechanism = _grouped(scores, lambda each: each.mechanism)
    errors = {name: spread_of(own) for name, own in by_mechanism.items() if len(own) >= _FEWEST_FOR_AN_ERROR}
    earlier = {str(name): spread for name, spread in machine_with(target, {}).header.errors.items()}
    if not found.values:
        errors = earlier | errors
    elif dropped := [name for name in earlier if name not in errors]:
        print(f"The errors of {', '.join(dropped)} were for the old constants, and are left out.")
    text = with_values(machine_text(target), as_changes(found.values), errors)
    write_atomically(output, moved(text, machine_file(target).parent, output.parent))
    print(f"Wrote {output}.")


def usable(measurements: Sequence[Measurement], target: str) -> list[Measurement]:
    """It warns of each row that it cannot rebuild."""
    own = of_own_chip(measurements, target)
    for each in own:
        if each.kind.time not in each.row.cells:
            raise Error(f"{each.row.table} has no column {each.kind.time}, which a fit needs.")
        each.row.number(each.kind.time)  # A time that is missing is refused before any work.
    timed = [each for each in own if each.is_of_device]
    for each in (each for each in timed if not isinstance(each.replay, Replay)):
        print(f"warning: {each.replay}", file=sys.stderr)
    if not (rebuilt := [each for each in timed if isinstance(each.replay, Replay)]):
        raise Error("no row is a run on the device that meshfold can rebuild, so there is nothing to fit.")
    return rebuilt


def _grouped(scores: Sequence[Score], key: Callable[[Score], str]) -> dict[str, list[float]]:
    errors = defaultdict(list)
    for each in scores:
        errors[key(each)].append(each.error)
    return dict(sorted(errors.items()))


def _print_constants(found: Fit, rows: int) -> None:
    print(f"Constants, from {rows} rows:" if found.values else f"The {rows} rows in the fit change no constant.")
    for constant, value in found.values.items():
        print(f"  {constant.name} = {value:g}, was {constant.value:g}")
    if found.undetermined:
        print("The rows cannot determine these, which stay as they were:")
    for constant in found.undetermined:
        print(f"  {constant.name} = {constant.value:g}")


def _print_errors(scores: Sequence[Score]) -> None:
    if not scores:
        print("No shape is left to score the fit on. Measure at least two.")
        return
    print(f"Errors on the {len(scores)} rows left out of the fit: count, median, 90th percentile, worst")
    for label, errors in _grouped(scores, lambda each: each.measurement.label).items():
        median, high = spread_of(errors)
        print(f"  {label:<30} {len(errors):>4} {median:>7.1%} {high:>7.1%} {max(map(abs, errors)):>7.1%}")
