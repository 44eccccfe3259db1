"""Freestanding C11: a program for each engine, against `support/meshfold_runtime.h`. `docs/c.md` describes it."""

from collections.abc import Iterator
from functools import partial
from importlib.resources import files

from meshfold.backends.c import scalars
from meshfold.backends.c.entry import Entry
from meshfold.backends.c.program import program_files
from meshfold.backends.interface import Backend, lacking_types, refusal_of
from meshfold.backends.request import Request
from meshfold.errors import Error
from meshfold.ir.tile import refuse


def check(request: Request) -> Iterator[Error]:
    for problem, versions in request.distinct_items:
        mistyped = lacking_types(problem.kernel, scalars.ELEMENTS, "the C back end")
        yield from mistyped or refusal_of(partial(program_files, problem, versions[0], "program"))
    for launch in request.module.launches:
        for own in sorted(launch.views.keys() & launch.kernel.tables):
            yield refuse(
                launch.kernel, f"{own} is a slice or a transpose, and C looks up only whole tensors. Pass a copy."
            )
    bound = {name for launch in request.module.launches for name in launch.bound.values()}
    for name, tensor in request.module.tensors.items():
        if name not in bound and tensor.dtype not in scalars.ELEMENTS:
            yield Error(f"{name} is {tensor.dtype}, which the C back end lacks. Use bf16 or f32.")


def emit(request: Request) -> dict[str, str]:
    entry = Entry(request)
    texts: dict[str, str] = {}
    for number, (problem, versions) in enumerate(request.items):
        for rank, version in enumerate(versions, 1):
            folder = request.folder(number, rank)
            sources = program_files(problem, version, entry.program_symbol(number, rank))
            texts |= {f"{folder}/{name}": text for name, text in sources.items()}
    engines = [name for name in texts if name.endswith(".c")]
    texts |= {name: _support(name) for name in ("meshfold_runtime.h", "meshfold_numbers.h")}
    texts |= {"entry.h": entry.header(), "entry.c": entry.source()}
    texts |= {"pthreads/runtime.c": _support("runtime.c"), "pthreads/main.c": _support("main.c") + entry.main()}
    headers = [name for name in texts if name.endswith(".h")]
    texts["Makefile"] = f"SOURCES := {' '.join(engines)}\nHEADERS := {' '.join(headers)}\n\n{_support('Makefile')}"
    return texts


def _support(name: str) -> str:
    return (files(__name__) / "support" / name).read_text()


BACKEND = Backend(
    name="c",
    instructions=frozenset(scalars.INSTRUCTIONS),
    obstacles=check,
    emit=emit,
    takes_views=True,
    takes_kinds_of_core=True,
)
