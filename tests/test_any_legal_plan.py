"""Any legal plan, of any kernel on any machine, gives NumPy's values and takes no less than the bound."""

import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from support import machines
from support.cases import case, verdict
from support.plans import draw_plan
from support.runs import examples

from meshfold.errors import Infeasible
from meshfold.lowering.pipeline import lower
from meshfold.plan.problem import Problem
from meshfold.search.bound import lower_bound
from meshfold.simulator.timing.run import run_timing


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


@pytest.mark.parametrize("name", machines.NAMES)
@settings(max_examples=examples(12), derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_legal_plan_gives_the_right_values(name, data):
    machine = machines.machine(name)
    example = draw_case(data.draw, max(machine.tile[0], 8))
    problem = Problem.of(example.kernel, machine)
    plan = draw_plan(data.draw, problem)
    try:
        program = lower(problem, plan)
    except Infeasible:
        reject()
    assert verdict(example, program, machine, seed=data.draw(st.integers(0, 99))).ok, plan
    assert run_timing(program, machine).cycles >= lower_bound(problem, plan.tensors).cycles
