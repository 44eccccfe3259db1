"""What a terminal shows during long work, and how amounts are worded."""

import io
import re
import sys

import pytest

from meshfold.report import progress
from meshfold.report.charts import short
from meshfold.report.words import amount, duration


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_tasks_nest_and_say_what_remains(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.on_terminal("planning [2] kernels") as advance:
        advance(0.25)
        advance(0.25)
        with progress.on_terminal("tracing"):
            progress._bars().refresh()
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", terminal.getvalue())
    assert re.search(r"planning \[2\] kernels .* 50% .* left\s+tracing", shown)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (duration(12.5), "12.5 s"),
        (duration(0.99999e-3), "1 ms"),
        (duration(67.299e-6), "67.3 us"),
        (amount(2**44), "16 TiB"),
        (amount(1023), "1023 B"),
        (short(999.7e-6, "s"), "1 ms"),
    ],
)
def test_a_number_is_rounded_before_its_unit_is_chosen(text, expected):
    assert text == expected
