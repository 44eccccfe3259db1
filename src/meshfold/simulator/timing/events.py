"""The event loop, for Numba.

Engines run their instructions until they must wait. Transfers are cut into packets, which follow the
machine's routes and queue for each port, link and bank in the order in which they reach it. A packet cuts
through free links at once, and the latency of its hops is added when it arrives. A multicast takes its
whole tree together. Where paths are reserved first, it keeps other multicasts off that tree until its last packet.
"""

import numpy as np

from meshfold.simulator.ticks import TICKS
from meshfold.simulator.timing.compiling import compiled
from meshfold.simulator.timing.heap import remove_first, schedule
from meshfold.simulator.timing.routing import fill_branch, fill_route, network_of, nth_member, peer_offset
from meshfold.simulator.timing.tables import (
    ACTOR,
    BANK_BYTES,
    BURST,
    BYTES,
    HOP,
    KIND,
    MULTICAST,
    PACKED,
    PACKET,
    QUEUED,
    RESUME,
    SIGNAL,
    SOURCE,
    SPANS,
    TARGET,
    WALKS,
    WHAT,
    Cause,
    Kind,
    Op,
    State,
    Table,
)

_REQUEST = -1
"""The hop of a read that its memory has yet to take up."""
_BLOCKED = -1.0
"""In place of the time at which an engine is free: its multicast will resume it."""


@compiled
def _resume_at(s: State, time: float, engine: int) -> None:
    schedule(s, time, RESUME, engine, 0, 0, 0, 0, 0)


@compiled
def _spend(s: State, engine: int, cause: int, start: float, end: float) -> None:
    e = s.engines[engine]
    if end <= start:
        return
    e.spent[cause] += end - start
    if e.span < 0:
        return
    last = s.spans[e.span]
    if last.engine == engine and last.cause == cause and last.end >= start:
        last.end = end
    elif s.counters[SPANS] < len(s.spans):
        e.span = s.counters[SPANS]
        s.counters[SPANS] += 1
        span = s.spans[e.span]
        span.engine, span.cause, span.start, span.end = engine, cause, start, end


@compiled
def _finish(s: State, engine: int, kind: int, time: float) -> None:
    """One of an engine's packets is done with at `time`."""
    e = s.engines[engine]
    e.pending[kind] -= 1
    e.landed[kind] = max(e.landed[kind], time)
    if e.pending[kind] == 0 and e.waiting == Cause.TRANSFER.value and e.awaited == kind:
        _wake(s, engine, e.landed[kind])


@compiled
def _wake(s: State, engine: int, time: float) -> None:
    e = s.engines[engine]
    time = max(time, e.blocked_at)
    _spend(s, engine, e.waiting, e.blocked_at, time)
    e.waiting = -1
    _resume_at(s, time, engine)


@compiled
def _move_packet(s: State, now: float, engine: int, source: int, target: int, nbytes: int, hop: int, kind: int) -> None:
    """Takes a packet onward from `hop`. Past the first, its turn at the hop before has just come."""
    index, free_at, path = s.engines[engine].network, s.free_at, s.path
    start, end = s.endpoints[source, index], s.endpoints[target, index]
    if hop == _REQUEST and start.request > 0:
        turn = max(now, free_at[start.requests])
        free_at[start.requests] = turn + start.request
        if turn > now:
            schedule(s, turn, PACKET, engine, source, target, nbytes, 0, kind)
            return
    length, latency = fill_route(s, source, target, index)
    network = network_of(s, start.level, index)
    wire = nbytes + network.header_bytes
    is_posted = kind == Kind.WRITES.value or kind == Kind.SENDS.value
    slowest = 0.0
    for at in range(length):
        at_bank = (at == 0 and start.is_bank) or (at == length - 1 and end.is_bank)
        duration = (nbytes if at_bank else wire) / s.path_rates[at]
        duration += (start.access if at == 0 else end.access) if at_bank else 0.0
        slowest = max(slowest, duration)
        if at < hop:
            continue
        turn = max(now, free_at[path[at]])
        # A packet that queued behind another flow has backed up into the routers behind it.
        if turn > now and 0 < at < length - 1 and s.last_user[path[at]] != engine:
            duration *= 1 + (network.contention_loss if is_posted else network.reply_loss)
        free_at[path[at]], s.last_user[path[at]] = turn + duration, engine
        s.busy[path[at]] += duration
        if turn > now and at < length - 1:
            schedule(s, turn, PACKET, engine, source, target, nbytes, at + 1, kind)
            return
        now = turn
    arrival = now + slowest + latency
    if kind == Kind.WRITES.value:
        arrival += end.latency + fill_route(s, target, source, index)[1]
    # A signal follows a send down the same route, so the sender need not wait out the latency.
    _finish(s, engine, kind, now + slowest if kind == Kind.SENDS.value else arrival)


@compiled
def _move_multicast(s: State, now: float, engine: int, row: int, corner: int, nbytes: int, kind: int) -> None:
    """The tree is the union of the routes to the receivers. A collection runs it in reverse."""
    e, t = s.engines[engine], s.transfers[row]
    network = network_of(s, t.level, e.network)
    wire, acknowledging = nbytes + network.header_bytes, t.columns * t.rows * network.acknowledge
    turn, slowest, farthest = now, 0.0, 0.0
    for taking in (False, True):
        s.counters[WALKS] += 1
        for member in range(t.columns * t.rows):
            peer = nth_member(s, engine, t, corner, member)
            if peer == e.endpoint:
                continue
            length, latency = fill_branch(s, e.endpoint, peer, e.network, kind == Kind.SENDS.value)
            farthest = max(farthest, latency)
            for at in range(length):
                if not taking:
                    turn, slowest = max(turn, s.free_at[s.path[at]]), max(slowest, wire / s.path_rates[at])
                elif s.free_at[s.path[at]] <= turn:
                    s.free_at[s.path[at]] = turn + wire / s.path_rates[at]
                    s.busy[s.path[at]] += wire / s.path_rates[at]
    slowest += acknowledging
    e.progress += nbytes
    left = t.nbytes - e.progress
    if left > 0:
        schedule(s, turn + slowest, MULTICAST, engine, row, corner, min(left, network.packet_bytes), 0, kind)
    else:
        e.progress = 0
        _spend(s, engine, Cause.TRANSFER.value, e.blocked_at, turn + slowest)
        e.landed[kind] = max(e.landed[kind], turn + slowest + (0.0 if kind == Kind.SENDS.value else farthest))
        acknowledged = turn + slowest + farthest + fill_route(s, corner, e.endpoint, e.network)[1]
        e.landed[Kind.WRITES.value] = max(e.landed[Kind.WRITES.value], acknowledged)
        _resume_at(s, turn + slowest, engine)


@compiled
def _launch(s: State, time: float, engine: int, source: int, target: int, nbytes: int, kind: int) -> None:
    e = s.engines[engine]
    e.pending[kind] += 1
    schedule(s, time, PACKET, engine, source, target, nbytes, _REQUEST, kind)


@compiled
def _issue_window(s: State, now: float, engine: int, t: Table, kind: int) -> float:
    """Asks for the next packets of a window, a contiguous piece at a time. Returns when the engine is free again.

    `progress` counts the packets asked for so far, and is 0 once all have been.
    """
    e, r = s.engines[engine], s.registers[engine]
    top, bottom = r[t.top] // t.tile_rows * t.tile_rows, -(-r[t.bottom] // t.tile_rows) * t.tile_rows
    left, right = r[t.left] // t.tile_columns * t.tile_columns, -(-r[t.right] // t.tile_columns) * t.tile_columns
    if r[t.bottom] <= r[t.top] or r[t.right] <= r[t.left]:
        return now
    across = (right - 1) // t.piece_columns - left // t.piece_columns + 1
    pages = across * ((bottom - 1) // t.piece_rows - top // t.piece_rows + 1)
    packet_bytes = network_of(s, e.level, e.network).packet_bytes
    per_page = -(-int(np.ceil(t.piece_rows * t.piece_columns * t.element_bytes)) // packet_bytes)
    is_write = kind == Kind.WRITES.value
    first_bank = (
        t.first_bank + e.instance * s.levels[t.level].instances // s.levels[e.level].instances * t.banks_per_instance
    )
    for _ in range(BURST):
        page, packet = divmod(e.progress, per_page)
        row, column = top // t.piece_rows + page // across, left // t.piece_columns + page % across
        first_row, first_column = max(top, row * t.piece_rows), max(left, column * t.piece_columns)
        rows = min(bottom, (row + 1) * t.piece_rows) - first_row
        columns = min(right, (column + 1) * t.piece_columns) - first_column
        remaining = int(np.ceil(rows * columns * t.element_bytes)) - packet * packet_bytes
        row, column = first_row // t.page_rows, first_column // t.page_columns
        bank = first_bank + ((r[t.matrix] * t.pages_down + row) * t.pitch + column) % t.banks
        nbytes = min(remaining, packet_bytes)
        now += e.write_issue if is_write else e.read_issue
        now += e.addressing if packet == 0 and t.banks > 1 and not t.steps_on else 0.0
        if s.endpoints[bank, e.network].is_bank and not t.banks_per_instance:
            s.counters[BANK_BYTES] += nbytes
        if not is_write:
            asked = now + fill_route(s, e.endpoint, bank, e.network)[1] + s.endpoints[bank, e.network].latency
            _launch(s, asked, engine, bank, e.endpoint, nbytes, kind)
        else:
            _launch(s, now, engine, e.endpoint, bank, nbytes, kind)
        e.progress = e.progress + 1 if remaining > packet_bytes else (page + 1) * per_page
        if e.progress == pages * per_page:
            e.progress = 0
            break
    return now


@compiled
def _reserve_tree(s: State, now: float, engine: int, t: Table, corner: int) -> float:
    """A path is reserved to the farthest receiver and back, once no other multicast has it. Returns that time."""
    e, network = s.engines[engine], network_of(s, t.level, s.engines[engine].network)
    packets = -(-t.nbytes // network.packet_bytes)
    sending = t.nbytes / network.rate + packets * (
        network.header_bytes / network.rate + t.columns * t.rows * network.acknowledge
    )
    farthest = 0.0
    for taking in (False, True):
        s.counters[WALKS] += 1
        for member in range(t.columns * t.rows):
            peer = nth_member(s, engine, t, corner, member)
            length, latency = (0, 0.0) if peer == e.endpoint else fill_branch(s, e.endpoint, peer, e.network, True)
            farthest = max(farthest, latency - network.entry)
            for at in range(length):
                if taking:
                    s.reserved_until[s.path[at]] = now + sending
                else:
                    now = max(now, s.reserved_until[s.path[at]])
        now += 0.0 if taking else network.multicast_setup + 2 * farthest
    return now


@compiled
def _to_peers(s: State, now: float, engine: int, op: int, row: int) -> float:
    """Starts a signal, a send or a collection. Returns when the engine is free, or `_BLOCKED`."""
    e, t = s.engines[engine], s.transfers[row]
    network, corner = network_of(s, t.level, e.network), e.endpoint + peer_offset(s, engine, t, 0, 0)
    many = t.columns * t.rows > 1
    # A send's later packets are linked to its first, and so is the signal that follows it.
    if many and network.multicast_setup > 0 and not (e.is_linked and op == Op.SIGNAL.value):
        asked, now = now, _reserve_tree(s, now, engine, t, corner)
        _spend(s, engine, Cause.TRANSFER.value, asked, now if op == Op.SEND.value else asked)
    e.is_linked = many and op == Op.SEND.value
    if op == Op.SIGNAL.value:
        now += e.write_issue
        for member in range(t.columns * t.rows):
            offset = peer_offset(s, engine, t, member % t.columns, member // t.columns)
            if offset != 0:
                arrival = now + fill_route(s, e.endpoint, e.endpoint + offset, e.network)[1]
                semaphore = e.semaphores + offset * s.semaphores.shape[1] + t.semaphore
                schedule(s, arrival, SIGNAL, engine, semaphore, 0, 0, 0, 0)
        return float(now)
    kind = Kind.SENDS.value if op == Op.SEND.value else Kind.READS.value
    if many:
        e.blocked_at = now
        start = now + e.write_issue
        schedule(s, start, MULTICAST, engine, row, corner, min(t.nbytes, network.packet_bytes), 0, kind)
        return _BLOCKED
    for _ in range(BURST):
        now += e.write_issue
        _launch(s, now, engine, e.endpoint, corner, min(t.nbytes - e.progress, network.packet_bytes), kind)
        e.progress += network.packet_bytes
        if e.progress >= t.nbytes:
            e.progress = 0
            break
    return now


@compiled
def _arithmetic(op: int, b: int, c: int) -> int:
    if op == Op.ADD.value:
        return b + c
    if op == Op.MULTIPLY.value:
        return b * c
    if op == Op.LESS.value:
        return int(b < c)
    if op == Op.EQUAL.value:
        return int(b == c)
    if op == Op.MINIMUM.value:
        return min(b, c)
    if op == Op.MAXIMUM.value:
        return max(b, c)
    # Expressions are hoisted out of branches, so a divisor may be 0 where the result is never used.
    if op == Op.DIVIDE.value:
        return b // c if c else 0
    if op == Op.MODULO.value:
        return b % c if c else 0
    return b << c if op == Op.SHIFT.value else b | c


@compiled
def _use_queue(s: State, now: float, engine: int, op: int, cursor: Table, count: int) -> int:
    """Returns the Cause if the engine must wait, and -1 if not."""
    claiming, slowest = op == Op.RESERVE.value or op == Op.WAIT.value, 1 << 62
    if not claiming:
        cursor.place += count
    for at in range(cursor.first_other, cursor.first_other + cursor.others):
        other = s.cursors[s.cursor_lists[at]]
        slowest = min(slowest, other.place)
        cause = Cause.EMPTY_QUEUE.value if op == Op.PUSH.value else Cause.FULL_QUEUE.value
        if not claiming and s.engines[other.engine].waiting == cause:
            _wake(s, other.engine, now)
    if op == Op.RESERVE.value and cursor.place + cursor.unpacked + count - slowest > cursor.slots:
        return Cause.FULL_QUEUE.value
    return Cause.EMPTY_QUEUE.value if op == Op.WAIT.value and slowest - cursor.place < count else -1


@compiled
def _wait_for_packer(s: State, engine: int, time: float, until: float) -> float:
    _spend(s, engine, Cause.VECTOR.value, time, until)
    return max(time, until)


@compiled
def _run_engine(s: State, now: float, engine: int) -> None:
    """Runs until the engine blocks, or has spent time and must let the others catch up."""
    e, r, code, time = s.engines[engine], s.registers[engine], s.code, now
    while True:
        i = code[e.pc]
        if i.op < Op.JUMP_UNLESS.value:
            r[i.a] = _arithmetic(i.op, r[i.b], r[i.c])
        elif i.op == Op.JUMP_UNLESS.value:
            e.pc += 0 if r[i.b] else i.a - 1
        elif i.op == Op.BUSY.value:
            _spend(s, engine, i.a, time, time + r[i.b] / TICKS)
            time += r[i.b] / TICKS
            e.last_work = time if r[i.b] else e.last_work
        elif i.op == Op.LOOKUP.value:
            r[i.a] = s.integers[r[i.b]]
        elif i.op == Op.PACK.value:
            tail = r[i.c] / TICKS
            e.packed = max(time + tail, e.packed + r[i.b] / TICKS)
            # The registers have two halves, so the arithmetic is at most two rounds ahead.
            time = _wait_for_packer(s, engine, time, e.packed - 2 * tail) if tail else time
        elif i.op == Op.FENCE.value:
            time = _wait_for_packer(s, engine, time, e.packed)
        elif time > now:
            _resume_at(s, time, engine)
            return
        elif i.op == Op.END.value:
            e.finished = max(now, e.packed)
            return
        else:
            blocked = -1
            if i.op == Op.PUSH.value and e.packed > now:
                s.cursors[e.cursors + i.a].unpacked += r[i.b]
                schedule(s, e.packed, PACKED, engine, e.cursors + i.a, 0, r[i.b], 0, 0)
            elif i.op <= Op.POP.value:
                blocked = _use_queue(s, now, engine, i.op, s.cursors[e.cursors + i.a], r[i.b])
            elif i.op == Op.ACQUIRE.value:
                owner, number = divmod(e.semaphores + i.a, s.semaphores.shape[1])
                if s.semaphores[owner, number] < r[i.b]:
                    blocked, s.semaphore_waiters[owner, number] = Cause.SEMAPHORE.value, engine
                else:
                    s.semaphores[owner, number] -= r[i.b]
                    time += e.sync
            elif i.op == Op.AWAIT.value:
                e.awaited = r[i.b]
                if e.pending[e.awaited]:
                    blocked = Cause.TRANSFER.value
                else:
                    _spend(s, engine, Cause.TRANSFER.value, now, e.landed[e.awaited])
                    time = max(time, e.landed[e.awaited])
            elif i.op >= Op.READ.value:
                kind = r[i.b] if i.op == Op.READ.value else Kind.WRITES.value
                time = _issue_window(s, now, engine, s.transfers[i.a], kind)
            else:
                time = _to_peers(s, now, engine, i.op, i.a)
            if blocked >= 0:
                e.waiting, e.blocked_at = blocked, now
                return
            if time == _BLOCKED:
                e.pc += 1
                return
            if i.op != Op.AWAIT.value:
                _spend(s, engine, Cause.ISSUE.value, now, time)
            if e.progress:
                _resume_at(s, time, engine)
                return
        e.pc += 1


@compiled
def advance(s: State, most_events: int, headroom: int) -> None:
    """Handles events until none is left, `most_events` are done, or the heap has less than `headroom`."""
    for _ in range(most_events):
        if not 0 < s.counters[QUEUED] <= len(s.times) - headroom:
            return
        now, event = s.times[0], s.events[0]
        what, engine, source, target = event[WHAT], event[ACTOR], event[SOURCE], event[TARGET]
        nbytes, hop, kind = event[BYTES], event[HOP], event[KIND]
        remove_first(s)
        if what == RESUME:
            _run_engine(s, now, engine)
        elif what == PACKET:
            _move_packet(s, now, engine, source, target, nbytes, hop, kind)
        elif what == MULTICAST:
            _move_multicast(s, now, engine, source, target, nbytes, kind)
        elif what == PACKED:
            s.cursors[source].unpacked -= nbytes
            _use_queue(s, now, engine, Op.PUSH.value, s.cursors[source], nbytes)
        else:
            owner, number = divmod(source, s.semaphores.shape[1])
            s.semaphores[owner, number] += 1
            waiter = s.semaphore_waiters[owner, number]
            if waiter >= 0 and s.engines[waiter].waiting == Cause.SEMAPHORE.value:
                _wake(s, waiter, now)
