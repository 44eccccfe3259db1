"""What `meshfold calibrate` does."""

import fnmatch
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from meshfold.calibration.constants import constants_of, with_values
from meshfold.calibration.fitting import Score, as_changes, fit, score, split, spread_of
from meshfold.calibration.replay import Replay, machine_with
from meshfold.calibration.tables import Measurement, of_own_chip, read_measurements
from meshfold.errors import Error, unknown
from meshfold.machine.load import machine_text
from meshfold.report.progress import on_terminal
from meshfold.support.files import write_atomically

_FEWEST_FOR_AN_ERROR = 3
_POOR = 0.2


def predict(target: str, tables: Sequence[Path]) -> None:
    for measurement in read_measurements(tables, target):
        if not isinstance(measurement.replay, Replay):
            print(f"warning: {measurement.replay}", file=sys.stderr)
        print(f"{measurement.predicted_microseconds():.6g}", flush=True)


def calibrate(target: str, tables: Sequence[Path], output: Path | None, kept: Sequence[str]) -> None:
    if output and (output.is_dir() or any(output.resolve() == table.resolve() for table in tables)):
        raise Error(f"-o {output} is a folder, or one of the tables. Name a file for the fitted machine.")
    constants = {constant.name: constant for constant in constants_of(machine_with(target, {}))}
    for pattern in (pattern for pattern in kept if not fnmatch.filter(constants, pattern)):
        raise unknown("constant", pattern, constants, "--keep")
    free = [each for name, each in constants.items() if not any(fnmatch.fnmatch(name, pattern) for pattern in kept)]
    fitted, left_out = split(usable(read_measurements(tables, target), target))
    with on_terminal("fitting") as advance:
        values, undetermined = fit(fitted, free, advance)
    print(
        f"Constants, from {len(fitted)} rows:" if values else f"The {len(fitted)} rows in the fit change no constant."
    )
    for constant, value in values.items():
        print(f"  {constant.name} = {value:g}, was {constant.value:g}")
    if undetermined:
        print("The rows cannot determine these, which stay as they were:")
        print("\n".join(f"  {constant.name} = {constant.value:g}" for constant in undetermined))
    scores = [score(each, as_changes(values)) for each in left_out]
    _print_errors(scores)
    if scores and (median := spread_of(each.error for each in scores)[0]) > _POOR:
        remedy = "Check the times' unit and the machine's rates, or measure more shapes and kernels."
        print(f"warning: the fit is poor, with a median error of {median:.0%}. {remedy}", file=sys.stderr)
    if output:
        by_mechanism = grouped(scores, lambda each: each.mechanism).items()
        errors = {name: spread_of(own) for name, own in by_mechanism if len(own) >= _FEWEST_FOR_AN_ERROR}
        earlier = machine_with(target, {}).header.errors
        if values and (dropped := [name for name in earlier if name not in errors]):
            print(f"The errors of {', '.join(dropped)} were for the old constants, and are left out.")
        errors = errors if values else dict(earlier) | errors
        write_atomically(output, with_values(machine_text(target), as_changes(values), errors))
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


def grouped(scores: Sequence[Score], key: Callable[[Score], str]) -> dict[str, list[float]]:
    errors = defaultdict(list)
    for each in scores:
        errors[key(each)].append(each.error)
    return dict(sorted(errors.items()))


def _print_errors(scores: Sequence[Score]) -> None:
    if not scores:
        print("No shape is left to score the fit on. Measure at least two.")
        return
    print(f"Errors on the {len(scores)} rows left out of the fit: count, median, 90th percentile, worst")
    for label, errors in grouped(scores, lambda each: each.measurement.label).items():
        median, high = spread_of(errors)
        print(f"  {label:<30} {len(errors):>4} {median:>7.1%} {high:>7.1%} {max(map(abs, errors)):>7.1%}")
