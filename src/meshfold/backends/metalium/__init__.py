"""TT-Metalium: a reader, a compute kernel and a writer for each plan, `op.py` to launch them, and its check."""

from importlib.resources import files

from meshfold.backends.metalium.check import check_source
from meshfold.backends.metalium.compute import ComputeWriter
from meshfold.backends.metalium.host import Emitted, KernelFile, op_source
from meshfold.backends.metalium.movement import MoverWriter
from meshfold.backends.metalium.resources import Resources, check_problem
from meshfold.backends.request import Request, Version
from meshfold.ir import tile
from meshfold.ir.expr import FALSE, TRUE
from meshfold.machine.machine import COMPUTE
from meshfold.plan.problem import Problem

_HEADERS = ("meshfold_integers.h", "meshfold_dataflow.h", "meshfold_compute.h")
_ROLES = {FALSE: "reader", TRUE: "writer"}
"""Metalium's names for the movers, by their NoC."""


def emit(request: Request) -> dict[str, str]:
    texts: dict[str, str] = {}
    launches = []
    for number, (problem, versions) in enumerate(request.items):
        check_problem(problem)
        plans = []
        for rank, version in enumerate(versions, 1):
            folder = f"launch{number}" if len(request.items) > 1 else "kernels"
            plans.append(_emit_plan(problem, version, folder + (f"/plan{rank}" if len(versions) > 1 else ""), texts))
        launches.append(plans)
    wiring = request.wiring()
    texts["op.py"] = op_source(request, wiring, launches, _support("op.py"))
    texts["check.py"] = check_source(request, wiring, _support("check.py"))
    return texts


def _emit_plan(problem: Problem, version: Version, folder: str, texts: dict[str, str]) -> Emitted:
    resources = Resources(version.program, problem.machine)
    kernels: list[KernelFile] = []
    for op in version.program.engines:
        engine = op.engine.data
        role = "compute" if engine.name == COMPUTE else _ROLES.get(engine.network)
        if role is None or role in (kernel.role for kernel in kernels):
            raise tile.refuse(
                version.program,
                f"on Metalium each of two movers keeps to a NoC of its own, unlike {engine.name}. Plan for wormhole "
                "or blackhole with their own movers.",
            )
        writer = ComputeWriter(op, resources) if role == "compute" else MoverWriter(op, resources, problem)
        texts[f"{folder}/{role}.cpp"] = writer.source(version.description)
        accessed = writer.tensors if isinstance(writer, MoverWriter) else []
        kernels.append(KernelFile(role, tuple(map(resources.tensors.index, accessed))))
    resources.check_limits()
    texts |= {f"{folder}/{name}": _support(name) for name in _HEADERS}
    return Emitted(folder, version.cycles, resources, kernels)


def _support(name: str) -> str:
    return (files(__name__) / "support" / name).read_text()
