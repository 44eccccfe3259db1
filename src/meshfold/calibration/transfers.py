"""A row of transfers as a Program: `count` transfers of `bytes` each, then a barrier."""

import math

from meshfold.calibration.replay import Replay, Run, machine_with, part_of
from meshfold.calibration.rows import Row
from meshfold.dtypes import i8
from meshfold.ir import flow
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, expr, var
from meshfold.ir.flow import Buffer, Engine, Extent, Peers, PlacedTensor, Slot
from meshfold.machine.machine import COMPUTE
from meshfold.simulator.timing.run import Trace


def replay(row: Row, target: str) -> Replay:
    pattern, size, count = row["pattern"], row.count("bytes"), row.count("count")
    # It was timed within its kernel.
    setup = {"core.datapath.tile": (1, 1), "start_cycles": 0, **part_of(target, row)}
    machine, nbytes = machine_with(target, setup), size
    columns, rows = machine.array("core").shape
    home = PlacedTensor("data", (count + columns * rows, size), i8, "chip", (1, size), 1)
    if "multicast" in pattern:
        peers = _receivers(row)
        send = flow.SendOp(Slot("block"), Slot("block"), peers)
        body: list[flow.Statement] = [
            flow.ForOp("i", 1 if row.holds("linked") else count, [send]),
            flow.AwaitOp("writes"),
        ]
        # The table does not say where a sender outside the group stands. We put it just past the group.
        past_group = (peers.columns, 0) if peers.columns < columns else (0, peers.rows)
        x, y = (0, 0) if row.holds("loopback") else past_group
        if row.holds("linked"):
            # Linked transfers are the packets of one send.
            packet = min(size, machine.network("core", 0).packet_bytes)
            setup |= {f"chip.networks.{name}.packet_bytes": packet for name in machine.levels["chip"].networks}
            nbytes *= count
    else:
        if pattern.endswith("bank"):
            home = PlacedTensor(
                "data", (count, size * columns * rows), i8, "chip", (1, size), machine.banks("chip") * columns * rows
            )
        elif pattern.endswith("core"):
            home = PlacedTensor("data", (count, size), i8, "core", (1, size), columns * rows)
        own = var("core.x") + var("core.y") * columns if pattern.startswith("all") else expr(0)
        # Each core starts at another page. A pitch of all the banks keeps it on that page's bank.
        row_and_column = (expr(0), own * size) if pattern.endswith("bank") else (own, expr(0))
        kind = flow.ReadOp if "read" in pattern else flow.WriteOp
        span = (Extent("i", row_and_column[0], expr(count)), Extent("j", row_and_column[1], expr(size)))
        transfer = kind(Slot("block"), Access("data", (var("i"), var("j"))), span)
        body = [transfer, flow.AwaitOp("reads" if "read" in pattern else "writes")]
        # The data is on core (0, 0), so a core that talks to it stands beside it, in line or not.
        x, y = 0, 0
        if pattern.endswith("core"):
            x, y = (0, 1) if row.holds("same_axis") else (1, 1)
    active = TRUE if pattern.startswith("all") else var("core.x").equals(x) & var("core.y").equals(y)
    network = int(row.holds("noc"))
    program = flow.Program(
        pattern,
        flow.Options(),
        [
            flow.TensorOp(home),
            flow.BufferOp(Buffer("block", ("i", "j"), i8, level="core", shape=(1, nbytes))),
            flow.EngineOp(Engine("core", list(machine.core.movers)[network], active, expr(network)), body),
            flow.EngineOp(Engine("core", COMPUTE, active), []),
        ],
    )
    return Replay(
        [Run(program)], setup, _mean_time if pattern.startswith("all_multicast") else lambda trace: trace.cycles
    )


def _mean_time(trace: Trace) -> float:
    """Of the cores. The published times of multicasts from all are less than a receiver's port needs for the last."""
    return max(sum(causes.values()) for causes in trace.spent.values())


def _receivers(row: Row) -> Peers:
    receivers = row.count("receivers")
    if row["pattern"] == "all_multicast_row":
        return Peers("core", expr(0), var("core.y"), receivers, 1)
    if row["pattern"] == "all_multicast_column":
        return Peers("core", var("core.x"), expr(0), 1, receivers)
    sides = {"multicast_row": (receivers, 1), "multicast_column": (1, receivers)}
    return Peers("core", expr(0), expr(0), *sides.get(row["pattern"], (math.isqrt(receivers), math.isqrt(receivers))))
