"""Timelines in the Chrome trace event format, which Perfetto opens: a process for each instance, a thread an engine."""

import json
from collections.abc import Sequence
from typing import Any

from meshfold.errors import Error
from meshfold.report.causes import CAUSES
from meshfold.search.module import PlannedModule
from meshfold.simulator.instances import Instances
from meshfold.simulator.timing.run import MOST_SPANS, record_timing

_MOST_INSTANCES = 64


def trace_json(planned: PlannedModule, labels: Sequence[str]) -> str:
    """Launches follow each other. The more there are, the fewer instances are shown."""
    events: list[dict[str, Any]] = [_name("process_name", 1, 0, "launches")]
    processes: dict[str, int] = {"launches": 1}
    threads: dict[tuple[str, int], int] = {}
    launches, is_complete = planned.launches, True

    def after_collectives(number: int, start: int) -> int:
        for each in planned.module.collectives_after.get(number, ()):
            end = start + round(planned.cycles_of(each) / planned.machine.header.clock_ghz)
            events.append(_slice(each.kind, 1, 1, start, end))
            start = end
        return start

    start = after_collectives(-1, 0)
    for place_in_order, (launch, label) in enumerate(zip(launches, labels, strict=True)):
        machine = launch.problem.machine
        if machine.is_native:
            raise Error(f"{machine.name} is timed as a whole, so it has no timeline. Use a profiler, or --report.")
        if launch.trace.events_in_full:
            raise Error(f"{label} is too long to simulate in full, so it has no timeline. Use smaller tensors.")
        recording = record_timing(
            launch.program, machine, launch.problem.integers, max(_MOST_INSTANCES // len(launches), 1)
        )
        scale, is_complete = 1 / machine.header.clock_ghz, is_complete and recording.is_complete
        end = start + round(launch.timing.cycles * scale)
        events.append(_slice(label, 1, 1, start, end))
        for (kind, number), spans in recording.spans.items():
            level, _, engine = kind.partition(".")
            if (place := Instances(machine).label(level, number)) not in processes:
                events.append(_name("process_name", processes.setdefault(place, len(processes) + 1), 0, place))
            if (kind, number) not in threads:
                threads[kind, number] = len(threads) + 1_000_000
                events.append(_name("thread_name", processes[place], threads[kind, number], engine))
            for _, cause, *ends in spans.tolist():
                first, last = (start + round(each * scale) for each in ends)
                if last > first:
                    events.append(_slice(CAUSES[cause].name, processes[place], threads[kind, number], first, last))
        start = after_collectives(place_in_order, end)
    remark = "simulated" + ("" if is_complete else f"; each launch is cut off after {MOST_SPANS:,} slices")
    if any(launch.together for launch in launches):
        remark += "; launches that start together are shown in turn"
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": {"method": remark}})


def _name(kind: str, process: int, thread: int, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": process, "tid": thread, "args": {"name": name}}


def _slice(name: str, process: int, thread: int, start: int, end: int) -> dict[str, Any]:
    """From whole nanoseconds, so that neighbours never overlap by a rounding. The format counts microseconds."""
    return {"name": name, "ph": "X", "pid": process, "tid": thread, "ts": start / 1000, "dur": (end - start) / 1000}
