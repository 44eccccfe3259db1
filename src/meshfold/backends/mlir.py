"""The Kernel and the Program in their text form, which reads back."""

from meshfold.backends.request import Request
from meshfold.errors import Error
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.text import to_text

INSTRUCTIONS = tuple(FUNCTIONS)
WRITES_HOST_CODE = False
LEGALIZES = True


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
