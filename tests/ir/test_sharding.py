import pytest

from meshfold.ir.sharding import WHOLE, from_spelling, spelled


@pytest.mark.parametrize(
    ("text", "shape", "runs"),
    [
        ("0 -", (4, 8), (16, WHOLE)),
        ("- 1", (4, 8), (WHOLE, 4)),
        ("0 0", (4, 8), (16, 8)),
        ("1:2 -", (4, 8), (2, WHOLE)),
        ("- -", (), (WHOLE, WHOLE)),
    ],
)
def test_a_map_is_read_as_it_is_spelled(text, shape, runs):
    assert spelled(runs, shape, (2, 2)) == text
    assert from_spelling(text, shape, (2, 2)) == runs


@pytest.mark.parametrize("text", ["0", "0 - -", "2 -", "rows -", "1:0 -", "1:3 -", "1:4 1:4"])
def test_other_text_is_no_map(text):
    assert from_spelling(text, (4, 8), (2, 2)) is None
