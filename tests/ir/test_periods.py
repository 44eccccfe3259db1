import numpy as np
import pytest

from meshfold.ir.expr_syntax import parse
from meshfold.ir.periods import periods, stays_within

EXTENTS = {"k": 43, "n": 30}
WINDOW = parse("k // 9 * 30 + n + k % 3 - 1")


def test_a_window_repeats_with_each_channel():
    assert list(periods(WINDOW, [parse("0 < n + k % 3")], "k")) == [(9, 30)]
    assert not list(periods(WINDOW, [parse("0 < n + k")], "k"))


@pytest.mark.parametrize("valid", ["1", "0 < n + k % 3", "0 < n + k % 3 and n + k % 3 < 31", "0 < k and k < 20"])
@pytest.mark.parametrize("size", [91, 92, 149, 150, 151])
def test_bounds_agree_with_trying_every_position(valid, size):
    lanes = dict(zip(EXTENTS, np.indices(list(EXTENTS.values())), strict=True))
    reached = WINDOW.evaluate(lanes)[np.broadcast_to(parse(valid).evaluate(lanes), (43, 30)) != 0]
    assert stays_within(WINDOW, parse(valid), size, EXTENTS) == (reached.min() >= 0 and reached.max() < size)
