"""What a plan comes to in Triton: the form of a kernel's text, and the numbers that it is launched with."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from meshfold.errors import Error
from meshfold.ir import tile
from meshfold.ir.layout import Layouts
from meshfold.ir.tile import axes_of, dtype_of
from meshfold.lowering.holding import power_of_two_above
from meshfold.plan.plan import LevelPlan, Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Loop, Tiling, ceil_div

_LANES_TO_A_WARP = 32 * 64
"""Of the largest value: 64 for each thread, which is a quarter of its registers."""
_LEAST_WARPS, _MOST_WARPS, _MOST_WARPS_WITH_DOT = 4, 16, 8
_LEAST_DEPTH_BITS = 256
"""What `tl.dot` must sum over: 8 elements of f32, 16 of bf16, or 32 of a byte."""


class Axis(NamedTuple):
    """An axis of more than one element."""

    name: str
    extent: int
    width: int
    """The lanes of a block, if no configuration may choose: 1 stands for a scalar, and 0 for the parameter BLOCK."""
    step: int
    """The elements of a block, if they are fewer than its lanes and than the axis has; else 0."""
    is_ragged: bool
    """Whether some lanes lie past a block's elements."""


@dataclass(frozen=True)
class Form:
    """Plans of one form share a kernel's text."""

    axes: tuple[Axis, ...]
    grid: tuple[str, ...]
    """The axes whose blocks go to programs, the slowest first."""
    spread: tuple[str, ...]
    """The last of those, if there are several along which programs share loads."""
    single: tuple[str, ...]
    """The loops of one step."""
    split: str
    """The loop that several programs share, if any."""


class Constant(NamedTuple):
    """A parameter that is a `tl.constexpr`."""

    axis: str
    role: str
    """BLOCK, SPREAD or SHARE."""
    value: int


class Configuration(NamedTuple):
    form: Form
    constants: tuple[Constant, ...]
    warps: int
    stages: int


def configure(problem: Problem, plan: Plan) -> Configuration:
    machine, kernel, extents = problem.machine, problem.kernel, problem.extents
    if machine.core.datapath.blocks != "powers-of-two" or len(problem.levels) > 1:
        raise Error(
            f"Triton needs a plan for a GPU, with one level of cores whose blocks are powers of two, and "
            f"{machine.name} is none. Use -t h100, or a machine file made from it."
        )
    tiling, level = Tiling(problem, plan.levels), plan.levels[machine.leaf]
    split = next(iter(tiling.split_axes()), "")
    single = tuple(axis for axis in kernel.loop_axes if axis != split and tiling.is_single_step(axis))
    grid, spread = _grid(problem, tiling)
    widths = _widths(problem, tiling)
    axes, constants = [], []
    for name, width in widths.items():
        extent, fixed = extents[name], kernel.axes[name].block
        step = min(fixed or width, width)
        share = tiling.cuts[Loop(name, machine.leaf)].share if name == split else 0
        is_chosen = name in problem.axes and name not in single and not fixed and (width > 1 or name not in grid)
        is_ragged = step < width or bool(extent % step or share % step) or name in problem.lengths
        short_step = step if step < min(width, extent) else 0
        axes.append(Axis(name, extent, 0 if is_chosen else width, short_step, is_ragged))
        if is_chosen:
            constants.append(Constant(name, "BLOCK", width))
        if name == split:
            constants.append(Constant(name, "SHARE", share))
        if name in spread:
            at_once = level.spread(name) * tiling.block(name, machine.leaf) / step
            constants.append(Constant(name, "SPREAD", _nearest_divisor(ceil_div(extent, step), at_once)))
    constants.sort(key=lambda constant: constant.role)
    form = Form(tuple(axes), grid, spread, single, split)
    return Configuration(form, tuple(constants), _warps(problem, widths), _stages(problem, level, single))


def _grid(problem: Problem, tiling: Tiling) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A fold says which blocks run together, which on a GPU matters only where they have a load in common."""
    leaf, grid = problem.machine.leaf, [axis for axis in problem.kernel.grid if problem.extents[axis] > 1]
    loads = [named.access.axes for named in problem.accesses.values() if not named.is_store]
    sharing = [axis for axis in grid if any(axis not in axes for axes in loads)]
    if sum(tiling.cuts[Loop(axis, leaf)].trips > 1 for axis in sharing) > 1:
        sharing.sort(key=tiling.levels[leaf].order.index)
    # The programs that run together must divide their axis, which a run-time length rules out.
    is_spread = len(sharing) > 1 and problem.lengths.keys().isdisjoint(sharing)
    return (*(axis for axis in grid if axis not in sharing), *sharing), tuple(sharing) if is_spread else ()


def _widths(problem: Problem, tiling: Tiling) -> dict[str, int]:
    kernel = problem.kernel
    widths = {
        axis: int(power_of_two_above(tiling.block(axis, problem.machine.leaf)))
        for axis, extent in problem.extents.items()
        if extent > 1
    }
    dots, layouts = list(tile.find(kernel, tile.DotOp)), Layouts(kernel)
    for dot in dots:
        # Only a plain product reaches Hopper's fastest instructions, so each matrix on its right gets a program.
        batch = axes_of(dot.rhs).intersection(kernel.grid, widths) - {layouts.dot_axes(dot)[2]}
        widths |= {axis: 1 for axis in batch if not kernel.axes[axis].block}
    for dot in dots:
        summed = [axis for axis in dot.over.data if axis in widths]
        if summed:
            least = _LEAST_DEPTH_BITS // min(32, dtype_of(dot.lhs).bits, dtype_of(dot.rhs).bits)
            widths[summed[-1]] *= ceil_div(least, math.prod(widths[axis] for axis in summed))
    return widths


def _nearest_divisor(count: int, wanted: float) -> int:
    small = [each for each in range(1, math.isqrt(count) + 1) if count % each == 0]
    return min([*small, *(count // each for each in small)], key=lambda each: abs(math.log(each / wanted)))


def _warps(problem: Problem, widths: dict[str, int]) -> int:
    values = list(tile.find(problem.kernel, tile.ValueOp))
    lanes = max(math.prod(widths.get(axis, 1) for axis in axes_of(op.result)) for op in values)
    most = _MOST_WARPS_WITH_DOT if any(isinstance(op, tile.DotOp) for op in values) else _MOST_WARPS
    return max(_LEAST_WARPS, min(lanes // _LANES_TO_A_WARP, most))


def _stages(problem: Problem, level: LevelPlan, single: tuple[str, ...]) -> int:
    """Triton pipelines only loops with a dot, and would load ahead of the stores to an ordered tensor."""
    if problem.kernel.signature.data.ordered or not any(tile.find(problem.kernel, tile.DotOp)):
        return 1
    looped = [named for named in problem.accesses.values() if not named.is_store and set(named.loops) - set(single)]
    return max((level.moves[named.name].depth for named in looped), default=1)
