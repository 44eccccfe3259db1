"""Checks of a drawn kernel on a drawn machine under a drawn plan. Each raises Infeasible if its plan does not fit."""

import numpy as np
from hypothesis import strategies as st

import meshfold as mf
from meshfold.driver.sources import open_function
from meshfold.ir.binding import with_lengths
from meshfold.ir.interpreter import interpret
from meshfold.lowering.pipeline import lower
from meshfold.plan.problem import Problem
from meshfold.search.bound import lower_bound
from meshfold.simulator.timing.run import run_timing
from meshfold.simulator.values.run import run_values
from support.accesses import draw_copy
from support.cases import case, normal, verdict
from support.expressions import draw_expression, in_numpy, kernel_of
from support.machines import draw_machine
from support.plans import draw_plan
from support.varying import CLOSE, VARYING

ORDERS = st.integers(0, 99)
"""Seeds of the order in which the simulator lets the engines take turns."""


def draw_case(draw, unit):
    def extent():
        return draw(st.integers(0, 3)) * unit + draw(st.sampled_from([unit, unit, 1, 3, unit - 1]))

    name = draw(st.sampled_from(["matmul", "matmul", "attention", "decode", "softmax", "rms_norm"]))
    dtype = draw(st.sampled_from(["bf16", "f32", "f16"]))
    m, n, k = extent(), extent(), extent()
    if name == "matmul":
        batch, transposed = draw(st.sampled_from([(), (), (3,)])), draw(st.booleans())
        extras = draw(st.sampled_from([{}, {"bias": (n,), "activation": "relu"}]))
        return case(
            name, dtype, a=(*batch, *((k, m) if transposed else (m, k))), b=(k, n), transpose_a=transposed, **extras
        )
    if name in ("attention", "decode"):
        extras = {"causal": draw(st.booleans())} if name == "attention" else {}
        heads, dim = draw(st.sampled_from([2, 4])), draw(st.sampled_from([unit, 5]))
        return case(name, dtype, q=(1, heads, m if extras else 1, dim), k=(1, 2, n, dim), v=(1, 2, n, dim), **extras)
    return case(name, dtype, x=(m, n), **({"weight": (n,)} if name == "rms_norm" else {}))


def check_library_kernel(draw, machine=None):
    machine = machine or draw_machine(draw)
    example = draw_case(draw, max(*machine.tile, 8))
    program = _lowered(draw, example.kernel, machine)
    assert verdict(example, program, machine, seed=draw(ORDERS)).ok


def check_run_time_lengths(draw):
    machine, varying = draw_machine(draw), VARYING[draw(st.sampled_from(list(VARYING)))]
    tensors = {name: mf.Tensor(shape, "f32") for name, shape in varying.shapes.items()}
    kernel = open_function(varying.source).function.trace(tensors | varying.scalars).kernel
    problem = Problem.of(kernel, machine)
    program = lower(problem, draw_plan(draw, problem))
    lengths, arrays, expected = varying.call(draw(st.sampled_from([1, 32, 33, 1000]) | st.integers(2, 80)))
    bound, shapes = with_lengths(program, lengths), with_lengths(kernel, lengths).tensors
    given = {name: arrays.get(name, np.zeros(x.shape, np.float32)).reshape(x.shape) for name, x in shapes.items()}
    run_values(bound, machine, given, draw(ORDERS))
    np.testing.assert_allclose(given[kernel.outputs[0]].reshape(expected.shape), expected, **CLOSE)
    assert run_timing(bound, machine).cycles > 0


def check_expression(draw):
    machine, expression = draw_machine(draw), draw_expression(draw, draw(st.integers(1, 4)))
    shape = draw(st.integers(1, 70)), draw(st.integers(1, 70))
    inputs = {"x": normal(shape), "y": normal(shape, seed=1), "row": normal(shape[1:])}
    traced = kernel_of(expression).trace(inputs)
    result = _result(draw, traced, inputs, machine)
    tolerance = interpret(traced.kernel, inputs | {"out": np.zeros_like(result)})["out"].tolerance
    expected = in_numpy(expression, *(each.astype(float) for each in inputs.values()))
    assert (np.abs(result - expected) <= tolerance).all(), expression


def check_access(draw):
    machine, drawn = draw_machine(draw), draw_copy(draw)
    result = _result(draw, drawn.kernel.trace(drawn.inputs), drawn.inputs, machine)
    np.testing.assert_array_equal(result, drawn.in_numpy(**drawn.inputs))


def _lowered(draw, kernel, machine):
    problem = Problem.of(kernel, machine)
    plan = draw_plan(draw, problem)
    program = lower(problem, plan)
    program.verify()
    assert run_timing(program, machine).cycles >= lower_bound(problem, plan.tensors).cycles
    return program


def _result(draw, traced, inputs, machine):
    program, order = _lowered(draw, traced.kernel, machine), draw(ORDERS)
    return traced.call(inputs, lambda kernel, tensors: run_values(program, machine, tensors, order))
