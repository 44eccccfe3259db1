"""Triton: each launch's kernel with its best few configurations, and `op.py`. `docs/gpu.md` describes it.

Triton owns shared memory, transfers and pipelining, so this spells the Program before it has those: the symbolic
program. Its blocks become `tl.constexpr` parameters, and each plan a configuration.
"""

from collections.abc import Iterator
from functools import partial

from meshfold.backends.gpu import values
from meshfold.backends.gpu.accesses import lacking_atomics
from meshfold.backends.gpu.configuration import configure
from meshfold.backends.gpu.entry import op_source
from meshfold.backends.gpu.module import kernel_source
from meshfold.backends.interface import Backend, lacking_types, refusal_of
from meshfold.backends.request import Request
from meshfold.errors import Error


def check(request: Request) -> Iterator[Error]:
    for item in request.distinct_items:
        kernel = item.problem.kernel
        obstacles = [*lacking_types(kernel, values.TYPES, "Triton"), *lacking_atomics(kernel)]
        yield from obstacles or refusal_of(partial(kernel_source, item))


def emit(request: Request) -> dict[str, str]:
    texts = {f"{request.folder(number)}/kernel.py": kernel_source(item) for number, item in enumerate(request.items)}
    return texts | {"op.py": op_source(request, list(texts))}


BACKEND = Backend(
    name="triton",
    instructions=frozenset(values.INSTRUCTIONS),
    obstacles=check,
    emit=emit,
    distinction=configure,  # Plans that differ only in what Triton decides for itself count as one.
    top=3,  # `op.tune` times them on the GPU.
)
