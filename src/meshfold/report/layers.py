"""A model's launches as a table."""

from collections.abc import Sequence

from meshfold.report.confidence import caveats
from meshfold.report.words import aligned, amount, duration, timing_rows
from meshfold.search.launch import Launch, total_timing

_WIDEST_NAME = 44


def describe_layers(
    name: str, launches: Sequence[Launch], labels: Sequence[Sequence[str]], arena: int, peak: int, resident: int
) -> str:
    """`labels` has the source's operators that each launch carries out."""
    if not launches:
        return f"{name} computes nothing: its results are its inputs, or constants."
    machine, total = launches[0].problem.machine, total_timing(launches)
    rows = [("layer", "operators", "kernel", "axes", "time", "of bound", "bottleneck", "traffic")]
    for launch, (first, *others) in zip(launches, labels, strict=True):
        timing, shown = launch.timing, first if len(first) <= _WIDEST_NAME else f"...{first[3 - _WIDEST_NAME :]}"
        axes = " ".join(f"{axis}={extent}" for axis, extent in launch.problem.extents.items() if extent > 1)
        figures = duration(timing.seconds), f"{timing.bound_cycles / timing.cycles:.0%}", timing.bottleneck
        rows.append((shown, str(1 + len(others)), launch.plan.kernel, axes, *figures, amount(timing.dram_bytes)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    summary = [*timing_rows(total, machine), ("arena", f"{amount(arena)}, for a peak of {amount(peak)} alive")]
    if resident:
        summary.append(("scratchpad", f"{amount(resident)} of each holds tensors between launches"))
    lines = [
        f"{name} on {machine.name}: {len(launches)} launches of {len({id(x.program) for x in launches})} kernels",
        *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        "",
        *aligned([*summary, *caveats(launches)]),
    ]
    return "\n".join(lines)
