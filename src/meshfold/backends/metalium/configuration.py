"""What the unpackers, the units and the packer are set to at each point of a kernel, so that none is set twice."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from meshfold.backends.code import CCode

PARTS = ("srca", "srcb", "packer", "accumulate", "unit")
"""In the order in which they are set."""
_DEPENDENT = {"srca": "unit", "srcb": "unit", "packer": "accumulate"}
"""An init depends on the unpackers' formats, and accumulation on the packer's."""


class Setting(NamedTuple):
    value: str
    """'' if it is not known until the kernel runs. Such a setting is made each time."""
    call: str


Settings = dict[str, Setting]
UNKNOWN: Settings = dict.fromkeys(PARTS, Setting("", ""))


class Configuration:
    def __init__(self, code: CCode) -> None:
        self.code = code
        self.known: dict[str, str] = {}

    def set(self, settings: Settings) -> None:
        for part, (value, call) in settings.items():
            if not value or self.known.get(part) != value:
                self.code.line(*filter(None, [call]))
                self.forget(part)
                self.known[part] = value

    def forget(self, *parts: str) -> None:
        for part in parts:
            self.known.pop(part, None)
            self.known.pop(_DEPENDENT.get(part, part), None)

    def before_loop(self, wanted: Sequence[Settings]) -> None:
        """Makes the settings on which a whole loop agrees, and forgets those that it changes."""
        for part in PARTS:
            settings = [each[part] for each in wanted if part in each]
            if settings and all(setting.value and setting.value == settings[0].value for setting in settings):
                self.set({part: settings[0]})
            elif settings:
                self.forget(part)

    @contextmanager
    def perhaps(self) -> Iterator[None]:
        """For code that may not run."""
        before = dict(self.known)
        yield
        self.known = {part: value for part, value in before.items() if self.known.get(part) == value}
