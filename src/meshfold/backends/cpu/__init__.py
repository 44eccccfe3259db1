"""Native code for processors, by way of LLVM. `docs/cpu.md` describes it, and `module.py` is where to start."""

from collections.abc import Iterator

from meshfold.backends.cpu import functions
from meshfold.backends.cpu.module import Needs, build_module
from meshfold.backends.interface import Backend
from meshfold.backends.request import Request
from meshfold.errors import Error
from meshfold.plan.problem import Problem
from meshfold.support import jit
from meshfold.support.slabs import ALIGNMENT

INSTRUCTIONS = functions.INSTRUCTIONS


def check(request: Request) -> list[Error]:
    """A kernel that was planned for a processor has already been compiled."""
    machines = {item.problem.machine for item in request.items if not item.problem.machine.is_native}
    return [Error(f"llvm is for processors, and {each.name} has none. Use the target cpu.") for each in machines]


def emit(request: Request) -> dict[str, str]:
    files = {}
    for number, (problem, versions) in enumerate(request.items):
        processor = problem.machine.processor
        target = processor.triple, processor.model, processor.features
        for rank, version in enumerate(versions, 1):
            text, needs = build_module(problem, version.plan)
            stem = request.stem(number, "kernel", rank)
            notes = [*version.description.splitlines(), "", *_how_to_call(problem, needs)]
            files[f"{stem}.ll"] = "".join(f"; {note}\n" for note in notes) + str(jit.optimised(text, *target))
            files[f"{stem}.s"] = jit.assembly(text, *target)
    return files


def _how_to_call(problem: Problem, needs: Needs) -> Iterator[str]:
    yield "void kernel(void **tensors, void *workspace, int64_t instance, int64_t *fault)"
    packed = (f"{nbytes} bytes for pack" for nbytes in needs.packed)
    yield f"tensors: {', '.join([*map(ascii, problem.tensors), *packed])}"
    if needs.shared_bytes:
        yield f"then {needs.shared_bytes} zero bytes; all instances run at once"
    if problem.kernel.dims:
        yield f"then an array of the lengths {', '.join(map(ascii, problem.kernel.dims))}"
    yield f"instances: {needs.instances}, each with {needs.workspace_bytes} bytes of workspace aligned to {ALIGNMENT}"


BACKEND = Backend(
    name="llvm",
    instructions=frozenset(INSTRUCTIONS),
    obstacles=check,
    emit=emit,
    writes_host_code=False,
)
