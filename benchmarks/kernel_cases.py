"""What the lists of other people's kernels share: a case, how it is run and judged, and the table of results."""

import importlib
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
import triton  # noqa: F401  (mf.on takes over its launches only once it is imported)
from tables import detail, heading, row

import meshfold as mf
from meshfold.driver.model import Model
from meshfold.ir.module import Launch, Module, variables_for
from meshfold.search.module import PlannedModule, plan_memory
from meshfold.search.result import PlannedLaunch

TOLERANCE = 2**-13
"""Of the largest expected value: a few chained sums of some hundred f32 terms, each addition off by 2**-24."""
MOST_NAMED = 8


class Case(NamedTuple):
    name: str
    theirs: Callable
    reference: Callable
    inputs: tuple
    backward: bool = False
    tolerance: float = TOLERANCE


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape)


def imported(path: str) -> Callable:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


class Row(NamedTuple):
    """How one direction of a case went."""

    direction: str
    kernels: list[str]
    outcome: str
    emitted: str


def on_wormhole() -> AbstractContextManager:
    return mf.on("wormhole", set={"chip.array.shape": [2, 2]})


def copied(value: object, dtype: torch.dtype, backward: bool) -> object:
    """A copy, since kernels write in place. A float narrower than f32 is widened only for the reference."""
    if not torch.is_tensor(value):
        return value
    if value.dtype == torch.float32 or (value.is_floating_point() and dtype == torch.float64):
        return value.to(dtype, copy=True).requires_grad_(backward)
    return value.clone()


def prepared(case: Case, dtype: torch.dtype) -> list:
    return [copied(each, dtype, case.backward) for each in case.inputs]


def as_tuple(results: object) -> tuple:
    return results if isinstance(results, tuple) else (results,)


def agrees(got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Infinities must match, and do not widen the tolerance."""
    expected = expected.detach().double()
    largest = expected.nan_to_num(posinf=0, neginf=0).abs().max().item()
    return torch.allclose(got.double().reshape(expected.shape), expected, rtol=0, atol=tolerance * largest)


def verdict(got: list, expected: list, tolerance: float) -> str:
    pairs = [(one, other) for one, other in zip(got, expected, strict=False) if one is not None]
    is_complete = pairs and len(got) >= len(expected)
    return "right" if is_complete and all(agrees(*pair, tolerance) for pair in pairs) else "WRONG"


def emission(launches: Sequence[PlannedLaunch]) -> str:
    """Each is emitted alone, as these packages' host functions compute between launches."""
    for planned in launches:
        kernel = planned.problem.kernel
        variables = variables_for(kernel.tensors, {}, [])
        module = Module(kernel.title.data, kernel.tensors, variables, [Launch.by_name(kernel)])
        memory = plan_memory(module, planned.problem.transfers.storage, {})
        try:
            with tempfile.TemporaryDirectory() as folder:
                Model(PlannedModule(module, planned.problem.machine, memory, (planned,))).emit("metalium", folder)
        except mf.Error as error:
            return f"not emitted: {str(error).splitlines()[0].rpartition('site-packages/')[2]}"
    return "emitted" if launches else "not emitted"


def outcomes(case: Case, running: Callable = on_wormhole, emits: bool = True) -> Iterator[Row]:
    """For each direction: the kernels that ran, how it went, and if it was right, whether they emit."""
    ours, exact = prepared(case, torch.float32), prepared(case, torch.float64)
    expected = as_tuple(case.reference(*exact))
    seeds = [torch.randn(each.shape) for each in expected]
    results: list = []

    def forward() -> str:
        results.extend(as_tuple(case.theirs(*(x * 1 if getattr(x, "requires_grad", 0) else x for x in ours))))
        return verdict(results, list(expected), case.tolerance)

    def backward() -> str:
        torch.autograd.backward(results[: len(seeds)], [seed.clone() for seed in seeds])
        torch.autograd.backward(expected, [seed.double() for seed in seeds])
        return verdict(*([getattr(each, "grad", None) for each in side] for side in (ours, exact)), case.tolerance)

    for direction in (forward, backward)[: 1 + case.backward]:
        with running() as launches:
            try:
                outcome = direction() if results or direction is forward else "refused: it needs the forward pass"
            except mf.Error as error:
                outcome = f"refused: {str(error).rpartition('site-packages/')[2]}"
        kernels = list(dict.fromkeys(launch.plan.kernel for launch in launches))
        yield Row(direction.__name__, kernels, outcome, emission(launches) if emits and outcome == "right" else "")


def selected(cases: Iterable[Case], names: Sequence[str]) -> list[Case]:
    """Those with one of the names as a word of their own. No names select all."""
    return [case for case in cases if not names or set(case.name.split()) & set(names)]


def print_table(cases: Iterable[Case], rows_of: Callable[[Case], Iterable[Row]]) -> Counter:
    """Tells each result as it comes. Then it prints the totals, which it returns."""
    names = {"Values": {}, "Emitted as Metalium": {}}
    for case in cases:
        for direction, kernels, outcome, emitted in rows_of(case):
            detail(f"{case.name}, {direction} ({', '.join(kernels)}): {outcome}; {emitted}")
            for by_result, result in zip(names.values(), (outcome, emitted), strict=True):
                if result:
                    by_result.setdefault(result.partition(":")[0], []).append(f"`{case.name}`")
    heading("Check", "Result", "Cases", "Which")
    for check, by_result in names.items():
        for result, own in by_result.items():
            row(check, result, len(own), ", ".join(own) if len(own) <= MOST_NAMED else "")
    return Counter({result: len(own) for result, own in names["Values"].items()})
