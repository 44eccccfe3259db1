"""The Kernel and the Program in their text form, which reads back."""

from meshfold.backends.interface import Backend
from meshfold.backends.request import Request
from meshfold.errors import Error
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.text import to_text


def check(request: Request) -> list[Error]:
    """All of the IR has a text form."""
    return []


def emit(request: Request) -> dict[str, str]:
    files = {}
    for number, (problem, versions) in enumerate(request.items):
        files[f"{request.stem(number, 'kernel')}.mlir"] = to_text(problem.kernel, locations=True)
        for rank, version in enumerate(versions, 1):
            files[f"{request.stem(number, 'program', rank)}.mlir"] = to_text(version.program, locations=True)
    return files


BACKEND = Backend(
    name="mlir",
    instructions=frozenset(FUNCTIONS),
    obstacles=check,
    emit=emit,
    writes_host_code=False,
    legalizes=True,
    takes_kinds_of_core=True,
)
