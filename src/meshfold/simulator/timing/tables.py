"""The rows of the tables that the event loop runs on. Numba reads their fields by name."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np


class Op(IntEnum):
    """Instructions. Arithmetic comes first: register `a` becomes `b` and `c` combined."""

    ADD = 0
    MULTIPLY = 1
    DIVIDE = 2
    MODULO = 3
    SHIFT = 4
    MINIMUM = 5
    MAXIMUM = 6
    LESS = 7
    EQUAL = 8
    OR = 9
    JUMP_UNLESS = 10
    """To instruction `a`, if register `b` is 0."""
    BUSY = 11
    """For the ticks in register `b`, counted under the Cause `a`."""
    RESERVE = 12
    """This and the next three take the cursor `a` and the count in register `b`."""
    WAIT = 13
    PUSH = 14
    POP = 15
    ACQUIRE = 16
    SIGNAL = 17
    """This and the next four take row `a` of the transfers."""
    SEND = 18
    COLLECT = 19
    READ = 20
    """Its Kind is in register `b`."""
    WRITE = 21
    AWAIT = 22
    """For the Kind in register `b`."""
    END = 23
    LOOKUP = 24
    """Register `a` becomes the integer at the place in register `b`."""
    PACK = 25
    """The packer's thread gets the ticks in register `b`, of which those in `c` follow the latest arithmetic."""
    FENCE = 26
    """Waits for that thread."""


class Cause(IntEnum):
    """Where an engine's cycles go."""

    MATRIX = 0
    VECTOR = 1
    ISSUE = 2
    EMPTY_QUEUE = 3
    FULL_QUEUE = 4
    SEMAPHORE = 5
    TRANSFER = 6


class Kind(IntEnum):
    """Transfers that are awaited together."""

    READS = 0
    WRITES = 1
    SENDS = 2
    OTHER_READS = 3
    """Every other block's, where a mover has two in flight."""


def _rows(ints: str, floats: str = "", **arrays: tuple[type, int]) -> np.dtype[np.void]:
    fields = [(name, np.int64) for name in ints.split()] + [(name, np.float64) for name in floats.split()]
    return np.dtype([*fields, *((name, kind, (length,)) for name, (kind, length) in arrays.items())], align=True)


INSTRUCTION = _rows("op a b c")

TRANSFER = _rows(
    # Peers: the array they stand in, a lattice in it (x and y are registers), and what goes to them.
    "level x y columns rows x_step y_step semaphore nbytes "
    # Windows: registers for the matrix and the corners, then the tensor's pages and where they live.
    "matrix top bottom left right page_rows page_columns pages_down pitch tile_rows tile_columns "
    "piece_rows piece_columns first_bank banks banks_per_instance "
    # Whether each address is the last one plus a step, and so takes no working out.
    "steps_on",
    "element_bytes",
)

ENGINE = _rows(
    # Which it is, where it meets which network, and where its cursors and its instance's semaphores start.
    "level instance endpoint network cursors semaphores "
    # Its next instruction, and how far that has got if it is a transfer of many packets. It is 0 between transfers.
    "pc progress "
    # The Cause that blocks it, or -1; the Kind that it awaits; whether it has just multicast; its latest SPAN.
    "waiting awaited is_linked span",
    # A mover's cycles for each of these; then when it was blocked, ended, last computed, and will have packed all.
    "read_issue write_issue addressing sync blocked_at finished last_work packed",
    # By Kind, the packets on their way and when the last one arrived. By Cause, the cycles so far.
    pending=(np.int64, len(Kind)),
    landed=(np.float64, len(Kind)),
    spent=(np.float64, len(Cause)),
)

SPAN = _rows("engine cause", "start end")
"""A stretch of a recorded engine's time. The engine's `span` is its latest, or -1 if it is not recorded."""

CURSOR = _rows("engine place unpacked slots first_other others")
"""An engine's place at one end of a queue. `others` are the cursors at the opposite end.

It has pushed `unpacked` more slots, which count once the packer has filled them.
"""

LEVEL = _rows(
    "columns rows instances networks first_network router_columns router_rows "
    "first_column first_row gateway_x gateway_y"
)
"""The array in which a level's instances stand. Positions index the list of router coordinates."""

NETWORK = _rows(
    "wraps direction y_first packet_bytes header_bytes first_link",
    "rate hop entry multicast_setup acknowledge contention_loss reply_loss",
)

LINKS_PER_ROUTER = 4

ENDPOINT = _rows("level fabric x y port_in port_out requests is_bank", "rate latency access request")
"""A memory, as one network sees it: at a router of the `fabric`-th array of `level`'s instances."""

Table = Any

# An event is a time and these integers. ACTOR is an engine, and ORDER breaks ties. What the rest hold depends on WHAT:
#
#   WHAT        SOURCE             TARGET               BYTES           HOP        KIND
#   RESUME
#   PACKET      an endpoint        an endpoint          of the packet   the next   a Kind
#   MULTICAST   a transfer's row   the first receiver   of the packet              a Kind
#   SIGNAL      a semaphore
#   PACKED      a cursor                                slots pushed
EVENT_FIELDS = 8
WHAT, ACTOR, SOURCE, TARGET, BYTES, HOP, KIND, ORDER = range(EVENT_FIELDS)
RESUME, PACKET, SIGNAL, MULTICAST, PACKED = range(5)
# The counters of a run: events in the heap and ever, bytes to and from the home, spans, and walks of multicasts.
COUNTERS = QUEUED, ISSUED, BANK_BYTES, SPANS, WALKS = range(5)
BURST = 16
"""Packets that one event may ask for. It bounds how far one event can grow the heap."""


class State(NamedTuple):
    """Each is a contiguous array of one or two dimensions."""

    # The programs. Each engine has a row of registers, and `integers` are the tables that it may look up.
    code: Table
    transfers: Table
    engines: Table
    registers: Table
    integers: Table
    # Queues and semaphores. Each semaphore has its count, and the engine that last waited for it.
    cursors: Table
    cursor_lists: Table
    semaphores: Table
    semaphore_waiters: Table
    # The machine.
    levels: Table
    networks: Table
    positions: Table
    endpoints: Table
    # For each port, link and bank: when it is next free, and free for a multicast; the engine whose packet it last
    # carried; the walk that last passed it; and its busy cycles.
    free_at: Table
    reserved_until: Table
    last_user: Table
    last_walk: Table
    busy: Table
    # Room for one route: its ports and links, and the bytes a cycle of each.
    path: Table
    path_rates: Table
    # The heap of events.
    times: Table
    events: Table
    counters: Table
    spans: Table
