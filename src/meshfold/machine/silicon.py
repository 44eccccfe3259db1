"""What a machine would take to build: estimates of its area, power and cost, from its parts and its process."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from meshfold.dtypes import bf16
from meshfold.machine.machine import Machine
from meshfold.machine.mesh import Mesh
from meshfold.machine.schema import Process, for_type

_WAFER_MM = 300
_RETICLE_MM2 = 26 * 33
"""The most that one exposure covers."""
_CLUSTERING = 3
"""Of defects, in the negative binomial model of yield, as the source of the defect densities has it."""


class Silicon(NamedTuple):
    """Of the whole machine, with all its chips."""

    mm2_by_part: dict[str, float]
    static_watts: float
    peak_watts: float
    """With every unit, scratchpad port and DRAM bank at its full rate."""
    dollars: float
    """For dies that work, and the DRAM."""

    @property
    def area_mm2(self) -> float:
        return sum(self.mm2_by_part.values())

    def as_json(self) -> dict[str, object]:
        return {"area_mm2": self.area_mm2, **self._asdict()}


@lru_cache(maxsize=16)
def silicon_of(machine: Machine) -> Silicon:
    """A kind of core has the figures of the machine that it is part of."""
    machine = machine.whole or machine
    mesh = Mesh.of(machine)
    chip = mesh.chip if mesh else machine
    copies = mesh.count if mesh else 1
    # Without a table of chips, each instance that has a home memory of its own is still a die.
    dies = mesh.count if mesh else machine.instances(machine.home)
    process = machine.process

    areas: defaultdict[str, float] = defaultdict(float)
    for part, mm2 in _areas(chip):
        areas[part] += mm2 * copies
    areas["host interface"] = dies * (process.host_phy_mm2 + _logic(process, process.host_controller_transistors))
    area = sum(areas.values())

    static_watts = area * process.static_watts_per_mm2
    switching_watts = copies * _picojoules_a_cycle(chip) * machine.header.clock_ghz / 1000  # pJ x GHz is mW
    dram_gigabytes = copies * chip.instances(chip.home) * chip.memory(chip.home).size / 1e9
    dollars = area * _dollars_per_mm2(process, area / dies) + dram_gigabytes * process.dram_dollars_per_gigabyte
    return Silicon(dict(areas), static_watts, static_watts + switching_watts, dollars)


def _logic(process: Process, transistors: float) -> float:
    return transistors / process.transistors_per_mm2 / process.fill


def _sram(process: Process, nbytes: float) -> float:
    cells_mm2 = 8 * nbytes * process.sram_cell_um2 * 1e-6
    return cells_mm2 / process.sram_efficiency / process.fill


def _multipliers(machine: Machine) -> float:
    """Of one datapath: its multiply-adds of bf16 in a cycle."""
    matrix = machine.matrix
    if not matrix.is_unit:
        return 0
    passes = matrix.passes(for_type(matrix.default_fidelity, bf16))
    return math.prod(matrix.shape) / for_type(matrix.cycles, bf16) / passes


def _areas(machine: Machine) -> Iterator[tuple[str, float]]:
    process = machine.process
    for cores in machine.parts:
        count, datapath, memory = cores.instances(cores.leaf), cores.core.datapath, cores.memory(cores.leaf)
        units = count * datapath.count
        yield "matrix", _logic(process, units * _multipliers(cores) * process.multiplier_transistors)
        yield "vector", _logic(process, units * cores.vector.lanes * process.lane_transistors)
        yield memory.name, _sram(process, count * memory.size + units * datapath.registers)
        yield "network", _logic(process, count * _port_transistors(cores, cores.leaf))
    for level in machine.staged[:-1]:
        memory, count = machine.memory(level), machine.instances(level)
        yield memory.name, _sram(process, count * memory.size)
        port_width = machine.banks(level) * memory.bytes_per_cycle
        yield "network", _logic(process, port_width * process.router_transistors_per_byte)
    for level in machine.names[machine.depth(machine.home) + 1 :]:
        networks = machine.levels[machine.parent(level)].networks.values()
        width = sum(network.bytes_per_cycle for network in networks if network.hop_cycles)
        yield "network", _logic(process, machine.instances(level) * width * process.router_transistors_per_byte)
    interfaces = machine.peak_bandwidth * machine.header.clock_ghz / process.dram_gigabytes_a_second
    yield "dram interface", interfaces * (process.dram_phy_mm2 + _logic(process, process.dram_controller_transistors))


def _port_transistors(machine: Machine, level: str) -> float:
    """A network whose hops take no time stands for a crossbar. Its links' width is a fiction, and its ports are not."""
    process, networks = machine.process, machine.levels[machine.parent(level)].networks.values()
    router, crossbar = process.router_transistors_per_byte, process.crossbar_transistors_per_byte
    return machine.memory(level).bytes_per_cycle * sum(router if each.hop_cycles else crossbar for each in networks)


def _picojoules_a_cycle(machine: Machine) -> float:
    total = machine.peak_bandwidth * machine.memory(machine.home).picojoules_per_byte
    for level in machine.staged[:-1]:
        memory = machine.memory(level)
        total += machine.banks(level) * memory.bytes_per_cycle * memory.picojoules_per_byte
    for cores in machine.parts:
        memory = cores.memory(cores.leaf)
        matrix = cores.matrix.picojoules_a_cycle if cores.matrix.is_unit else 0
        units = matrix + cores.vector.picojoules_a_cycle
        port = memory.bytes_per_cycle * memory.picojoules_per_byte
        total += cores.instances(cores.leaf) * (cores.core.datapath.count * units + port)
    return total


def _dollars_per_mm2(process: Process, die_mm2: float) -> float:
    """A chip that is larger than the reticle is taken to be made of dies of that size."""
    die_mm2 = min(die_mm2, _RETICLE_MM2)
    whole_wafer = math.pi * (_WAFER_MM / 2) ** 2 / die_mm2
    lost_at_the_rim = math.pi * _WAFER_MM / math.sqrt(2 * die_mm2)
    working = (1 + die_mm2 * process.defects_per_mm2 / _CLUSTERING) ** -_CLUSTERING
    return process.wafer_dollars / ((whole_wafer - lost_at_the_rim) * working) / die_mm2
