"""One self-contained page that shows a compiled source."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from meshfold.errors import Error
from meshfold.ir import tile
from meshfold.ir.flow import overlays
from meshfold.machine.mesh import Mesh
from meshfold.report import charts, chip, words
from meshfold.report.causes import CAUSES
from meshfold.report.confidence import caveats
from meshfold.report.html import fill
from meshfold.report.mesh import exchanges, placed_tensors
from meshfold.search.baselines import BASELINES
from meshfold.search.bound import lower_bound
from meshfold.search.module import PlannedModule
from meshfold.search.placements import Boundary
from meshfold.search.result import PlannedLaunch
from meshfold.search.search import time_plan
from meshfold.simulator.instances import Instances
from meshfold.simulator.timing.run import Recording, record_timing
from meshfold.simulator.timing.tables import Cause

_MOST_DETAILED = 8
_MOST_TIMELINES = 4
_MOST_RUNNERS_UP = 8


class Point(NamedTuple):
    label: str
    intensity: float
    rate: float


def render(planned: PlannedModule, labels: Sequence[str]) -> str:
    """The kernels that take the most time are shown in detail, and like launches only once."""
    launches, kinds = planned.launches, dict[int, list[int]]()
    for number, launch in enumerate(launches):
        kinds.setdefault(id(launch.program), []).append(number)
    heaviest = sorted(kinds.values(), key=lambda numbers: -len(numbers) * launches[numbers[0]].timing.cycles)
    shown = heaviest[:_MOST_DETAILED]
    views = {number: place for place, numbers in enumerate(shown) for number in numbers}
    return fill(
        "plan.html",
        name=planned.module.name,
        mesh=planned.on_mesh and planned.on_mesh.mesh,
        placed=placed_tensors(planned) if planned.on_mesh else [],
        exchanges=exchanges(planned) if planned.on_mesh else [],
        machine=launches[0].problem.machine if launches else None,
        total=planned.timing,
        layers=[(label, launch, views.get(n)) for n, (label, launch) in enumerate(zip(labels, launches, strict=True))],
        views=[_view(launches[numbers[0]], labels[numbers[0]], len(numbers), len(kinds) == 1) for numbers in shown],
        causes={cause.name.lower(): CAUSES[cause] for cause in Cause},
        bottleneck=words.bottleneck(max(launches, key=lambda launch: launch.timing.cycles)) if launches else "",
        columns=charts.COLUMNS,
    )


def _view(launch: PlannedLaunch, label: str, count: int, with_baseline: bool) -> dict[str, Any]:
    problem, machine = launch.problem, launch.problem.machine
    simulated = () if machine.is_native else machine.staged
    recorded = simulated and not launch.trace.events_in_full
    recording = record_timing(launch.program, machine, problem.integers, _MOST_TIMELINES) if recorded else None
    arrays = [level for level in problem.levels if machine.array(level).count > 1]
    places = overlays(launch.program.buffers.values()).values()
    buffers = [max(place, key=lambda buffer: buffer.nbytes) for place in places]
    return {
        "label": label,
        "count": count,
        "launch": launch,
        "tensors": words.describe_tensors(problem),
        "words": [*words.plan_rows(problem, launch.plan, launch.program), *caveats([launch])],
        "runners_up": words.runners_up(launch)[:_MOST_RUNNERS_UP],
        "memories": [(machine.memory(level), [x for x in buffers if x.level == level]) for level in simulated],
        "drawings": [chip.draw(launch, recording, level) for level in arrays] if recording else [],
        "timelines": _timelines(launch, recording) if recording else {},
        "is_cut_off": recording and not recording.is_complete,
        "roofline": _roofline(launch, with_baseline and not machine.is_native),
    }


def _timelines(launch: PlannedLaunch, recording: Recording) -> dict[str, list[charts.Lane]]:
    """By instance, the outer levels' first."""
    machine, found = launch.problem.machine, dict[str, list[charts.Lane]]()
    for kind, number in sorted(recording.spans, key=lambda key: (machine.depth(key[0].partition(".")[0]), key[1])):
        level, _, engine = kind.partition(".")
        lane = charts.lane(engine, recording.spans[kind, number], max(launch.trace.cycles, 1))
        found.setdefault(Instances(machine).label(level, number), []).append(lane)
    return found


def _roofline(launch: PlannedLaunch, with_baseline: bool) -> dict[str, Any] | None:
    """The work is that of the products, so a kernel that has none has no roofline."""
    problem, machine = launch.problem, launch.problem.machine
    bound, dot = lower_bound(problem, launch.plan.tensors), next(tile.find(problem.kernel, tile.DotOp), None)
    if not dot or not bound.dram_bytes or not bound.matrix_cycles:
        return None
    hertz, operations = machine.header.clock_ghz * 1e9, 2 * bound.products
    peak, bandwidth = operations / bound.matrix_cycles * hertz, machine.peak_bandwidth * hertz

    def point(label: str, nbytes: float, cycles: float) -> Point:
        return Point(label, operations / max(nbytes, 1), operations / cycles * hertz)

    points = [
        point("bound", bound.dram_bytes, bound.cycles),
        point("this plan", launch.timing.dram_bytes, launch.timing.cycles),
    ]
    # A baseline may take many times the plan's own events, and on several chips that is minutes.
    for baseline in ("ttnn", "naive") if with_baseline and not Mesh.of(machine) else ():
        with suppress(Error):  # It may have no rule for this kernel, or not fit.
            trace = time_plan(problem, BASELINES[baseline](problem, Boundary())).trace
            points.append(point(f"{baseline} baseline", trace.dram_bytes, trace.cycles))
            break
    ridge = peak / bandwidth
    x = charts.Scale([ridge, *(each.intensity for each in points)], 66, 430, margin=3)
    y = charts.Scale([peak, x.low * bandwidth * math.sqrt(2), *(each.rate for each in points)], 220, 12, margin=1.6)
    return {"x": x, "y": y, "points": points, "roof": [(x.low, x.low * bandwidth), (ridge, peak), (x.high, peak)]}
