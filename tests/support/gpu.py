"""Emitted Triton without a GPU: run by Triton's interpreter, or compiled for sm_90."""

import os
import runpy
from pathlib import Path
from unittest import mock

import numpy as np

from meshfold.frontends.launching import as_array, as_torch


def start_interpreting():
    """Triton chooses as it is imported, so this needs a process of its own."""
    os.environ["TRITON_INTERPRET"] = "1"


def load(folder):
    return runpy.run_path(str(Path(folder, "op.py")))


def _as_tensors(arguments):
    return {
        name: as_torch(value.copy()) if isinstance(value, np.ndarray) else value for name, value in arguments.items()
    }


def interpret(folder, arguments):
    """For each configuration: what the entry point returns, or else its tensors afterwards."""
    module, outcomes = load(folder), []
    for _ in range(max(map(len, module["LAUNCHES"]))):
        given = _as_tensors(arguments)
        with np.errstate(all="ignore"):
            result = module["ENTRY"](**given)
        tensors = {name: as_array(value).copy() for name, value in given.items() if hasattr(value, "shape")}
        outcomes.append(tensors if result is None else as_array(result).copy())
        for configs in module["LAUNCHES"]:
            configs.append(configs.pop(0))
    return outcomes


def compile_for_sm90(folder, tensors, configurations=slice(None)):
    """Triton's compiled kernels for a launch's configurations, given its tensors' shapes and types."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    compiled = []

    def instead_of_running(kernel, *args, grid, warmup, **options):
        given = dict(zip(kernel.arg_names, args, strict=True))
        constants = {name: value for name, value in given.items() if isinstance(value, int)}
        signature = {name: "constexpr" if name in constants else mangle_type(value) for name, value in given.items()}
        aligned = {(place,): [["tt.divisibility", 16]] for place, name in enumerate(given) if name not in constants}
        source = ASTSource(kernel, signature, constants, aligned)
        compiled.append(triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options))

    empty = [torch.empty(each.shape, dtype=getattr(torch, each.dtype.numpy.name), device="meta") for each in tensors]
    with mock.patch.object(JITFunction, "run", instead_of_running):
        for config in load(folder)["LAUNCHES"][0][configurations]:
            config(*empty)
    return compiled
