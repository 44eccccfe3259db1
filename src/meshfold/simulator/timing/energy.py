"""An estimate of a run's energy, from how long each resource was in use and the machine file's costs."""

import math

from meshfold.dtypes import Array
from meshfold.machine.machine import Machine
from meshfold.simulator.timing.fabric import Fabric
from meshfold.simulator.timing.tables import Cause


def estimate_energy(machine: Machine, fabric: Fabric, busy: Array, computing: Array) -> float:
    """In joules. A unit that is busy is taken to work at its full rate, and one that is idle costs nothing."""
    total = 0.0
    for (level, index), links in fabric.link_resources.items():
        network = machine.network(level, index)
        total += busy[links].sum() * network.bytes_per_cycle * network.picojoules_per_byte
    for level, ports in (*fabric.bank_resources.items(), *fabric.port_resources.items()):
        total += busy[ports].sum() * machine.memory(level).rate * machine.memory(level).picojoules_per_byte
    matrix, vector, datapaths = machine.matrix, machine.vector, machine.core.datapath.count
    products = math.prod(matrix.shape) / matrix.cycles["default"]
    total += datapaths * computing[Cause.MATRIX] * products * matrix.picojoules_per_product
    total += datapaths * computing[Cause.VECTOR] * vector.lanes * vector.picojoules_per_lane
    return float(total) * 1e-12
