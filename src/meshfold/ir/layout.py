"""Which two axes of each value span its tiles. The others count whole tiles."""

import math
from collections.abc import Iterable

from xdsl.ir import Block, SSAValue

from meshfold.ir import tile
from meshfold.ir.access import UNIT, layout_of
from meshfold.ir.tile import Kernel, axes_of

Layout = tuple[str, ...]

_FULL_SIDE = 16
"""An axis this long makes a good side for a tile."""


class Layouts:
    """Layouts flow forward from the loads, so that few values need to be rearranged."""

    def __init__(self, kernel: Kernel) -> None:
        self._accessed = [op.access.data.layout for op in reversed(kernel.accesses)]
        self._sizes = {name: min(axis.block or axis.extent, _FULL_SIDE) for name, axis in kernel.axes.items()}
        self._sizes[UNIT] = 0
        self._known: dict[SSAValue, Layout] = {}
        self._infer(kernel.body.block)

    def __getitem__(self, value: SSAValue) -> Layout:
        return self._known.get(value) or self._settle(axes_of(value), [])

    def dot_axes(self, dot: tile.DotOp) -> tuple[str, str, str]:
        """The axes along the rows, the depth and the columns of a matrix unit."""
        lhs, rhs = self[dot.lhs][-2:], self[dot.rhs][-2:]
        rows = next((axis for axis in lhs if axis != UNIT and axis not in axes_of(dot.rhs)), UNIT)
        columns = next((axis for axis in rhs[::-1] if axis != UNIT and axis not in axes_of(dot.lhs)), UNIT)
        summed = dot.over.data
        depth = next((axis for axis in (*lhs[::-1], *rhs, *summed) if axis in summed), UNIT)
        return rows, depth, columns

    def tiled_axes(self) -> tuple[set[str], set[str]]:
        """The axes that lie down the rows of some tile, and those that lie along the columns."""
        layouts = [*self._known.values(), *self._accessed]
        rows, columns = ({layout[side] for layout in layouts} - {UNIT} for side in (-2, -1))
        return rows, columns

    def _infer(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, tile.LoadOp):
                self._known[op.result] = op.access.data.layout
            elif isinstance(op, tile.DotOp):
                rows, _, columns = self.dot_axes(op)
                self._known[op.result] = layout_of(axes_of(op.result), rows, columns)
            elif isinstance(op, tile.ValueOp):
                self._follow(op.result, op.operands)
            elif isinstance(op, tile.CarryingOp):
                self._infer_carried(op)

    def _infer_carried(self, op: tile.CarryingOp) -> None:
        """Twice round, so that a carried value ends with the layout of what the body makes of it."""
        count = len(op.initial)
        for sources in (op.initial, tile.yielded(op.block)):
            for position, source in enumerate(sources):
                for value in (*op.block.args[position::count], op.final[position]):
                    self._follow(value, [source])
            self._infer(op.block)

    def _follow(self, value: SSAValue, operands: Iterable[SSAValue]) -> None:
        if known := [self._known[operand] for operand in operands if operand in self._known]:
            self._known[value] = self._settle(axes_of(value), known)

    def _settle(self, axes: frozenset[str], operands: list[Layout]) -> Layout:
        """The layout for a value of `axes`. Its operands choose first, and the accesses place what those lack."""
        columns = dict.fromkeys(layout[-1] for layout in operands if layout[-1] in axes)
        if len(columns) == 2 and not any(columns.keys() <= set(layout) for layout in operands):
            operands = [*operands, tuple(columns)]  # An outer product may span both operands' columns.
        unplaced = axes.difference(*operands)
        plane = [UNIT, UNIT]
        _fill(plane, sorted(operands, key=self._emptiness), axes)
        _fill(plane, self._accessed, unplaced)
        if plane[0] == UNIT:
            accessed_columns = {layout[-1] for layout in self._accessed}
            plane[0] = min((unplaced & accessed_columns).difference(plane), default=UNIT)
        return layout_of(axes, *plane)

    def _emptiness(self, layout: Layout) -> tuple[int, int]:
        """Least for the layout that fills its tiles best."""
        plane = layout[-2:]
        return plane.count(UNIT), -math.prod(self._sizes[axis] for axis in plane)


def _fill(plane: list[str], hints: Iterable[Layout], axes: frozenset[str]) -> None:
    """Gives each empty side of `plane` the first of `axes` that a hint has on that side."""
    for hint in hints:
        for side in (-1, -2):
            if plane[side] == UNIT and hint[side] in axes and hint[side] not in plane:
                plane[side] = hint[side]
