"""A row of transfers as a Program: `count` transfers of `bytes` each, then a barrier."""

import math
import re
from typing import NamedTuple

from meshfold.calibration.replay import Replay, Run, machine_with, part_of
from meshfold.calibration.rows import Row, Unrebuildable
from meshfold.dtypes import i8
from meshfold.ir import flow
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, expr, var
from meshfold.ir.flow import Buffer, Engine, Extent, Peers, PlacedTensor, Slot
from meshfold.machine.machine import COMPUTE, Machine
from meshfold.machine.schema import Position
from meshfold.simulator.timing.run import Trace

MAX_COUNT = 1 << 14
MAX_BYTES = 1 << 27
"""Of one core's transfers together. Every packet is simulated."""
_PATTERN = re.compile(r"(all_|one_)?((read|write)_(interleaved|bank|core)|multicast_(row|column|square))")


class _Transfers(NamedTuple):
    """What a core does. If only one takes part, it is the one at `place`."""

    body: list[flow.Statement]
    data: PlacedTensor
    place: Position


def label(row: Row) -> str:
    pattern = row.word("pattern")
    what = "multicasts" if "multicast" in pattern else "reads and writes"
    return f"{what}, {'all cores' if pattern.startswith('all') else 'one core'}"


def replay(row: Row, target: str) -> Replay:
    if not _PATTERN.fullmatch(pattern := row.word("pattern")):
        raise Unrebuildable(f"{row}: meshfold has no replay of the pattern '{row['pattern']}'.")
    size, count, network = row.count("bytes"), row.count("count"), int(row.holds("noc"))
    if count > MAX_COUNT or size * count > MAX_BYTES:
        limit = f"{MAX_COUNT:,} transfers, and {MAX_BYTES:,} bytes in all"
        raise Unrebuildable(f"{row}: it has {count:,} transfers of {size:,} bytes. The limit is {limit}.")

    # It was timed within its kernel.
    setup = {"core.datapath.tile": (1, 1), "start_cycles": 0, **part_of(target, row)}
    _require_array(row, machine_with(target, {}), network)
    machine, block_bytes = machine_with(target, setup), size
    if "multicast" not in pattern:
        transfers = _reads_or_writes(row, machine, size, count)
    elif row.holds("linked"):  # They are the packets of one send.
        packet = min(size, machine.network("core", 0).packet_bytes)
        setup |= {f"chip.networks.{name}.packet_bytes": packet for name in machine.levels["chip"].networks}
        transfers, block_bytes = _multicasts(row, machine, size, count, sends=1), size * count
    else:
        transfers = _multicasts(row, machine, size, count, sends=count)

    x, y = transfers.place
    active = TRUE if pattern.startswith("all") else var("core.x").equals(x) & var("core.y").equals(y)
    mover = list(machine.core.movers)[network]
    program = flow.Program(
        pattern,
        flow.Options(),
        [
            flow.TensorOp(transfers.data),
            flow.BufferOp(Buffer("block", ("i", "j"), i8, level="core", shape=(1, block_bytes))),
            flow.EngineOp(Engine("core", mover, active, expr(network)), transfers.body),
            flow.EngineOp(Engine("core", COMPUTE, active), []),
        ],
    )
    if pattern.startswith("all_multicast"):
        return Replay([Run(program)], setup, _mean_time)
    return Replay([Run(program)], setup)


def _require_array(row: Row, machine: Machine, network: int) -> None:
    if machine.names != ("chip", "core") or machine.kinds:
        raise Unrebuildable(
            f"{row}: it is for the levels chip and core, with cores of one kind, unlike {machine.name}."
        )
    if network >= len(machine.core.movers):
        raise Unrebuildable(f"{row}: it is for a second mover, which {machine.name}'s cores do not have.")


def _require_core(row: Row, machine: Machine, place: Position) -> None:
    columns, rows = machine.array("core").shape
    if place[0] >= columns or place[1] >= rows:
        raise Unrebuildable(f"{row}: it needs a core at {place}, and {machine.name} has {columns}x{rows}.")


def _interleaved(machine: Machine, size: int, count: int) -> PlacedTensor:
    """A page for each transfer, from wherever a core starts."""
    return PlacedTensor("data", (count + machine.instances("core"), size), i8, "chip", (1, size), 1)


def _reads_or_writes(row: Row, machine: Machine, size: int, count: int) -> _Transfers:
    pattern, cores, (columns, _) = row.word("pattern"), machine.instances("core"), machine.array("core").shape
    # Each core starts at another page.
    own = var("core.x") + var("core.y") * columns if pattern.startswith("all") else expr(0)
    first_row, first_column, place = own, expr(0), (0, 0)
    if pattern.endswith("bank"):
        # A pitch of all the banks keeps a core on its first page's bank.
        data = PlacedTensor("data", (count, size * cores), i8, "chip", (1, size), machine.banks("chip") * cores)
        first_row, first_column = expr(0), own * size
    elif pattern.endswith("core"):
        # The data is on core (0, 0), so a core that talks to it stands beside it, in line or not.
        data = PlacedTensor("data", (count, size), i8, "core", (1, size), cores)
        place = (0, 1) if row.holds("same_axis") else (1, 1)
        _require_core(row, machine, place)
    else:
        data = _interleaved(machine, size, count)
    block, access = Slot("block"), Access("data", (var("i"), var("j")))
    span = (Extent("i", first_row, expr(count)), Extent("j", first_column, expr(size)))
    if "read" in pattern:
        return _Transfers([flow.ReadOp(block, access, span), flow.AwaitOp("reads")], data, place)
    return _Transfers([flow.WriteOp(block, access, span), flow.AwaitOp("writes")], data, place)


def _multicasts(row: Row, machine: Machine, size: int, count: int, sends: int) -> _Transfers:
    if machine.network("core", int(row.holds("noc"))).multicast == "none":
        raise Unrebuildable(f"{row}: it is of multicasts, which {machine.name} does not have.")
    peers, (columns, _) = _receivers(row), machine.array("core").shape
    _require_core(row, machine, (peers.columns - 1, peers.rows - 1))
    if row.holds("loopback") or row.word("pattern").startswith("all"):
        sender = (0, 0)
    else:  # The table does not say where a sender outside the group stands. We put it just past the group.
        sender = (peers.columns, 0) if peers.columns < columns else (0, peers.rows)
        _require_core(row, machine, sender)
    send = flow.SendOp(Slot("block"), Slot("block"), peers)
    body: list[flow.Statement] = [flow.ForOp("i", sends, [send]), flow.AwaitOp("writes")]
    return _Transfers(body, _interleaved(machine, size, count), sender)


def _receivers(row: Row) -> Peers:
    pattern, receivers = row.word("pattern"), row.count("receivers")
    is_of_all = pattern.startswith("all")
    if pattern.endswith("row"):
        return Peers("core", expr(0), var("core.y") if is_of_all else expr(0), receivers, 1)
    if pattern.endswith("column"):
        return Peers("core", var("core.x") if is_of_all else expr(0), expr(0), 1, receivers)
    if (side := math.isqrt(receivers)) ** 2 != receivers:
        raise row.refusal("receivers", "Give a square number, or another pattern.")
    return Peers("core", expr(0), expr(0), side, side)


def _mean_time(trace: Trace) -> float:
    """Of the cores. The published times of multicasts from all are less than a receiver's port needs for the last."""
    return max(sum(causes.values()) for causes in trace.spent.values())
