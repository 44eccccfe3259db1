"""A model's launches as a table, in which equal layers stand once."""

from collections.abc import Iterator, Sequence

from meshfold.ir.module import Launch
from meshfold.ir.text import text_of
from meshfold.report.confidence import caveats
from meshfold.report.mesh import mesh_rows, unnumbered
from meshfold.report.words import Row, aligned, amount, duration, timing_rows
from meshfold.search.module import Choice, PlannedModule
from meshfold.search.result import PlannedLaunch

_WIDEST_NAME = 44


def describe_layers(planned: PlannedModule) -> str:
    name, machine, launches = planned.module.name, planned.machine, planned.launches
    if not launches:
        return f"{name} computes nothing: its results are its inputs, or constants."
    total, arena, resident = planned.timing, planned.memory.arena, planned.memory.resident.nbytes
    alike: dict[object, list[tuple[Launch, PlannedLaunch]]] = {}
    for launch, each in zip(planned.module.launches, launches, strict=True):
        key = unnumbered(launch.labels[0]), text_of(launch.kernel), each.timing.cycles
        alike.setdefault(key, []).append((launch, each))
    rows: list[tuple[str, ...]] = [
        ("layer", "count", "operators", "kernel", "axes", "time", "share", "of bound", "bottleneck", "traffic")
    ]
    rows += [_row(group[0][0].labels, group[0][1], len(group), total.seconds) for group in alike.values()]
    names = {id(each): row[0] for row, group in zip(rows[1:], alike.values(), strict=True) for _, each in group}
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    summary = [
        *timing_rows(total, machine),
        ("arena", f"{amount(arena.nbytes)}, for a peak of {amount(arena.peak)} alive"),
    ]
    if not planned.module.launches[0].entry:
        summary += describe_choices(planned.choices)
    if resident and machine.holder:
        memory = machine.memory(machine.holder).name
        summary.append(("scratchpad", f"{amount(resident)} of each {memory} holds tensors between launches"))
    if (parts := launches[0].plan.parts) > 1:
        summary.append(("batch", f"in {parts} parts, one after another"))
    if guests := sum(bool(each.plan.beside) for each in launches):
        summary.append(("together", f"{guests} launches start with earlier ones. The table has each one's time alone"))
    lines = [
        f"{name} on {machine.name}: {len(launches)} launches of {len({id(x) for x in launches})} kernels",
        *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        "",
        *aligned([*summary, *mesh_rows(planned), *caveats(launches, total.collective_cycles, names)]),
    ]
    return "\n".join(lines)


def describe_choices(choices: Sequence[Choice]) -> Iterator[Row]:
    for number, (tensors, chosen, error, saved) in enumerate(choices):
        subject = (
            f"{tensors} as {chosen}" if chosen else "together" if number else "nothing is both faster and close enough"
        )
        yield "" if number else "storage", f"{subject}: error {error:.2g} (measured), saves {duration(saved)}"


def _row(labels: Sequence[str], launch: PlannedLaunch, count: int, all_seconds: float) -> tuple[str, ...]:
    """Its time and its traffic are one launch's, and its share is that of all `count`."""
    timing, first = launch.timing, unnumbered(labels[0]) if count > 1 else labels[0]
    return (
        first if len(first) <= _WIDEST_NAME else f"...{first[3 - _WIDEST_NAME :]}",
        str(count),
        str(len(labels)),
        f"{launch.plan.kernel} on {launch.plan.kind}" if launch.plan.kind else launch.plan.kernel,
        " ".join(f"{axis}={extent}" for axis, extent in launch.problem.extents.items() if extent > 1),
        duration(timing.seconds),
        f"{count * timing.seconds / all_seconds:.1%}",
        f"{timing.bound_cycles / timing.cycles:.0%}",
        timing.bottleneck,
        amount(timing.dram_bytes),
    )
