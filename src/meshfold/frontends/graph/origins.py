"""How some nodes were made. A layer is lowered to plain nodes at once, so a later rewrite looks it up here."""

from dataclasses import dataclass, field
from typing import NamedTuple

from meshfold.dtypes import DType
from meshfold.frontends.graph.nodes import Node, Shape
from meshfold.frontends.sliding import Sliding


class Gather(NamedTuple):
    source: Node
    ids: Node
    axis: int


class Convolution(NamedTuple):
    x: Node
    w: Node
    """Filters x channels of a group x the window."""
    bias: Node | None
    sliding: Sliding
    groups: int
    dtype: DType
    """Of the result."""


class Swap(NamedTuple):
    """A node of `shape` was seen in four `parts`, of which the middle two then changed places."""

    shape: Shape
    parts: Shape


class Shift(NamedTuple):
    """The scores from which their maximum was subtracted."""

    scores: Node
    order: tuple[int, ...]
    """The node's dimension for each of the source's."""
    axes: tuple[int, ...]
    """The source's dimensions that the maximum was taken along."""


@dataclass
class Origins:
    """Each table is keyed by the node that was made."""

    broadcasts: dict[Node, Node] = field(default_factory=dict)
    """What was broadcast. A product takes a matrix that is repeated just once."""
    gathers: dict[Node, Gather] = field(default_factory=dict)
    """A product with matrices that are gathered is a mixture of experts."""
    softmaxes: dict[Node, Node] = field(default_factory=dict)
    """The scores, if it is along their last dimension. A product with it is an attention."""
    convolutions: dict[Node, Convolution] = field(default_factory=dict)
    """A batch norm is folded into one."""
    channels_last: dict[Node, int] = field(default_factory=dict)
    """For images that are views of pixels with their channels last, how many images share each pixel."""
    swaps: dict[Node, Swap] = field(default_factory=dict)
    """Element-wise work is done before them."""
    code_ranges: dict[Node, range] = field(default_factory=dict)
    """For ONNX's integers of 4 bits, which are held as bytes, the values of their own type."""
    shifts: dict[Node, Shift] = field(default_factory=dict)
    """In StableHLO, the first step of a softmax that is written out."""
    repeats: set[Node] = field(default_factory=set)
    """In StableHLO, the broadcasts, which can be laid in any order for nothing."""
