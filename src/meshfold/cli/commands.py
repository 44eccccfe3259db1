"""What `plan`, `run` and `emit` do."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from xdsl.ir import Operation

from meshfold.backends import backend_named
from meshfold.cli.steering import settings_of
from meshfold.cli.values import check_size, check_values, describe_verdict, verdict_as_json
from meshfold.driver.compile import compile_source, open_source
from meshfold.driver.compiled import Compiled
from meshfold.driver.emitting import warnings
from meshfold.driver.inputs import RandomTensor, counts, described, pairs, parse_input
from meshfold.driver.model import ModelSource, OnnxFile
from meshfold.driver.planner import Planner
from meshfold.driver.settings import Settings
from meshfold.driver.sources import Source
from meshfold.dtypes import as_dtype
from meshfold.errors import Error, unknown
from meshfold.frontends.dsl.function import KernelFunction
from meshfold.ir.lengths import Dim, varies
from meshfold.ir.text import to_text
from meshfold.lowering.pipeline import STAGES, lower
from meshfold.report.progress import on_terminal
from meshfold.report.words import duration
from meshfold.search.result import PlannedLaunch

_MOST_FILES_NAMED = 24
_LARGEST_TABLE = 1 << 20


@dataclass(frozen=True)
class Flags:
    source: str
    target: str
    inputs: list[str] | None
    steering: Mapping[str, Any]
    save_plan: Path | None
    report: Path | None
    trace: Path | None
    out_dtype: str | None
    print_ir: str | None
    as_json: bool
    seed: int
    dims: list[str] | None
    at: list[str] | None
    save: Path | None = None
    to: str = ""
    output: Path = Path()
    top: int | None = None


class _Job(NamedTuple):
    compiled: Compiled
    settings: Settings
    inputs: Mapping[str, Any]
    lengths: dict[str, int]
    """Those that --at gives."""


def plan(flags: Flags) -> int:
    """Like the other commands, it returns the exit status."""
    with _json_alone(flags):
        job = _compile(flags)
        result = _present(job, flags, job.compiled.__str__)
    if flags.as_json:
        print(json.dumps(result))
    return 0


def run(flags: Flags) -> int:
    with _json_alone(flags):
        job = _compile(flags, draws_inputs=True)
        result = _present(job, flags, job.compiled.__str__)
        lengths = job.compiled._planned.module.dims | job.lengths
        inputs = {name: x.at(lengths) if isinstance(x, RandomTensor) else x for name, x in job.inputs.items()}
        verdict = check_values(job.compiled, inputs, flags.seed, flags.save)
    result |= verdict_as_json(verdict)
    closing = f"  values      {describe_verdict(verdict, as_dtype(job.settings.accumulate).name)}"
    print(json.dumps(result) if flags.as_json else closing)
    return 1 if result["ok"] is False else 0


def emit(flags: Flags) -> int:
    backend_named(flags.to, "--to")  # A misspelt name is refused before the search.
    with _json_alone(flags):
        job = _compile(flags)
        # What stands in the way of the machine's usual back end is left out, as this may be another.
        result = _present(job, flags, job.compiled._describe)
        with on_terminal(f"writing {flags.output}"):
            files = [str(path) for path in job.compiled.emit(flags.to, flags.output, flags.top)]
    print(json.dumps(result | {"files": files}) if flags.as_json else f"  wrote       {_listed(files, flags.output)}")
    return 0


def _json_alone(flags: Flags) -> AbstractContextManager[object]:
    """With --json, whatever else is printed (by the user's own code too) goes to standard error."""
    return redirect_stdout(sys.stderr if flags.as_json else sys.stdout)


def _compile(flags: Flags, draws_inputs: bool = False) -> _Job:
    if flags.print_ir and flags.print_ir not in (*STAGES, "program", "all"):
        raise unknown("stage", flags.print_ir, (*STAGES, "program", "all"), "--print-ir")
    dims = {name: Dim(name, most) for name, most in counts("--dim", flags.dims).items()}
    lengths = counts("--at", flags.at)
    inputs = {name: parse_input(name, text, dims) for name, text in pairs("-i", flags.inputs).items()}
    planner = Planner(flags.target, settings_of(flags.steering), on_terminal)
    with on_terminal(f"opening {flags.source}"):
        source = open_source(flags.source)
    if isinstance(source, OnnxFile):
        inputs = {name: dim for name, dim in dims.items() if name in source.dimensions} | inputs
    for name, (tensor, limit) in source.omitted(described(inputs)).items():
        inputs[name] = RandomTensor.like(tensor, limit)
    if draws_inputs:
        check_size(sum(value.tensor.size for value in inputs.values() if isinstance(value, RandomTensor)))

    compiled = compile_source(source, source.bind((), _arguments(planner.settings, source, flags, inputs)), planner)
    if unused := dims.keys() - compiled._planned.module.dims.keys():
        name = min(unused)
        raise Error(f"--dim {name}: no input has that length. Use it in a shape, as in -i a={name}x64:bf16.")
    return _Job(compiled, planner.settings, inputs, lengths)


def _present(job: _Job, flags: Flags, describe: Callable[[], str]) -> dict[str, Any]:
    """Writes the files that the flags ask for. Then it prints the plan or, with --json, returns its figures."""
    compiled = job.compiled
    timing = compiled.timing_at(**job.lengths) if job.lengths else compiled.timing
    for warning in warnings(compiled._planned):
        print(f"warning: {warning}", file=sys.stderr)
    for path, write in (
        (flags.save_plan, compiled.save_plan),
        (flags.report, compiled.report),
        (flags.trace, compiled.trace),
    ):
        if path:
            with on_terminal(f"writing {path}"):
                write(path)
    if flags.print_ir:
        _print_ir(compiled._planned.launches, flags.print_ir)
    if flags.as_json:
        return timing.as_json() | compiled._figures() | _emission(compiled)
    print(describe(), flush=True)
    if job.lengths:
        at = ", ".join(f"{name}={length}" for name, length in job.lengths.items())
        print(f"  at          {at}: {timing.cycles:,} cycles, {duration(timing.seconds)} ({timing.method})")
    return {}


def _listed(files: Sequence[str], folder: Path) -> str:
    return ", ".join(files) if len(files) <= _MOST_FILES_NAMED else f"{len(files)} files in {folder}"


def _emission(compiled: Compiled) -> dict[str, Any]:
    return {
        "backend": compiled._backend.name,
        "emittable": not compiled._obstacles,
        "obstacles": compiled._obstacles,
        "warnings": warnings(compiled._planned),
    }


def _arguments(
    settings: Settings, source: Source | ModelSource, flags: Flags, inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """A random tensor is drawn only if its values bear on the plan."""
    is_kernel = isinstance(source, Source) and isinstance(source.function, KernelFunction)
    declared = described(inputs)
    for name, x in inputs.items():
        if not isinstance(x, RandomTensor) or varies(x.tensor.sizes):
            continue
        # Errors are measured on values, and lookups are timed on the very integers that `run` uses.
        if settings.storage == "auto" or (is_kernel and _may_be_table(x)):
            declared[name] = x.fill(name, flags.seed)
    if flags.out_dtype:
        if isinstance(source, ModelSource) or "out_dtype" not in source.signature.parameters:
            raise Error(
                f"--out-dtype: {source.name} has no argument out_dtype, so its own code sets its result's type."
            )
        declared["out_dtype"] = as_dtype(flags.out_dtype)
    return declared


def _may_be_table(x: RandomTensor) -> bool:
    """Narrow or very many integers are data, such as quantised weights."""
    return bool(x.bounds) and x.tensor.dtype.bits >= 32 and x.tensor.size <= _LARGEST_TABLE


def _print_ir(launches: Sequence[PlannedLaunch], wanted: str) -> None:
    def show(stage: str, op: Operation) -> None:
        if wanted in (stage, "all") or (wanted, stage) == ("program", STAGES[-1]):
            print(f"// {stage}\n{to_text(op)}")

    for launch in launches:
        lower(launch.problem, launch.plan, show)
