"""Library kernels with random inputs, and what NumPy makes of them in float64."""

import math
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Tensor, as_dtype
from meshfold.ir.interpreter import interpret
from meshfold.ir.verdict import judge
from meshfold.library import KERNELS
from meshfold.simulator.values.run import run_values


def normal(shape, dtype="bf16", seed=0):
    dtype = as_dtype(dtype)
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return dtype.round(values if dtype.is_float else values * 20).astype(dtype.numpy)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def numpy_matmul(a, b, bias=0.0, activation="none", transpose_a=False, transpose_b=False):
    y = (a.swapaxes(-1, -2) if transpose_a else a) @ (b.swapaxes(-1, -2) if transpose_b else b) + bias
    if activation == "gelu":
        return y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2
    return {"none": y, "relu": np.maximum(y, 0)}[activation]


def numpy_attention(q, k, v, causal=False):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    return softmax(scores) @ v


REFERENCES = {
    "matmul": numpy_matmul,
    "softmax": softmax,
    "rms_norm": lambda x, weight=1.0: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight,
    "attention": numpy_attention,
    "decode": numpy_attention,
}


class Case(NamedTuple):
    traced: object
    arguments: dict
    expected: np.ndarray

    @property
    def kernel(self):
        return self.traced.kernel


def case(name, dtype="bf16", **arguments):
    """Tuples are the shapes of random tensors."""
    shapes = {key: value for key, value in arguments.items() if isinstance(value, tuple)}
    arrays = {key: normal(shape, dtype, seed) for seed, (key, shape) in enumerate(shapes.items())}
    traced = KERNELS[name].trace(arguments | {key: Tensor(shape, dtype) for key, shape in shapes.items()})
    expected = REFERENCES[name](**arguments | {key: array.astype(np.float64) for key, array in arrays.items()})
    return Case(traced, arguments | arrays, expected)


def verdict(example, program, machine, seed=0):
    """The simulator's result against NumPy's, at the tolerance that the reference interpreter derives."""
    (output,) = example.kernel.outputs
    references = {}

    def launch(kernel, tensors):
        references.update(interpret(kernel, tensors, as_dtype(program.options.data.accumulate)))
        run_values(program, machine, tensors, seed)

    result = example.traced.call(example.arguments, launch)
    tolerance = references[output].tolerance.reshape(result.shape)
    return judge(result, example.expected, tolerance, example.kernel.tensors[output].dtype)
