"""One self-contained page that shows a compiled source."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from meshfold.errors import Error
from meshfold.ir import tile
from meshfold.report import charts, chip, words
from meshfold.report.causes import CAUSES
from meshfold.report.confidence import uncalibrated
from meshfold.report.html import fill
from meshfold.search.baselines import BASELINES
from meshfold.search.bound import lower_bound
from meshfold.search.launch import Launch, total_timing
from meshfold.search.placements import Boundary
from meshfold.search.search import time_plan
from meshfold.simulator.instances import Instances
from meshfold.simulator.timing.run import record_timing

_MOST_DETAILED = 8
_MOST_TIMELINES = 4


class Point(NamedTuple):
    label: str
    intensity: float
    rate: float


def render(name: str, launches: Sequence[Launch], labels: Sequence[str]) -> str:
    """The kernels that take the most time are shown in detail, and like launches only once."""
    kinds: dict[int, list[int]] = {}
    for number, launch in enumerate(launches):
        kinds.setdefault(id(launch.program), []).append(number)
    heaviest = sorted(kinds.values(), key=lambda numbers: -len(numbers) * launches[numbers[0]].timing.cycles)
    shown = heaviest[:_MOST_DETAILED]
    views = {number: place for place, numbers in enumerate(shown) for number in numbers}
    return fill(
        "plan.html",
        name=name,
        machine=launches[0].problem.machine if launches else None,
        total=total_timing(launches),
        layers=[(label, launch, views.get(n)) for n, (label, launch) in enumerate(zip(labels, launches, strict=True))],
        views=[_view(launches[numbers[0]], labels[numbers[0]], len(numbers), len(kinds) == 1) for numbers in shown],
        causes=CAUSES,
        columns=charts.COLUMNS,
    )


def _view(launch: Launch, label: str, count: int, with_baseline: bool) -> dict[str, Any]:
    problem, machine = launch.problem, launch.problem.machine
    heading, *lines = words.describe_plan(problem, launch.plan, launch.program).splitlines()
    remarks = list(words.notes(launch))
    if not machine.is_native and (unchecked := uncalibrated(launch)):
        remarks.append(f"not calibrated against silicon: {', '.join(unchecked)}")
    view: dict[str, Any] = {"label": label, "count": count, "launch": launch, "heading": heading, "remarks": remarks}
    view |= {
        "words": [
            (line[:13].strip(), line[13:].strip()) if line[13:14] == " " else line.split(None, 1) for line in lines
        ]
    }
    view |= {"runners_up": list(words.runners_up(launch, 8)), "drawings": [], "lanes": [], "memories": []}
    if not machine.is_native:
        for level in machine.staged:
            buffers = [buffer for buffer in launch.program.buffers.values() if buffer.level == level]
            view["memories"].append((machine.memory(level), buffers))
    if not machine.is_native and not launch.trace.events_in_full:
        recording = record_timing(launch.program, machine, problem.integers, _MOST_TIMELINES)
        view["drawings"] = [
            chip.draw(launch, recording, level) for level in problem.levels if machine.array(level).count > 1
        ]
        for (kind, number), spans in sorted(recording.spans.items(), key=lambda pair: pair[0][::-1]):
            level, _, engine = kind.partition(".")
            place = Instances(machine).label(level, number)
            view["lanes"].append(charts.lane(f"{place} {engine}", spans, max(launch.trace.cycles, 1)))
        remarks += [] if recording.is_complete else ["the timeline is cut off, as the run is long"]
    return view | {"roofline": _roofline(launch, with_baseline and not machine.is_native)}


def _roofline(launch: Launch, with_baseline: bool) -> dict[str, Any] | None:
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
    for baseline in ("ttnn", "naive") if with_baseline else ():
        with suppress(Error):
            trace = time_plan(problem, BASELINES[baseline](problem, Boundary())).trace
            points.append(point(f"{baseline} baseline", trace.dram_bytes, trace.cycles))
            break
    ridge = peak / bandwidth
    x = charts.Scale([ridge, *(each.intensity for each in points)], 52, 430, margin=3)
    y = charts.Scale([peak, x.low * bandwidth * math.sqrt(2), *(each.rate for each in points)], 220, 12, margin=1.6)
    return {"x": x, "y": y, "points": points, "roof": [(x.low, x.low * bandwidth), (ridge, peak), (x.high, peak)]}
