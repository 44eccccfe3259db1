import pytest
from support.stages import after, all_of, bf16, elementwise

import meshfold as mf
from meshfold.ir import flow


def steps_of(kernel, *tensors, **keywords):
    program = after("assign-registers", kernel, *tensors, **keywords)
    return [step for group in all_of(program, flow.ComputeOp) for step in group.steps]


@pytest.mark.parametrize(("factor", "scale"), [(0.25, 0.25), (-0.25, 1.0), (2.0**-30, 1.0)])
def test_a_fast_exponential_takes_in_a_positive_factor(factor, scale):
    steps = steps_of(elementwise(lambda x, y: mf.exp(x.to("f32") * factor)), bf16(32, 32), bf16(32, 32), exp="fast")
    (exponential,) = [step for step in steps if step.instruction == "exp"]
    assert (exponential.form, exponential.scale) == ("fast", scale)
    assert any(step.instruction == "mul" for step in steps) == (scale != factor)


@pytest.mark.parametrize(("result", "form"), [("bf16", "narrow"), ("f32", "")])
def test_an_exponential_is_no_finer_than_its_result(result, form):
    """Blackhole's costs twice as much in f32."""
    kernel = elementwise(lambda x, y: mf.exp(x.to("f32")), result)
    steps = steps_of(kernel, bf16(32, 32), bf16(32, 32), target="blackhole")
    assert [step.form for step in steps if step.instruction == "exp"] == [form]


@pytest.mark.parametrize(("dtype", "unit"), [("bf16", "matrix"), ("i32", "scalar")])
def test_a_processor_does_the_arithmetic_on_integers(dtype, unit):
    tensor = mf.Tensor((32, 32), dtype)
    steps = steps_of(elementwise(lambda x, y: x + y, dtype), tensor, tensor)
    assert [step.unit for step in steps if step.instruction == "add"] == [unit]


@pytest.mark.parametrize(
    ("position", "unit", "form"), [(lambda m, n: n - m, "vector", "line"), (lambda m, n: n * m, "scalar", "")]
)
def test_the_vector_unit_draws_only_straight_lines(position, unit, form):
    @mf.kernel
    def positions(x):
        y = mf.empty(x.shape, x.dtype)
        for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
            y[m, n] = x[m, n] + position(m, n)
        return y

    steps = steps_of(positions, bf16(64, 64))
    assert [(step.unit, step.form) for step in steps if step.instruction == "index"] == [(unit, form)]
