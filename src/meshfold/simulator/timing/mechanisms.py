"""Which of a machine's mechanisms a run's time leans on. Calibration gives each an error, and results repeat it."""

from meshfold.ir import flow, tile
from meshfold.machine.machine import COMPUTE
from meshfold.machine.schema import Mechanism
from meshfold.simulator.timing.run import Trace


def mechanisms_of(program: flow.Program, trace: Trace) -> dict[Mechanism, float]:
    """Each one's share of the time. They overlap, and `latency` has what the busiest leaves."""
    loads, sends = trace.loads, (send.peers.data for send in tile.find(program, flow.SendOp))
    network: Mechanism = "multicast" if any(peers.are_many for peers in sends) else "unicast"
    products: Mechanism = "f32-accumulation" if program.options.data.accumulate == "f32" else "matrix"
    is_by_lanes = any(op.is_scalar for op in tile.walk(program) if isinstance(op, flow.ComputeOp | flow.FillOp))
    movers = (causes for engine, causes in trace.spent.items() if not engine.endswith(COMPUTE))
    shares: dict[Mechanism, float] = {
        "dram": loads["dram"],
        network: loads["noc"],
        products: loads["matrix"],
        "lanes" if is_by_lanes else "vector": loads["vector"],
        "issue": max((causes["issue"] for causes in movers), default=0) / max(trace.cycles, 1),
    }
    if any(tile.find(program, flow.CollectOp)):
        shares["reduction"] = loads["noc"]
    return shares | {"latency": 1 - max(*shares.values(), loads["matrix"] + loads["vector"])}
