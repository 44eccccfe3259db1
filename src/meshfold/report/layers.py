"""A model's launches as a table."""

from collections.abc import Sequence

from meshfold.report.confidence import uncalibrated
from meshfold.report.words import amount, duration
from meshfold.search.launch import Launch, total_timing

_WIDEST_NAME = 44


def describe_layers(
    name: str, launches: Sequence[Launch], labels: Sequence[Sequence[str]], arena: int, peak: int, resident: int
) -> str:
    """`labels` has the source's operators that each launch carries out."""
    if not launches:
        return f"{name} computes nothing: its results are its inputs, or constants."
    machine, total = launches[0].problem.machine, total_timing(launches)
    rows = [("layer", "operators", "kernel", "axes", "time", "of bound", "bottleneck", "MB moved")]
    for launch, (first, *others) in zip(launches, labels, strict=True):
        timing, shown = launch.timing, first if len(first) <= _WIDEST_NAME else f"...{first[3 - _WIDEST_NAME :]}"
        axes = " ".join(f"{axis}={extent}" for axis, extent in launch.problem.extents.items() if extent > 1)
        figures = duration(timing.seconds), f"{timing.bound_cycles / timing.cycles:.0%}", timing.bottleneck
        rows.append((shown, str(1 + len(others)), launch.plan.kernel, axes, *figures, f"{timing.dram_bytes / 1e6:.2f}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"{name} on {machine.name}: {len(launches)} launches of {len({id(x.program) for x in launches})} kernels",
        *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        "",
        f"  {total.method:<11} {total.cycles:,} cycles, {duration(total.seconds)}",
        f"  lower bound {total.bound_cycles:,} cycles, {total.bound_cycles / total.cycles:.0%} of that",
        f"  traffic     {total.dram_bytes / 1e6:,.1f} MB to and from {machine.memory(machine.home).name}",
        f"  arena       {amount(arena)}, for a peak of {amount(peak)} alive",
    ]
    if resident:
        lines.append(f"  scratchpad  {amount(resident)} of each holds tensors between launches")
    if total.method == "simulated" and (unchecked := dict.fromkeys(x for each in launches for x in uncalibrated(each))):
        lines.append(f"  caution     not calibrated against silicon: {', '.join(unchecked)}")
    return "\n".join(lines)
