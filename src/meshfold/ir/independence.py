"""Refuses a kernel whose result depends on the size of a loop's blocks, which is the planner's to choose.

Most loops only sum or take extremes, and are proved independent from their form. The others, such as an online
softmax, are probed: a few rows are computed with several block sizes, and must come out alike.
"""

from dataclasses import replace

from xdsl.ir import Operation

from meshfold.errors import Error
from meshfold.ir import tile
from meshfold.ir.attributes import place_of
from meshfold.ir.probe import QUICK, THOROUGH, Blocking, Difference, Probe, Sample
from meshfold.ir.simplify import accumulation
from meshfold.ir.text import to_text
from meshfold.ir.tile import Kernel

_THOROUGH_PIECES = 128
"""The blocks, of all the doubtful axes together, in the finer of the probes that confirm a difference."""
_SAMPLES = (Sample(0.0, low=0.05, high=0.95), Sample(0.6, low=-5.0, high=5.0), Sample(1.0, low=0.5, high=1.5))
_MOST_REMEMBERED = 1024
_passed: set[str] = set()
"""Under `mf.on` a kernel is traced at every call."""


def check_block_independence(kernel: Kernel) -> None:
    doubtful = [loop for loop in tile.find(kernel, tile.ForOp) if not _is_proved(kernel, loop)]
    if not doubtful:
        return
    text = to_text(kernel)
    if text in _passed:
        return
    _compare_blockings(kernel, doubtful)
    if len(_passed) >= _MOST_REMEMBERED:
        _passed.clear()
    _passed.add(text)


def _compare_blockings(kernel: Kernel, doubtful: list[tile.ForOp]) -> None:
    """A quick probe cuts loops short, so a difference that it finds counts only if a thorough one finds it too."""
    axes = frozenset(loop.axis.data for loop in doubtful)
    for sample in _SAMPLES:
        quick = Probe(kernel, sample, QUICK)
        for blocking in _blockings(kernel, axes):
            if not quick.difference(blocking):
                continue
            thorough = Probe(kernel, sample, THOROUGH)
            finer = replace(blocking, pieces=round(_THOROUGH_PIECES ** (1 / len(axes))))
            for confirming in (blocking, finer):
                if thorough.difference(confirming):
                    raise _refusal(kernel, doubtful, thorough, confirming)


def _is_proved(kernel: Kernel, loop: tile.ForOp) -> bool:
    axis = kernel.axes[loop.axis.data]
    if axis.extent == 1 and loop.stop.data.is_const:
        return True
    if loop.combine.blocks and axis.name in kernel.splittable_loops:
        return False  # Its author's `combine` must agree with its body.
    if axis.block:
        # A block of the grid runs until the last of its lanes stops.
        return all(kernel.axes[other].block or other not in kernel.grid for other in loop.stop.data.variables)
    gathered = _gatherings(loop)
    return kernel.runs_to_its_end(loop) and None not in gathered and gathered >= set(_reductions(loop))


def _reductions(loop: tile.ForOp) -> list[Operation]:
    """Only through these can one lane of a block see another."""
    return [op for op in loop.walk() if isinstance(op, tile.DotOp | tile.ReduceOp) and loop.axis.data in op.over.data]


def _gatherings(loop: tile.ForOp) -> set[Operation | None]:
    return {_gathering(loop, position) for position in range(len(loop.initial))}


def _gathering(loop: tile.ForOp, position: int) -> Operation | None:
    """The reduction that a carried value only continues from block to block, as in `total += x.sum(n)`."""
    function = accumulation(loop, position)
    update = tile.yielded(loop.block)[position].owner
    if function is None:
        return None
    if isinstance(update, tile.DotOp):
        return update if loop.axis.data in update.over.data else None
    assert isinstance(update, tile.MapOp)
    (term,) = (value for value in update.arguments if value is not loop.block.args[position])
    source = term.owner
    if not isinstance(source, tile.ReduceOp | tile.DotOp) or source not in _reductions(loop):
        return None
    if isinstance(source, tile.ReduceOp):
        is_alike = source.combine.data == function
    else:
        is_alike = function == "add" and not source.addend
    return source if is_alike and term.has_one_use() else None


def _blockings(kernel: Kernel, axes: frozenset[str]) -> list[Blocking]:
    """Each is compared with taking every axis whole."""
    blockings = [Blocking(axes, pieces=2), Blocking(axes, pieces=7)]
    if any(loop.stop.data.variables for loop in tile.find(kernel, tile.ForOp)):
        blockings.append(Blocking(axes, pieces=3, is_grid_whole=True))
    if split := axes.intersection(kernel.splittable_loops):
        blockings.append(Blocking(axes, pieces=3, split=split))
    return blockings


def _refusal(kernel: Kernel, doubtful: list[tile.ForOp], probe: Probe, blocking: Blocking) -> Error:
    """Blames the first loop whose axis makes a difference by itself."""

    def alone(axis: str) -> Blocking:
        return replace(blocking, axes=frozenset([axis]), split=blocking.split & {axis})

    culprits = [loop for loop in doubtful if probe.difference(alone(loop.axis.data))]
    loop = (culprits or doubtful)[0]
    axis = loop.axis.data
    found = probe.difference(alone(axis) if culprits else blocking)
    assert found
    if blocking.split:
        remedy = "Make `combine` give what one run over both parts would, from the same start, or leave it out."
        return _depends(loop, "on whether cores share it", found, "on one core, and {} on two", remedy)
    gathered = _gatherings(loop)
    suspects = [op for op in _reductions(loop) if op not in gathered]
    if not kernel.runs_to_its_end(loop):
        remedy = f"Mask the lanes past its `stop` with mf.where, and carry whatever is reduced over {axis}."
    else:
        where = f"{place_of(suspects[0])} sees only one block of {axis}. " if suspects else ""
        remedy = (
            f"{where}Gather the whole sum or extreme in one loop and use it in a second, or take {axis} whole with "
            f"mf.axis. If it is meant to go element by element, say mf.loop({axis}=..., block=1)."
        )
    return _depends(loop, "on the size of blocks", found, "with one size, and {} with another", remedy)


def _depends(loop: tile.ForOp, cause: str, found: Difference, contrast: str, remedy: str) -> Error:
    return tile.refuse(
        loop,
        f"the result of the loop over {loop.axis.data} depends {cause}, which the plan chooses. On trial values, "
        f"an element of {found.tensor} is {found.whole:.6g} {contrast.format(f'{found.cut:.6g}')}. {remedy}",
    )
