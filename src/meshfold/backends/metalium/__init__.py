"""TT-Metalium: a reader, a compute kernel and a writer for each plan, `op.py` to launch them, and its check."""

from importlib.resources import files

from meshfold.backends.metalium.compute import ComputeWriter
from meshfold.backends.metalium.functions import INSTRUCTIONS
from meshfold.backends.metalium.host import Emitted, KernelFile, op_source
from meshfold.backends.metalium.movement import MoverWriter
from meshfold.backends.metalium.obstacles import check, check_program
from meshfold.backends.metalium.processors import place_engines
from meshfold.backends.metalium.reference import check_source
from meshfold.backends.metalium.resources import Resources
from meshfold.backends.names import identifiers
from meshfold.backends.request import Request, Version
from meshfold.ir.flow import Program
from meshfold.plan.problem import Problem

_HEADERS = (
    "meshfold_integers.h",
    "meshfold_dataflow.h",
    "meshfold_compute.h",
    "meshfold_lines.h",
    "meshfold_functions.h",
)


__all__ = ["INSTRUCTIONS", "check", "check_program", "emit"]


def emit(request: Request) -> dict[str, str]:
    texts: dict[str, str] = {}
    launches = []
    for number, (problem, versions) in enumerate(request.items):
        ranked = enumerate(versions, 1)
        launches.append([_emit_plan(problem, each, request.folder(number, rank), texts) for rank, each in ranked])
    texts["op.py"] = op_source(request, launches, _support("op.py"))
    texts["check.py"] = check_source(request, _support("check.py"))
    return texts


def _emit_plan(problem: Problem, version: Version, folder: str, texts: dict[str, str]) -> Emitted:
    resources = Resources(version.program, problem.machine)
    kernels: list[KernelFile] = []
    sources = {name: _support(name) for name in _HEADERS}
    for (op, placement), file in zip(place_engines(resources).items(), _file_names(version.program), strict=True):
        writer = ComputeWriter(op, resources) if "compute" in placement else MoverWriter(op, resources, problem)
        sources[file] = writer.source(version.description)
        accessed = writer.tensors if isinstance(writer, MoverWriter) else []
        kernels.append(KernelFile(file, tuple(map(resources.tensors.index, accessed)), placement))
    texts |= {f"{folder}/{name}": text for name, text in sources.items()}
    return Emitted(folder, version.cycles, resources, kernels)


def _file_names(program: Program) -> list[str]:
    return [f"{name}.cpp" for name in identifiers(op.engine.data.name for op in program.engines).values()]


def _support(name: str) -> str:
    return (files(__name__) / "support" / name).read_text()
