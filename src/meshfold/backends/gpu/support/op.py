"""A function of torch tensors, written by meshfold. It is at the end of this file, and needs only torch and Triton.

Each launch uses the configuration that was simulated to be fastest. `tune(*arguments)` times them all instead.
"""

import importlib.util
import math
from contextlib import nullcontext
from pathlib import Path

import torch
import triton
import triton.testing

LAUNCHES = []
"""For each launch, its configurations: functions of the kernel's tensors. The first is the one in use."""

_measurements = None


def tune(*args, **kwargs):
    """Calls the function once, and puts each launch's fastest configuration first. Returns their milliseconds."""
    global _measurements
    _measurements = []
    try:
        ENTRY(*args, **kwargs)  # noqa: F821
        return _measurements
    finally:
        _measurements = None


def _configs(path):
    spec = importlib.util.spec_from_file_location("kernel", Path(__file__).resolve().parent / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.CONFIGS


def _expect_tensor(name, tensor, shape, dtype):
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a torch tensor, not {type(tensor).__name__}.")
    if tuple(tensor.shape) != shape or tensor.dtype != dtype:
        raise ValueError(f"{name} is {tuple(tensor.shape)} {tensor.dtype}, but this was planned for {shape} {dtype}.")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {tensor.stride()}. Pass {name}.contiguous().")


def _length(name, tensor, dimension, most):
    shape = tuple(tensor.shape)
    if dimension >= len(shape) or not 1 <= shape[dimension] <= most:
        raise ValueError(f"{name} is dimension {dimension} of a tensor of shape {shape}, and must be 1 to {most}.")
    return shape[dimension]


def _expect_value(name, given, planned):
    if given != planned and str(given) != str(planned):  # A value that has no literal is written as its text.
        raise ValueError(f"{name} is {given!r}, but this was planned for {planned!r}.")


def _expect_apart(name, written, *others):
    for other in others:
        if -other.nbytes < other.data_ptr() - written.data_ptr() < written.nbytes:
            raise ValueError(f"{name} is written, and overlaps another argument. Pass a copy.")


def _device_of(*tensors):
    interpreted = triton.knobs.runtime.interpret
    device, *others = {tensor.device for tensor in tensors} or {torch.device("cpu" if interpreted else "cuda")}
    if others or not (interpreted or device.type == "cuda"):
        raise ValueError("the tensors must all be on one GPU. Without one, set TRITON_INTERPRET=1.")
    return device


def _milliseconds(config, tensors):
    copies = [x.clone() if torch.is_tensor(x) else x for x in tensors]  # A kernel may write to its arguments.
    try:
        return triton.testing.do_bench(lambda: config(*copies), return_mode="median")
    except triton.OutOfResources:
        return math.inf


def _launch(number, *tensors):
    """Any run-time lengths follow the tensors."""
    configs = LAUNCHES[number]
    with torch.cuda.device(tensors[0].device) if tensors[0].is_cuda else nullcontext():
        if _measurements is not None:
            times = {config: _milliseconds(config, tensors) for config in configs}
            configs.sort(key=times.get)
            _measurements.append(sorted(times.values()))
        while len(configs) > 1:
            try:
                return configs[0](*tensors)
            except triton.OutOfResources:  # Raised before anything runs, on a GPU with less shared memory.
                del configs[0]
        return configs[0](*tensors)
