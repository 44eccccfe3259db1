"""How reports name and colour what an engine's time goes to."""

from typing import NamedTuple

from meshfold.simulator.timing.tables import Cause


class Shown(NamedTuple):
    name: str
    colour: str
    ink: str = "inherit"
    """For text upon that colour."""


CAUSES: dict[int, Shown] = {
    Cause.MATRIX: Shown("matrix unit", "#1f6fb2", "white"),
    Cause.VECTOR: Shown("vector unit", "#59b3a9"),
    Cause.ISSUE: Shown("issuing transfers", "#7a5ea8", "white"),
    Cause.TRANSFER: Shown("waiting for a transfer", "#e69f3c"),
    Cause.SEMAPHORE: Shown("waiting for a peer", "#d1604f", "white"),
    Cause.EMPTY_QUEUE: Shown("waiting for data", "#f0d9a8"),
    Cause.FULL_QUEUE: Shown("waiting for room", "#d5dae1"),
}
