"""What a graph is built for: the little that its builders need to know of the machine and of the user's settings."""

from collections.abc import Callable
from typing import NamedTuple

from meshfold.frontends.graph.nodes import Limits


def _unquantised(name: str) -> int:
    return 0


class Purpose(NamedTuple):
    fuses: bool = True
    limits: Limits = Limits()
    run_alignment: int = 0
    """In bytes, if the machine's movers fetch what is not whole tiles in runs, which should then be long."""
    is_for_vectors: bool = False
    """Whether it is for a processor, whose vectors lie best along an image's channels."""
    uses_winograd: bool = False
    batch_parts: int = 1
    """Into how many a batch may be cut: one for each chip, and those that the user asks for."""
    integer_bits: Callable[[str], int] = _unquantised
    """To how many bits a product's weight is quantised, by its name. With 0 it is not."""
