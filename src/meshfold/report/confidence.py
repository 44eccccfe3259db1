"""Which of a simulated time's ingredients have not been checked against silicon."""

from meshfold.ir import flow, tile
from meshfold.search.launch import Launch

_NOTICEABLE = 0.05


def uncalibrated(launch: Launch) -> list[str]:
    """The mechanisms that the launch leans on and that its machine file does not list as calibrated."""
    program, loads = launch.program, launch.trace.loads
    sends = [send.peers.data for send in tile.find(program, flow.SendOp)]
    used = {
        "dram": launch.trace.dram_bytes > 0,
        "unicast": True,
        "multicast": any(peers.columns * peers.rows > 1 for peers in sends),
        "reduction": any(tile.find(program, flow.CollectOp)),
        "matrix": loads["matrix"] > _NOTICEABLE,
        "f32-accumulation": loads["matrix"] > _NOTICEABLE and program.options.data.accumulate == "f32",
        "vector": loads["vector"] > _NOTICEABLE,
    }
    return [name for name, leans in used.items() if leans and name not in launch.problem.machine.header.calibrated]
