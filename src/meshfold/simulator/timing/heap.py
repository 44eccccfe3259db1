"""The events that are to come, for Numba: a heap by time, and then by the order in which they were scheduled."""

from meshfold.simulator.timing.compiling import compiled
from meshfold.simulator.timing.tables import (
    ACTOR,
    BYTES,
    EVENT_FIELDS,
    HOP,
    ISSUED,
    KIND,
    ORDER,
    QUEUED,
    SOURCE,
    TARGET,
    WHAT,
    State,
    Table,
)

_BITS = 2
"""Each node has four children. With half the depth of a binary heap, half as many rows are moved."""


@compiled
def _before(times: Table, events: Table, time: float, order: int, other: int) -> bool:
    return bool(time < times[other] or (time == times[other] and order < events[other, ORDER]))


@compiled
def schedule(
    s: State, time: float, what: int, engine: int, source: int, target: int, nbytes: int, hop: int, kind: int
) -> None:
    times, events, counters = s.times, s.events, s.counters
    at, order = counters[QUEUED], counters[ISSUED]
    counters[QUEUED] += 1
    counters[ISSUED] += 1
    while at > 0 and _before(times, events, time, order, (at - 1) >> _BITS):
        parent = (at - 1) >> _BITS
        times[at] = times[parent]
        for column in range(EVENT_FIELDS):
            events[at, column] = events[parent, column]
        at = parent
    times[at] = time
    event = events[at]
    event[WHAT], event[ACTOR], event[SOURCE], event[TARGET] = what, engine, source, target
    event[BYTES], event[HOP], event[KIND], event[ORDER] = nbytes, hop, kind, order


@compiled
def remove_first(s: State) -> None:
    times, events = s.times, s.events
    s.counters[QUEUED] -= 1
    last, at = s.counters[QUEUED], 0
    while True:
        best = last
        for child in range((at << _BITS) + 1, min((at + 1 << _BITS) + 1, last)):
            if _before(times, events, times[child], events[child, ORDER], best):
                best = child
        times[at] = times[best]
        for column in range(EVENT_FIELDS):
            events[at, column] = events[best, column]
        if best == last:
            return
        at = best
