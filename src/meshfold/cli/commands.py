"""What `plan`, `run` and `emit` do."""

import contextlib
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xdsl.ir import Operation

from meshfold.api import compile_source, open_source
from meshfold.cli.values import check_size, check_values, describe_verdict, verdict_as_json
from meshfold.compiler import BACKENDS, Compiled
from meshfold.dtypes import as_dtype
from meshfold.errors import Error, unknown
from meshfold.frontends.dsl.function import KernelFunction
from meshfold.inputs import RandomTensor, described, layouts, pairs, parse_input, settings
from meshfold.ir.text import to_text
from meshfold.lowering.pipeline import STAGES, lower
from meshfold.models import OnnxFile
from meshfold.planner import Planner
from meshfold.report.progress import on_terminal
from meshfold.search.launch import Launch
from meshfold.sources import Source


@dataclass(frozen=True)
class Flags:
    source: str
    target: str
    inputs: list[str] | None
    pin: list[str] | None
    set: list[str] | None
    plan: Path | None
    save_plan: Path | None
    baseline: str | None
    layout: list[str] | None
    no_cache: bool
    no_tune: bool
    report: Path | None
    trace: Path | None
    fidelity: str | None
    accumulate: str
    exp: str
    out_dtype: str | None
    print_ir: str | None
    as_json: bool
    seed: int
    save: Path | None = None
    to: str = ""
    output: Path = Path()
    top: int | None = None


def carry_out(command: str, flags: Flags) -> int:
    """Returns the exit status."""
    if flags.print_ir and flags.print_ir not in (*STAGES, "program", "all"):
        raise unknown("stage", flags.print_ir, (*STAGES, "program", "all"), "--print-ir")
    if command == "emit" and flags.to not in BACKENDS:
        raise unknown("back end", flags.to, BACKENDS, "--to")
    # With --json, whatever else is printed (by the user's own code too) goes to standard error.
    with contextlib.redirect_stdout(sys.stderr if flags.as_json else sys.stdout):
        inputs = {name: parse_input(name, text) for name, text in pairs("-i", flags.inputs).items()}
        planner = _planner(flags)
        source = open_source(flags.source)
        for name, (tensor, limit) in source.omitted(described(inputs)).items():
            inputs[name] = RandomTensor.like(tensor, limit)
        if command == "run":
            check_size(sum(value.tensor.size for value in inputs.values() if isinstance(value, RandomTensor)))
        compiled = _compile(planner, source, flags, inputs)
        result = compiled.timing.as_json()
        if flags.save_plan:
            compiled.save_plan(flags.save_plan)
        if flags.report:
            compiled.report(flags.report)
        if flags.trace:
            compiled.trace(flags.trace)
        if flags.print_ir:
            _print_ir(planner.launches, flags.print_ir)
        if not flags.as_json:
            print(compiled, flush=True)
        if command == "run":
            verdict = check_values(compiled, planner.launches, inputs, flags.seed, flags.save)
            result |= verdict_as_json(verdict)
            closing = f"  values      {describe_verdict(verdict, as_dtype(flags.accumulate).name)}"
        elif command == "emit":
            result["files"] = [str(path) for path in compiled.emit(flags.to, flags.output, flags.top)]
            closing = f"  wrote       {', '.join(result['files'])}"
    if flags.as_json or command != "plan":
        print(json.dumps(result) if flags.as_json else closing)
    return 1 if result.get("ok") is False else 0


def _planner(flags: Flags) -> Planner:
    planner = Planner(
        flags.target,
        pin=settings("--pin", flags.pin),
        set=settings("--set", flags.set),
        plan=flags.plan,
        baseline=flags.baseline,
        layout=layouts(flags.layout),
        no_cache=flags.no_cache,
        tune=not flags.no_tune,
        fidelity=flags.fidelity,
        accumulate=flags.accumulate,
        exp=flags.exp,
    )
    planner.progress = on_terminal
    return planner


def _compile(planner: Planner, source: Source | OnnxFile, flags: Flags, inputs: Mapping[str, Any]) -> Compiled:
    declared = described(inputs)
    if isinstance(source, Source) and isinstance(source.function, KernelFunction):
        # Loops and addresses that look up integers are timed on the very ones that `run` uses.
        drawn = {
            name: x
            for name, x in inputs.items()
            if isinstance(x, RandomTensor) and x.bounds and x.tensor.size <= 1 << 20
        }
        declared |= {name: x.fill(name, flags.seed) for name, x in drawn.items() if x.tensor.dtype.bits >= 32}
    if flags.out_dtype:
        if isinstance(source, OnnxFile) or "out_dtype" not in source.signature.parameters:
            raise Error(
                f"--out-dtype: {source.name} has no argument out_dtype, so its own code sets its result's type."
            )
        declared["out_dtype"] = as_dtype(flags.out_dtype)
    return compile_source(planner, source, source.bind((), declared))


def _print_ir(launches: list[Launch], wanted: str) -> None:
    def show(stage: str, op: Operation) -> None:
        if wanted in (stage, "all") or (wanted, stage) == ("program", STAGES[-1]):
            print(f"// {stage}\n{to_text(op)}")

    for launch in launches:
        lower(launch.problem, launch.plan, show)
