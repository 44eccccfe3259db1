"""TT-Metalium: a reader, a compute kernel and a writer for each plan, `op.py` to launch them, and its check."""

from importlib.resources import files

from meshfold.backends.interface import Backend
from meshfold.backends.metalium.check_script import check_source
from meshfold.backends.metalium.compute import ComputeWriter
from meshfold.backends.metalium.functions import INSTRUCTIONS
from meshfold.backends.metalium.host import Emitted, KernelFile, op_source
from meshfold.backends.metalium.movement import MoverWriter
from meshfold.backends.metalium.obstacles import check, check_code, check_program
from meshfold.backends.metalium.processors import place_engines
from meshfold.backends.metalium.resources import Resources
from meshfold.backends.metalium.weights import tensor_files
from meshfold.backends.names import identifiers
from meshfold.backends.request import Request, Version
from meshfold.ir.flow import Program
from meshfold.ir.text import to_text
from meshfold.plan.problem import Problem

_SUPPORT = files(__name__) / "support"


def emit(request: Request) -> dict[str, str | bytes]:
    kernels = _Kernels()
    launches = [
        [kernels.of(problem, version, request.folder(number, rank)) for rank, version in enumerate(versions, 1)]
        for number, (problem, versions) in enumerate(request.items)
    ]
    shared = sorted(file.name for file in _SUPPORT.iterdir() if file.name.endswith((".h", ".cpp")))
    return {
        **kernels.texts,
        **{f"shared/{name}": (_SUPPORT / name).read_text() for name in shared},
        "op.py": op_source(request, launches, _fixed_part_of_op(request)),
        "check.py": check_source(request, (_SUPPORT / "check.py").read_text()),
        **tensor_files(request),
    }


def _fixed_part_of_op(request: Request) -> str:
    for_mesh = (_SUPPORT / "mesh.py").read_text().partition("####\n")[2] if request.mesh else ""
    return (_SUPPORT / "op.py").read_text() + for_mesh


class _Kernels:
    """Launches whose kernels come out the same share the first one's folder."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self._by_program: dict[Program, Emitted] = {}
        self._folders: dict[str, str] = {}
        """By all that the kernels in each depend on."""

    def of(self, problem: Problem, version: Version, folder: str) -> Emitted:
        if version.program not in self._by_program:
            self._by_program[version.program] = self._write(problem, version, folder)
        return self._by_program[version.program]

    def _write(self, problem: Problem, version: Version, folder: str) -> Emitted:
        resources = Resources(version.program, problem.machine)
        names = identifiers(op.engine.data.name for op in version.program.engines).values()
        kernels, sources = [], {}
        for (op, placement), name in zip(place_engines(resources).items(), names, strict=True):
            writer = (ComputeWriter if "compute" in placement else MoverWriter)(op, resources, problem)
            sources[f"{name}.cpp"] = writer.source(version.description)
            accessed = writer.tensors.accessed if isinstance(writer, MoverWriter) else []
            kernels.append(KernelFile(f"{name}.cpp", tuple(map(resources.tensors.index, accessed)), placement))
        folder = self._folders.setdefault(repr((sources, kernels)), folder)
        self.texts |= {f"{folder}/{name}": text for name, text in sources.items()}
        columns, rows = problem.machine.array(problem.machine.leaf).shape
        self.texts.setdefault(f"{folder}/program.mlir", f"// For {columns}x{rows} cores.\n{to_text(version.program)}")
        return Emitted(folder, version.cycles, resources, kernels)


def generator_source() -> str:
    """`generate.py`, for a Module with the entries of a language model."""
    return (_SUPPORT / "generate.py").read_text()


BACKEND = Backend(
    name="metalium",
    instructions=frozenset(INSTRUCTIONS),
    obstacles=check,
    emit=emit,
    obstacles_of_plan=check_program,
    obstacles_of_code=check_code,
    writes_weights=True,
    legalizes=True,
    takes_entries=True,
    takes_views=True,
    starts_launches_together=True,
    has_collectives=True,
)
