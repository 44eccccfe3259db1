import pytest
from support.cases import case, verdict
from support.runs import best

from meshfold.errors import Error
from meshfold.ir.attributes import place_of
from meshfold.ir.text import from_text, to_text
from meshfold.lowering.pipeline import STAGES, lower


@pytest.mark.parametrize(
    ("example", "target", "pins"),
    [
        (case("attention", q=(1, 2, 70, 8), k=(1, 1, 70, 8), v=(1, 1, 70, 8), causal=True), "sub-cores", {}),
        (case("matmul", a=(20, 300), b=(300, 30)), "mesh", {"fold": "m:3 k:4", "combine": "network"}),
    ],
)
@pytest.mark.slow
def test_every_stage_reads_back_and_the_last_still_runs(example, target, pins):
    problem, trial = best(example, target, pins)
    texts = {}
    lower(problem, trial.plan, lambda stage, op: texts.update({stage: to_text(op, locations=True)}))
    assert tuple(texts) == STAGES
    for text in texts.values():
        (op,) = from_text(text)
        assert to_text(op, locations=True) == text
    assert "library" in place_of(op)
    assert verdict(example, op, problem.machine).ok


def test_the_verifier_names_the_source_line():
    text = to_text(case("matmul", a=(8, 8), b=(8, 8)).kernel, locations=True)
    with pytest.raises(Error, match=r"matmul\.py:\d+: the result of tile.dot lacks the axes k"):
        from_text(text.replace('over <"[k]">', 'over <"[m]">'))
