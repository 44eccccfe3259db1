"""Why a launch is slow: the lines that fix a block, force short transfers, waste tiles or take most of the time."""

import math
from collections import Counter
from collections.abc import Iterator

from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.attributes import place_of
from meshfold.ir.layout import Layouts
from meshfold.ir.storage import TILES
from meshfold.ir.walks import RunWalk, TileWalk
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import Tiling, ceil_div, round_up
from meshfold.search.result import PlannedLaunch
from meshfold.search.work import estimate_work

_SLOW = 2
"""Times the lower bound. A quicker launch needs no explaining."""
_NOTICEABLE = 0.1
"""Of a launch's time."""
_MOST_LINES = 3
_WASTEFUL = 0.5
"""The share of its tiles that a block or a tensor fills."""


def causes_of_slowness(launch: PlannedLaunch, matters: bool) -> Iterator[str]:
    """Of a launch that `matters` little to the whole, only what is done element by element."""
    problem = launch.problem
    tiling = Tiling(problem, launch.plan.levels)
    for named in problem.accesses.values():
        if slowness := _slow_transfer(named, problem):
            elements = math.prod(problem.extents[axis] for axis in named.access.axes)
            yield f"{place_of(named.sites[0])} {slowness}, which is slow: it has up to {elements:,} of them"
    is_slow = matters and launch.timing.cycles > launch.timing.bound_cycles * _SLOW
    yield from _dear_lines(launch, tiling, is_slow)
    if is_slow:
        yield from _wasted_tiles(problem, tiling)
        yield from _padded_traffic(launch)
        yield from _short_runs(launch)
        yield from _fixed_blocks(launch)


def _slow_transfer(named: NamedAccess, problem: Problem) -> str:
    access, transfers = named.access, problem.transfers
    by_elements = access.is_gather
    if transfers.are_walked:
        walk = transfers.walk(access, named.is_store)
        is_wide = problem.extents.get(access.layout[-1], 1) > 1
        by_elements = isinstance(walk, RunWalk) and is_wide and (walk.period == 1 or walk.step != 1)
    if by_elements:
        return f"{'scatters' if named.is_store else 'gathers'} {access.tensor} element by element"
    if transfers.are_walked and isinstance(walk, RunWalk) and walk.repeat > 1:
        return f"has a mover copy each element of {access.tensor} to {walk.repeat} lanes"
    dtype = problem.tensors[access.tensor].dtype
    if dtype is not transfers.lanes(access, named.is_store).dtype:
        return f"has a mover convert each element of {access.tensor}, as no unit takes {dtype}"
    return ""


def _dear_lines(launch: PlannedLaunch, tiling: Tiling, is_slow: bool) -> Iterator[str]:
    """The busiest core's simulated computing is shared out between the lines as the closed-form model shares it."""
    scalar = (op for op in tile.walk(launch.program) if isinstance(op, flow.ComputeOp | flow.FillOp) and op.is_scalar)
    by_lane = dict.fromkeys(map(place_of, scalar))
    shares = _shares_of_time(launch, tiling) if by_lane or is_slow else Counter()
    for place in by_lane:
        cost = f": about {shares[place]:.0%} of its launch's time" if shares[place] >= _NOTICEABLE else ""
        yield f"{place} is computed lane by lane, as no unit can do it, which is slow{cost}"
    for place, share in shares.most_common(_MOST_LINES) if is_slow else ():
        if share >= _NOTICEABLE and place not in by_lane:
            yield f"{place} takes about {share:.0%} of its launch's time, apart from any product"


def _shares_of_time(launch: PlannedLaunch, tiling: Tiling) -> Counter[str]:
    """By line, of all but the products."""
    spent: Counter[str] = Counter()
    for op, cycles in estimate_work(tiling).by_operation.items():
        if not isinstance(op, flow.ComputeOp) or not isinstance(op.contraction, tile.DotOp) or op.is_scalar:
            spent[place_of(op)] += round(float(cycles))
    busy = launch.trace.loads.get("vector", 0) / max(spent.total(), 1)
    return Counter({place: cycles * busy for place, cycles in spent.items()})


def _wasted_tiles(problem: Problem, tiling: Tiling) -> Iterator[str]:
    layouts, (height, width, depth) = Layouts(problem.kernel), problem.machine.matrix.shape
    for dot in tile.find(problem.kernel, tile.DotOp):
        sizes = [1 if axis == UNIT else int(tiling.block(axis, problem.machine.leaf)) for axis in layouts.dot_axes(dot)]
        padded = [round_up(size, step) for size, step in zip(sizes, (height, depth, width), strict=True)]
        if (filled := math.prod(sizes) / math.prod(padded)) <= _WASTEFUL:
            shapes = ("x".join(map(str, each)) for each in (sizes, padded))
            yield (
                f"{place_of(dot)} multiplies blocks of {' as '.join(shapes)}, "
                f"so the matrix unit does {1 / filled:.3g} times the work that is needed"
            )


def _padded_traffic(launch: PlannedLaunch) -> Iterator[str]:
    problem, transfers = launch.problem, launch.problem.transfers
    if not transfers.are_walked or launch.timing.bottleneck not in ("dram", "noc"):
        return
    height, width = problem.machine.tile
    padded = {tensor: math.prod(problem.padded_shape(tensor)) for tensor in problem.tensors}
    for named in problem.accesses.values():
        tensor = named.access.tensor
        _, rows, columns = matrices = transfers.storage[tensor].matrices
        filled = math.prod(matrices) / padded[tensor]
        matters = padded[tensor] >= sum(padded.values()) * _NOTICEABLE
        if matters and filled <= _WASTEFUL and isinstance(transfers.walk(named.access, named.is_store), TileWalk):
            yield (
                f"{place_of(named.sites[0])} moves {tensor}, whose {rows}x{columns} lie in tiles of {height}x{width}, "
                f"so {1 / filled:.3g} times its bytes travel. Give it a shape that fills them"
            )


def _short_runs(launch: PlannedLaunch) -> Iterator[str]:
    problem, transfers = launch.problem, launch.problem.transfers
    if not transfers.are_walked:
        return
    issuing = max(spent["issue"] for spent in launch.trace.spent.values()) / launch.trace.cycles
    for named in problem.accesses.values() if issuing >= _NOTICEABLE else ():
        tensor, walk = named.access.tensor, transfers.walk(named.access, named.is_store)
        is_by_rows = isinstance(walk, RunWalk) and not walk.strip and transfers.storage[tensor].format == TILES
        if is_by_rows and not _slow_transfer(named, problem):
            yield (
                f"{place_of(named.sites[0])} moves {tensor} row by row, as its blocks are not whole tiles of it, "
                f"and a mover spends {issuing:.0%} of the time asking for transfers"
            )


def _fixed_blocks(launch: PlannedLaunch) -> Iterator[str]:
    problem, kernel = launch.problem, launch.problem.kernel
    cores = problem.machine.instances(problem.machine.leaf)
    used = math.prod(level.used for level in launch.plan.levels.values())
    for axis in (each for each in kernel.axes.values() if 0 < each.block < each.extent):
        count = ceil_div(axis.extent, axis.block)
        if axis.name not in kernel.grid:
            cost = f"each core takes up to {count:,} steps of it, one after another"
        elif used < cores:
            cost = f"only {used} of {cores} cores have work"
        else:
            cost = f"each of its {count:,} blocks fetches for itself"
        yield f"{place_of(_fixing(kernel, axis.name))} fixes the block of {axis.name} at {axis.block}, so {cost}"


def _fixing(kernel: tile.Kernel, axis: str) -> tile.ForOp | tile.LoadOp | tile.StoreOp | tile.Kernel:
    """The loop that runs along an axis or ends by it, or else the first access along it."""
    loops = (op for op in tile.find(kernel, tile.ForOp) if axis in (op.axis.data, *op.stop.data.variables))
    accesses = (op for op in kernel.accesses if axis in op.access.data.axes)
    return next(loops, None) or next(accesses, kernel)
