"""What `plan`, `run` and `emit` do."""

import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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

_ANOTHER_PLAN = "Its files have another plan than this, with the tensors interleaved over the chips and no pins."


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


def carry_out(command: str, flags: Flags) -> int:
    """Returns the exit status."""
    if flags.print_ir and flags.print_ir not in (*STAGES, "program", "all"):
        raise unknown("stage", flags.print_ir, (*STAGES, "program", "all"), "--print-ir")
    if command == "emit":
        backend_named(flags.to, "--to")
    # With --json, whatever else is printed (by the user's own code too) goes to standard error.
    with contextlib.redirect_stdout(sys.stderr if flags.as_json else sys.stdout):
        dims, lengths = (
            {name: Dim(name, most) for name, most in counts("--dim", flags.dims).items()},
            counts("--at", flags.at),
        )
        inputs = {name: parse_input(name, text, dims) for name, text in pairs("-i", flags.inputs).items()}
        planner = Planner(flags.target, settings_of(flags.steering), on_terminal)
        source = open_source(flags.source)
        if isinstance(source, OnnxFile):
            inputs = {name: dim for name, dim in dims.items() if name in source.dimensions} | inputs
        for name, (tensor, limit) in source.omitted(described(inputs)).items():
            inputs[name] = RandomTensor.like(tensor, limit)
        if command == "run":
            check_size(sum(value.tensor.size for value in inputs.values() if isinstance(value, RandomTensor)))
        compiled = _compile(planner, source, flags, inputs)
        for name in dims.keys() - compiled._planned.module.dims.keys():
            raise Error(f"--dim {name}: no input has that length. Use it in a shape, as in -i a={name}x64:bf16.")
        timing = compiled.timing_at(**lengths) if lengths else compiled.timing
        result = timing.as_json() | compiled._figures() | _emission(compiled) if flags.as_json else {}
        for warning in warnings(compiled._planned):
            print(f"warning: {warning}", file=sys.stderr)
        if command == "emit" and compiled._planned.on_mesh and not backend_named(flags.to, "--to").has_collectives:
            print(f"warning: --to {flags.to} has no collectives. {_ANOTHER_PLAN}", file=sys.stderr)
        if flags.save_plan:
            compiled.save_plan(flags.save_plan)
        if flags.report:
            compiled.report(flags.report)
        if flags.trace:
            compiled.trace(flags.trace)
        if flags.print_ir:
            _print_ir(compiled._planned.launches, flags.print_ir)
        if not flags.as_json:
            # `emit` says for itself what stands in the way of the back end that it is asked for.
            print(compiled._describe() if command == "emit" else compiled, flush=True)
            if lengths:
                at = ", ".join(f"{name}={length}" for name, length in lengths.items())
                print(f"  at          {at}: {timing.cycles:,} cycles, {duration(timing.seconds)} ({timing.method})")
        if command == "run":
            in_call = {
                name: x.at(compiled._planned.module.dims | lengths) if isinstance(x, RandomTensor) else x
                for name, x in inputs.items()
            }
            verdict = check_values(compiled, in_call, flags.seed, flags.save)
            result |= verdict_as_json(verdict)
            closing = f"  values      {describe_verdict(verdict, as_dtype(planner.settings.accumulate).name)}"
        elif command == "emit":
            result["files"] = [str(path) for path in compiled.emit(flags.to, flags.output, flags.top)]
            closing = f"  wrote       {_listed(result['files'], flags.output)}"
    if flags.as_json or command != "plan":
        print(json.dumps(result) if flags.as_json else closing)
    return 1 if result.get("ok") is False else 0


def _listed(files: Sequence[str], folder: Path) -> str:
    return ", ".join(files) if len(files) <= _MOST_FILES_NAMED else f"{len(files)} files in {folder}"


def _emission(compiled: Compiled) -> dict[str, Any]:
    return {
        "backend": compiled._backend.name,
        "emittable": not compiled._obstacles,
        "obstacles": compiled._obstacles,
        "warnings": warnings(compiled._planned),
    }


def _compile(planner: Planner, source: Source | ModelSource, flags: Flags, inputs: Mapping[str, Any]) -> Compiled:
    declared = described(inputs)
    if planner.settings.storage == "auto":  # Errors are measured on values.
        declared |= {
            name: x.fill(name, flags.seed)
            for name, x in inputs.items()
            if isinstance(x, RandomTensor) and not varies(x.tensor.sizes)
        }
    if isinstance(source, Source) and isinstance(source.function, KernelFunction):
        # Loops and addresses that look up integers are timed on the very ones that `run` uses.
        drawn = {
            name: x
            for name, x in inputs.items()
            if isinstance(x, RandomTensor) and x.bounds and x.tensor.size <= 1 << 20 and not varies(x.tensor.sizes)
        }
        declared |= {name: x.fill(name, flags.seed) for name, x in drawn.items() if x.tensor.dtype.bits >= 32}
    if flags.out_dtype:
        if isinstance(source, ModelSource) or "out_dtype" not in source.signature.parameters:
            raise Error(
                f"--out-dtype: {source.name} has no argument out_dtype, so its own code sets its result's type."
            )
        declared["out_dtype"] = as_dtype(flags.out_dtype)
    return compile_source(source, source.bind((), declared), planner)


def _print_ir(launches: Sequence[PlannedLaunch], wanted: str) -> None:
    def show(stage: str, op: Operation) -> None:
        if wanted in (stage, "all") or (wanted, stage) == ("program", STAGES[-1]):
            print(f"// {stage}\n{to_text(op)}")

    for launch in launches:
        lower(launch.problem, launch.plan, show)
