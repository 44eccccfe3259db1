"""A Machine as tables of networks, links and endpoints."""

from functools import lru_cache

import numpy as np

from meshfold.machine.machine import Machine
from meshfold.machine.routes import direction_of
from meshfold.simulator.timing.tables import ENDPOINT, LEVEL, LINKS_PER_ROUTER, NETWORK


class Fabric:
    """Links and ports are numbered in one series of resources. `endpoints` is indexed [endpoint, network]."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.resources = 0
        self.link_resources: dict[tuple[str, int], slice] = {}
        """By the level whose instances a network joins, and its place in the machine file."""
        self.port_resources: dict[str, slice] = {}
        self.levels = np.zeros(len(machine.names), LEVEL)
        self.levels[0]["instances"] = 1
        networks, positions = self._lay_links()
        self.networks, self.positions = np.array(networks, NETWORK), np.array(positions, np.int64)
        self.links = self.resources
        self.first_instance: dict[str, int] = {}
        self.first_bank: dict[str, int] = {}
        self.bank_resources: dict[str, slice] = {}
        self._width = max(len(level.networks) for level in machine.levels.values())
        self.endpoints = np.zeros((0, self._width), ENDPOINT)
        for name in machine.staged:
            self._add_instances(name)
        for name in (machine.home, *machine.staged[:-1]):
            self._add_banks(name)
        self.first_bank[machine.leaf] = self.first_instance[machine.leaf]

    def _lay_links(self) -> tuple[list[tuple[float, ...]], list[int]]:
        machine, networks, positions = self.machine, list[tuple[float, ...]](), list[int]()
        for depth, name in enumerate(machine.names[1:], 1):
            array, (width, height), outer = machine.array(name), machine.routers(name), machine.parent(name)
            joining = machine.levels[outer].networks.values()
            columns, rows = array.positions
            self.levels[depth] = (
                *(*array.shape, machine.instances(name), len(joining), len(networks), width, height),
                *(len(positions), len(positions) + len(columns), *array.gateway),
            )
            positions += columns + rows
            for index, network in enumerate(joining):
                first = self._take(machine.instances(outer) * width * height * LINKS_PER_ROUTER)
                self.link_resources[name, index] = slice(first, self.resources)
                routing = (network.topology == "torus", direction_of(network), network.order == "yx")
                timing: tuple[float, ...] = (network.hop_cycles, network.entry_cycles, network.multicast_setup_cycles)
                timing += (network.acknowledge_cycles, network.loss(is_reply=False), network.loss(is_reply=True))
                networks.append(
                    (*routing, network.packet_bytes, network.header_bytes, first, network.bytes_per_cycle, *timing)
                )
        return networks, positions

    def _add_instances(self, name: str) -> None:
        """A scratchpad has a port each way on each network."""
        array, count = self.machine.array(name), self.machine.instances(name)
        self.first_instance[name] = len(self.endpoints)
        table, numbers = self._add(name, name, count, self.machine.port_rate(name)), np.arange(count)[:, None]
        table["fabric"] = numbers // array.count
        table["x"] = np.array(array.positions[0])[numbers % array.shape[0]]
        table["y"] = np.array(array.positions[1])[numbers % array.count // array.shape[0]]
        networks = len(self.machine.levels[self.machine.parent(name)].networks)
        ports = numbers * networks + np.arange(self._width) % networks
        table["port_in"], table["port_out"] = (self._take(count * networks) + ports for _ in range(2))
        self.port_resources[name] = slice(self.resources - 2 * count * networks, self.resources)

    def _add_banks(self, name: str) -> None:
        """A bank does one thing at a time, whichever network asks. It takes requests on each at a rate of its own."""
        machine = self.machine
        count, each = machine.banks(name), len(machine.memory(name).banks)
        self.first_bank[name] = len(self.endpoints)
        inner = machine.names[machine.depth(name) + 1]
        table, numbers = self._add(name, inner, count, machine.memory(name).rate), np.arange(count)
        for index in range(self._width):
            table["x"][:, index], table["y"][:, index] = np.array(machine.bank_positions(name, index))[numbers % each].T
        first = self._take(count)
        table["fabric"], table["is_bank"] = (numbers // each)[:, None], 1
        table["port_in"] = table["port_out"] = first + numbers[:, None]
        self.bank_resources[name] = slice(first, first + count)
        table["access"], table["request"] = machine.memory(name).access_cycles, machine.memory(name).request_cycles
        table["requests"] = self._take(table.size) + np.arange(table.size).reshape(table.shape)

    def _add(self, owner: str, array_of: str, count: int, rate: float) -> np.ndarray:
        self.endpoints = np.concatenate([self.endpoints, np.zeros((count, self._width), ENDPOINT)])
        table, latency = self.endpoints[-count:], self.machine.memory(owner).latency_cycles
        table["level"], table["rate"], table["latency"] = self.machine.depth(array_of), rate, latency
        return table

    def _take(self, count: int) -> int:
        self.resources += count
        return self.resources - count


@lru_cache(maxsize=4)
def fabric_of(machine: Machine) -> Fabric:
    return Fabric(machine)
