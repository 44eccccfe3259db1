"""A few cases of each kind that the long spell draws, and that it sees what it is meant to."""

import pytest
import spell
from support import drawn

from meshfold.errors import Fault


@pytest.mark.parametrize("kind", spell.KINDS)
@pytest.mark.slow
def test_drawn_cases_are_right(kind):
    if "graphs" in kind:
        pytest.importorskip("torch")
    counts = spell.run_kind(kind, cases=100, first_seed=0)
    assert counts["right"] and counts.keys() <= {"right", "discarded"}


def test_a_wrong_value_is_counted(monkeypatch):
    monkeypatch.setattr(drawn, "run_values", lambda *arguments: None)
    assert spell.run_kind("accesses", cases=10, first_seed=0)["wrong"] == 3


def test_a_fault_is_counted(monkeypatch):
    def lower(problem, plan):
        raise Fault("broken")

    monkeypatch.setattr(drawn, "lower", lower)
    assert spell.run_kind("expressions", cases=10, first_seed=0) == {"fault": 3}
