"""What `run` adds to `plan`: it draws the inputs, computes the values, and checks them against the reference."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshfold.driver.compiled import Compiled
from meshfold.driver.inputs import RandomTensor
from meshfold.driver.running import execute
from meshfold.dtypes import Array, as_dtype
from meshfold.errors import Error
from meshfold.frontends.launching import as_array, is_tensor
from meshfold.ir.interpreter import Reference, interpret
from meshfold.ir.verdict import Verdict, judge, overall
from meshfold.report.progress import on_terminal, silent
from meshfold.search.result import PlannedLaunch
from meshfold.support.archives import npz_bytes
from meshfold.support.files import write_atomically

MAX_RUN_ELEMENTS = 1 << 29
_USER_DEFINED = 2
"""What `isbuiltin` is for a type such as bf16, which NumPy cannot load from a file."""


def check_size(elements: int) -> None:
    if elements > MAX_RUN_ELEMENTS:
        raise Error(
            f"run would hold {elements:,} elements, and its limit is {MAX_RUN_ELEMENTS:,}. Use plan, or smaller shapes."
        )


def check_values(compiled: Compiled, inputs: Mapping[str, Any], seed: int, save: Path | None) -> Verdict:
    check_size(max((sum(x.size for x in launch.problem.tensors.values()) for launch in compiled._launches), default=0))
    arguments = {
        name: value.fill(name, seed) if isinstance(value, RandomTensor) else value for name, value in inputs.items()
    }
    saved = {name: _widened(value) for name, value in arguments.items() if save and value is not None}
    verdicts: list[Verdict] = []
    written: list[Array] = []

    def check(launch: PlannedLaunch, tensors: Mapping[str, Array]) -> None:
        problem = launch.problem
        before = {**tensors, **{name: tensors[name].copy() for name in problem.kernel.outputs}}
        with on_terminal("computing values") as advance:
            execute(launch, tensors, seed, advance)
        with on_terminal("computing the reference") as advance:
            references = _references(launch, before, tensors, advance)
        for name, reference in references.items():
            verdicts.append(judge(tensors[name], *reference, problem.tensors[name].dtype))
            written.append(tensors[name])
        advance_all(1 / count)

    on_mesh = compiled._planned.on_mesh
    count = len(compiled._launches) * (on_mesh.mesh.count if on_mesh else 1)
    with (on_terminal if count > 1 else silent)(f"checking {count:,} launches") as advance_all:
        returned = compiled._run((), arguments, check)
    if save:
        results = [
            value for value in (returned if isinstance(returned, tuple | list) else [returned]) if is_tensor(value)
        ]
        module = compiled._interface
        given = {name: arguments[name] for name in module.parameters if isinstance(arguments.get(name), np.ndarray)}
        changed = [
            array
            for name, array in given.items()
            if name in module.written or any(np.may_share_memory(array, each) for each in written)
        ]
        _save(save, saved, results or changed or written)
    return overall(verdicts)


def _save(path: Path, inputs: Mapping[str, Array], results: Sequence[Any]) -> None:
    """An input that has a result's name gets an underscore after it."""
    outputs = {f"out{number}": _widened(value) for number, value in enumerate(results)}
    renamed = {f"{name}_" if name in outputs else name: array for name, array in inputs.items()}
    write_atomically(path, npz_bytes(renamed | outputs))


def _references(
    launch: PlannedLaunch, before: Mapping[str, Array], after: Mapping[str, Array], advance: Callable[[float], None]
) -> dict[str, Reference]:
    """The values are those of the kernel as it was written. Expanding its functions adds only to the tolerance."""
    kernels = dict.fromkeys([launch.written or launch.problem.kernel, launch.problem.kernel])
    accumulator = as_dtype(launch.problem.options.accumulate)
    runs = [
        interpret(each, before, accumulator, lambda share: advance(share / len(kernels)), after) for each in kernels
    ]
    written, rewritten = runs[0], runs[-1]
    return {
        name: Reference(values, np.fmax(tolerance, rewritten[name].tolerance) if len(runs) > 1 else tolerance)
        for name, (values, tolerance) in written.items()
    }


def describe_verdict(verdict: Verdict, accumulate: str) -> str:
    figures = (
        f"error {verdict.max_error:.3g}, tolerance {verdict.tolerance:.3g}; "
        f"off by {verdict.relative_error * 100:.3g}% of the result"
    )
    if not verdict.ok:
        return f"WRONG: {figures}"
    if not verdict.doubt:
        return f"ok: {figures}"
    remedy = "Use inputs that cancel less" if accumulate == "f32" else "Use --accumulate f32, or inputs nearer to zero"
    return f"cannot be checked: {figures}. With {accumulate} accumulation on these inputs, {verdict.doubt}. {remedy}."


def verdict_as_json(verdict: Verdict) -> dict[str, Any]:
    figures = {name: getattr(verdict, name) for name in ("max_error", "tolerance", "relative_error")}
    finite = {name: min(figure, sys.float_info.max) for name, figure in figures.items()}  # JSON has no infinity.
    return {"ok": None, **finite, "unchecked": verdict.doubt} if verdict.doubt else {"ok": verdict.ok, **finite}


def _widened(value: Any) -> Array:
    array = as_array(value)
    return array.astype(np.float32) if array.dtype.isbuiltin == _USER_DEFINED else array.copy()
