"""Native code for processors, by way of LLVM. `docs/cpu.md` describes it, and `module.py` is where to start."""

from meshfold import jit
from meshfold.backends.cpu.module import build_module
from meshfold.backends.request import Request
from meshfold.errors import Error


def emit(request: Request) -> dict[str, str]:
    files = {}
    for number, (problem, versions) in enumerate(request.items):
        if not problem.machine.is_native:
            raise Error(f"llvm is for processors, and {problem.machine.name} has none. Use the target cpu.")
        processor = problem.machine.processor
        target = processor.triple, processor.model, processor.features
        for rank, version in enumerate(versions, 1):
            text, needs = build_module(problem, version.plan)
            notes = [
                *version.description.splitlines(),
                "",
                "void kernel(void **tensors, void *workspace, int64_t instance, int64_t *fault)",
                f"tensors: {', '.join([*map(ascii, problem.tensors), *(f'{n} bytes for pack' for n in needs.packed)])}",
                f"instances: {needs.instances}, each with {needs.workspace_bytes} bytes of workspace aligned to 64",
            ]
            stem = request.stem(number, "kernel", rank)
            files[f"{stem}.ll"] = "".join(f"; {note}\n" for note in notes) + str(jit.optimised(text, *target))
            files[f"{stem}.s"] = jit.assembly(text, *target)
    return files
