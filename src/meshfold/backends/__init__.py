"""The back ends. Each is a package whose `BACKEND` says what it can do, in the terms of `interface.py`."""

from importlib import import_module

from meshfold.backends.interface import Backend
from meshfold.errors import unknown
from meshfold.machine.machine import Machine

__all__ = ["BACKENDS", "Backend", "backend_named", "usual_backend"]

BACKENDS = {"metalium": "metalium", "c": "c", "dfir": "dfir", "llvm": "cpu", "triton": "gpu", "mlir": "mlir"}
"""Their packages, by the names that `--to` takes. Each is imported only when it is needed."""


def backend_named(name: str, place: str = "") -> Backend:
    if name not in BACKENDS:
        raise unknown("back end", name, BACKENDS, place)
    backend: Backend = import_module(f"{__name__}.{BACKENDS[name]}").BACKEND
    return backend


def usual_backend(machine: Machine) -> Backend:
    """The one for which a machine is planned, by what its file says of it. C serves any."""
    if machine.is_native:
        return backend_named("llvm")
    if machine.kinds or machine.whole:
        return backend_named("c")
    if machine.header.signals == "ordered" and machine.tile[0] == 1:
        return backend_named("dfir")
    if machine.core.datapath.blocks == "powers-of-two":
        return backend_named("triton")
    return backend_named("metalium" if _is_tensix(machine) else "c")


def _is_tensix(machine: Machine) -> bool:
    fidelities = machine.matrix.fidelities.keys()
    has_tensix_fidelities = bool(fidelities) and fidelities <= {"LoFi", "HiFi2", "HiFi3", "HiFi4"}
    return machine.tile == (32, 32) and has_tensix_fidelities and machine.has_packer
