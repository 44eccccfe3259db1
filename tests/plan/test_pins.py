"""Decisions that the user fixes."""

import numpy as np
import pytest
from support.cases import normal
from support.stages import TWO_BY_TWO, bf16

import meshfold as mf
from meshfold.plan.pins import for_launch

A = bf16(128, 128)


def test_a_pin_concerns_the_launch_that_it_names_or_else_all():
    pins = {"fold": "m:2", "launches.0.width": 1, " launches[12].width": 2}
    assert for_launch(pins, 0) == {"fold": "m:2", "width": 1}
    assert for_launch(pins, 1) == {"fold": "m:2"}
    assert for_launch(pins, 12) == {"fold": "m:2", "width": 2}


def test_a_larger_page_leaves_no_gaps():
    x = normal((32, 128), "f32")
    compiled = mf.compile("softmax", x, pin={"tensors.x.page": "32x64"}, **TWO_BY_TWO)
    assert compiled.plan.tensors["x"].pitch == 128 // 64
    assert not compiled._obstacles
    np.testing.assert_array_equal(compiled(x), mf.compile("softmax", x, **TWO_BY_TWO)(x))


@pytest.mark.parametrize(("more", "pitch"), [({}, 4096 // 16), ({"tensors.x.pitch": 300}, 300)])
def test_a_smaller_page_brings_its_pitch_unless_that_is_pinned(more, pitch):
    small = {"target": "softhier", "set": {"chip.array.shape": "2x2", "chip.memory.banks": "west"}, "tune": False}
    compiled = mf.compile("softmax", bf16(16, 4096), pin={"tensors.x.page": "16x16"} | more, **small)
    assert compiled.plan.tensors["x"].pitch == pitch


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ({"tensors.a.page": "5x7"}, "must be whole tiles of 32x32; it is 5x7"),
        ({"fold": "m:99999999999"}, "lays 99999999999 instances .* has 2 columns and 2 rows"),
    ],
)
def test_what_cannot_be_is_refused_before_it_is_priced(pin, message):
    with pytest.raises(mf.Error, match=message):
        mf.compile("matmul", A, A, pin=pin, **TWO_BY_TWO)


def test_another_kernels_plan_is_refused_even_with_a_pin_that_it_lacks():
    plan = mf.compile("softmax", bf16(32, 32), **TWO_BY_TWO).plan
    with pytest.raises(mf.Error, match="unknown tensor 'x'"):
        mf.compile("matmul", A, A, plan=plan, pin={"moves.a.depth": 3}, **TWO_BY_TWO)
