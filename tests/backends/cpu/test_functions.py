"""Each element-wise function against NumPy in float64, within the error that the IR allows it."""

import numpy as np
import pytest
from xdsl.ir import Block

from meshfold.backends.cpu import INSTRUCTIONS
from meshfold.backends.cpu.executable import Executable
from meshfold.dtypes import as_dtype, f32
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import var
from meshfold.ir.functions import FUNCTIONS
from meshfold.machine.load import load_machine
from meshfold.plan.plan import LevelPlan, Move, Plan
from meshfold.plan.problem import Problem

EDGES = [0, 1, 0.5, 3.9, 4.3, 9.1, 88.7, 88.8, 1e-42, 1e-30, 1e30, np.inf, np.nan]
SAMPLES = np.concatenate([EDGES, np.linspace(0, 12, 20_000), np.geomspace(1e-6, 200, 5_000)])
FLOATS = np.concatenate([SAMPLES, -SAMPLES]).astype(np.float32)
INTEGERS = np.tile([0, 1, -1, 2, -3, 7, 100, -100, 2**31 - 1, -(2**31)], 30).astype(np.int32)
BITWISE = ["and", "or", "xor"]
TINY = 2.0**-124


def apply(function, dtype, *arguments):
    block, lane = Block(), (var("i"),)
    loads = [tile.LoadOp(Access(f"x{n}", lane), as_dtype(each.dtype)) for n, each in enumerate(arguments)]
    result = tile.MapOp(function, [load.result for load in loads], dtype)
    block.add_ops([*loads, result, tile.StoreOp(result.result, Access("y", lane))])
    tensors = {f"x{n}": each for n, each in enumerate(arguments)} | {"y": np.empty(len(arguments[0]), dtype.numpy)}
    parameters = tuple(tile.Parameter(name, each.shape, as_dtype(each.dtype)) for name, each in tensors.items())
    kernel = tile.Kernel(function, tile.Signature(parameters, (tile.Axis("i", len(arguments[0])),), ("i",)), block)
    problem = Problem.of(kernel, load_machine("cpu"))
    level = LevelPlan({"i": 1 << 20}, ("i",), moves=dict.fromkeys(tensors, Move("copy", pack="never")))
    placements = {name: problem.default_placement(name) for name in tensors}
    Executable.of(problem, Plan(function, {"core": level}, placements)).run(tensors)
    return tensors["y"]


def operands(values, count):
    return [values, *(np.random.default_rng(seed).permutation(values) for seed in range(1, count))]


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name in INSTRUCTIONS and name not in BITWISE])
def test_on_floats(name):
    function = FUNCTIONS[name]
    arguments = operands(FLOATS, function.arity)
    if name == "quotient":
        arguments = [np.round(np.clip(each, -1000, 1000)) for each in arguments]
    with np.errstate(all="ignore"):
        expected = function.evaluate(*(each.astype(np.float64) for each in arguments)).astype(np.float32)
    np.testing.assert_allclose(apply(name, f32, *arguments), expected, rtol=function.ulps * 2.0**-23, atol=TINY)


@pytest.mark.parametrize("name", [*BITWISE, "abs", "sub", "mul", "quotient", "remainder", "max", "lt", "pow"])
def test_on_integers(name):
    arguments = operands(INTEGERS, FUNCTIONS[name].arity)
    if name == "pow":
        arguments[1] &= 2**31 - 1
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name].evaluate(*(each.astype(np.int64) for each in arguments)).astype(np.int32)
    np.testing.assert_array_equal(apply(name, as_dtype("i32"), *arguments), expected)


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_saturation_is_exact(name):
    x = np.geomspace(10, 1e38, 100, dtype=np.float32)
    np.testing.assert_array_equal(apply(name, f32, np.concatenate([x, -x])), np.repeat([1, -1], 100))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_rounding_to_narrow_floats(dtype):
    ties = np.arange(0x3F800000, 0x3F900000, 0x1000, dtype=np.uint32).view(np.float32)
    values, dtype = np.concatenate([FLOATS, ties]), as_dtype(dtype)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(apply("copy", dtype, values).astype(np.float32), dtype.round(values))
