"""Plans and accesses drawn from the whole space, which no search would choose, give NumPy's values on the stack too."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from cases import CASES
from checking import check, execute
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import strategies as st
from stack.install import CHIPS
from support.accesses import draw_copy, under_a_drawn_plan
from support.plans import draw_plan

from meshfold.errors import Infeasible

EXAMPLES = int(os.environ.get("MESHFOLD_EXAMPLES", 8))
SHAPES = {
    "multicast-2d": {"a": "70x100:bf16", "b": "100x90:bf16"},
    "transposed": {"a": "2x70x40:bf16", "b": "64x70:bf16"},
    "rms-norm": {"x": "40x70:bf16", "weight": "70:bf16"},
    "causal-attention": {"q": "1x1x70x32:bf16", "k": "1x1x70x32:bf16", "v": "1x1x70x32:bf16"},
}


SEEDED = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


@SEEDED
@given(data=st.data())
def test_any_legal_plan_gives_the_right_values(data):
    name, chip = data.draw(st.sampled_from(list(SHAPES))), data.draw(st.sampled_from(CHIPS))
    case = replace(CASES[name], tensors=SHAPES[name], pin={}, spelled=(), cores="3x2")
    problem = case.compile(chip)._launches[0].problem
    in_dram = {tensor: problem.default_placement(tensor) for tensor in problem.tensors}
    case = replace(case, options=case.options | {"plan": replace(draw_plan(data.draw, problem), tensors=in_dram)})
    try:
        case.compile(chip)
    except Infeasible:
        reject()
    with tempfile.TemporaryDirectory() as folder:
        check(case, chip, Path(folder))


@SEEDED
@given(data=st.data())
def test_any_access_moves_the_right_elements(data):
    drawn, chip = draw_copy(data.draw), data.draw(st.sampled_from(CHIPS))
    try:
        compiled = under_a_drawn_plan(data.draw, drawn, target=chip, set={"chip.array.shape": "3x2"}, tune=False)
    except Infeasible:
        reject()
    with tempfile.TemporaryDirectory() as folder:
        compiled.emit("metalium", folder)
        finished = execute(chip, Path(folder))
        assert finished.status == 0, finished.output
        saved = np.load(Path(folder) / "run.npz")
        inputs = {name: saved[name].astype(given.dtype) for name, given in drawn.inputs.items()}
        np.testing.assert_array_equal(saved["out0"], drawn.in_numpy(**inputs).astype(float))
