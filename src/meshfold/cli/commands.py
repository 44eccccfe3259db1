"""What `plan`, `run` and `emit` do."""

import contextlib
import io
import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.ir import Operation

from meshfold.api import compile_source, open_source
from meshfold.compiler import BACKENDS, Compiled, execute
from meshfold.dtypes import Array, as_dtype
from meshfold.errors import Error, unknown
from meshfold.files import write_atomically
from meshfold.frontends.dsl.function import KernelFunction
from meshfold.frontends.launching import as_array, is_tensor
from meshfold.inputs import RandomTensor, described, layouts, pairs, parse_input, settings
from meshfold.ir.interpreter import interpret
from meshfold.ir.text import to_text
from meshfold.ir.tolerance import Verdict, judge, overall
from meshfold.lowering.pipeline import STAGES, lower
from meshfold.models import OnnxFile
from meshfold.planner import Planner
from meshfold.report.progress import on_terminal
from meshfold.search.launch import Launch
from meshfold.sources import Source

MAX_RUN_ELEMENTS = 1 << 29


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
            _check_size(sum(value.tensor.size for value in inputs.values() if isinstance(value, RandomTensor)))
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
            verdict = _run(compiled, planner.launches, inputs, flags)
            result |= asdict(verdict) | {"max_error": min(verdict.max_error, sys.float_info.max)}
            outcome = "ok" if verdict.ok else "WRONG"
            closing = f"  values      {outcome}: error {verdict.max_error:.3g}, tolerance {verdict.tolerance:.3g}"
        elif command == "emit":
            result["files"] = [str(path) for path in compiled.emit(flags.to, flags.output, flags.top)]
            closing = f"  wrote       {', '.join(result['files'])}"
    if flags.as_json or command != "plan":
        print(json.dumps(result) if flags.as_json else closing)
    return 0 if result.get("ok", True) else 1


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


def _check_size(elements: int) -> None:
    if elements > MAX_RUN_ELEMENTS:
        raise Error(
            f"run would hold {elements:,} elements, and its limit is {MAX_RUN_ELEMENTS:,}. Use plan, or smaller shapes."
        )


def _run(compiled: Compiled, launches: list[Launch], inputs: Mapping[str, Any], flags: Flags) -> Verdict:
    _check_size(max((sum(x.size for x in launch.problem.tensors.values()) for launch in launches), default=0))
    arguments = {
        name: value.fill(name, flags.seed) if isinstance(value, RandomTensor) else value
        for name, value in inputs.items()
    }
    saved = {name: _widened(value) for name, value in arguments.items() if flags.save and value is not None}
    verdicts: list[Verdict] = []
    written: list[Array] = []

    def check(launch: Launch, tensors: Mapping[str, Array]) -> None:
        problem = launch.problem
        with on_terminal("computing the reference") as advance:
            references = interpret(problem.kernel, tensors, as_dtype(problem.options.accumulate), advance)
        with on_terminal("computing values") as advance:
            execute(launch, tensors, flags.seed, advance)
        for name, reference in references.items():
            verdicts.append(judge(tensors[name], *reference, problem.tensors[name].dtype))
            written.append(tensors[name])

    returned = compiled._run((), arguments, check)
    if flags.save:
        results = [
            value for value in (returned if isinstance(returned, tuple | list) else [returned]) if is_tensor(value)
        ]
        given = [arguments[name] for name in compiled._declared if isinstance(arguments.get(name), np.ndarray)]
        changed = [array for array in given if any(np.may_share_memory(array, each) for each in written)]
        saved |= {f"out{number}": _widened(value) for number, value in enumerate(results or changed or written)}
        _save(flags.save, saved)
    return overall(verdicts)


def _widened(value: Any) -> Array:
    array = as_array(value)
    return array.astype(np.float32) if array.dtype.name in ("bfloat16", "float8_e4m3fn") else array.copy()


def _save(path: Path, arrays: Mapping[str, Any]) -> None:
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    write_atomically(path, archive.getvalue())
