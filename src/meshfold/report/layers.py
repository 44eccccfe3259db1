"""A model's launches as a table."""

from collections.abc import Sequence

from meshfold.report.confidence import caveats
from meshfold.report.words import aligned, amount, duration, timing_rows
from meshfold.search.module import PlannedModule
from meshfold.search.result import PlannedLaunch, total_timing

_WIDEST_NAME = 44


def describe_layers(planned: PlannedModule) -> str:
    name, machine, launches = planned.module.name, planned.machine, planned.launches
    if not launches:
        return f"{name} computes nothing: its results are its inputs, or constants."
    total, arena, resident = total_timing(launches), planned.memory.arena, planned.memory.resident.nbytes
    rows = [("layer", "operators", "kernel", "axes", "time", "of bound", "bottleneck", "traffic")]
    rows += [_row(launch.labels, each) for launch, each in zip(planned.module.launches, launches, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    summary = [
        *timing_rows(total, machine),
        ("arena", f"{amount(arena.nbytes)}, for a peak of {amount(arena.peak)} alive"),
    ]
    if resident:
        summary.append(("scratchpad", f"{amount(resident)} of each holds tensors between launches"))
    lines = [
        f"{name} on {machine.name}: {len(launches)} launches of {len({id(x) for x in launches})} kernels",
        *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        "",
        *aligned([*summary, *caveats(launches)]),
    ]
    return "\n".join(lines)


def _row(labels: Sequence[str], launch: PlannedLaunch) -> tuple[str, str, str, str, str, str, str, str]:
    timing, first = launch.timing, labels[0]
    return (
        first if len(first) <= _WIDEST_NAME else f"...{first[3 - _WIDEST_NAME :]}",
        str(len(labels)),
        launch.plan.kernel,
        " ".join(f"{axis}={extent}" for axis, extent in launch.problem.extents.items() if extent > 1),
        duration(timing.seconds),
        f"{timing.bound_cycles / timing.cycles:.0%}",
        timing.bottleneck,
        amount(timing.dram_bytes),
    )
