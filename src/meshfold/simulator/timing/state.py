"""Programs on a machine, as the tables that the event loop starts from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir import flow
from meshfold.machine.machine import Machine
from meshfold.simulator.instances import Instances
from meshfold.simulator.timing.assembler import Assembler
from meshfold.simulator.timing.code import Instruction
from meshfold.simulator.timing.fabric import Fabric
from meshfold.simulator.timing.tables import (
    ACTOR,
    COUNTERS,
    CURSOR,
    ENGINE,
    EVENT_FIELDS,
    INSTRUCTION,
    ISSUED,
    ORDER,
    QUEUED,
    SPAN,
    SPANS,
    TRANSFER,
    State,
)


class Run(NamedTuple):
    program: flow.Program
    integers: Mapping[str, Array]


def initial_state(run: Run, machine: Machine, fabric: Fabric) -> tuple[State, dict[str, slice]]:
    tables = _Tables(machine, fabric, max(1, len(run.program.semaphores)))
    kinds = tables.add(*run, tables.place(run.program))
    return tables.state(), kinds


def state_of_all(runs: Sequence[Run], machine: Machine, fabric: Fabric) -> State:
    """For Programs that run at once, each on the cores that it names. All have a last semaphore to be woken by."""
    tables = _Tables(machine, fabric, 1 + max(len(run.program.semaphores) for run in runs))
    for run, first_endpoint in [(run, tables.place(run.program)) for run in runs]:
        tables.add(*run, first_endpoint, is_alone=False)
    return tables.state()


class _Tables:
    def __init__(self, machine: Machine, fabric: Fabric, semaphores: int) -> None:
        self.machine, self.fabric, self.semaphores, self.instances = machine, fabric, semaphores, Instances(machine)
        self.code: list[Instruction] = []
        self.transfers: list[np.void] = []
        self.engines: list[Array] = []
        self.registers: list[Array] = []
        self.integers, self.endpoints, self.cursors = [np.zeros(1, np.int64)], [fabric.endpoints], _Cursors()
        self.endpoint_at: dict[tuple[int, int], int] = {}

    def add(
        self, program: flow.Program, integers: Mapping[str, Array], first_endpoint: int, is_alone: bool = True
    ) -> dict[str, slice]:
        first_integer = sum(map(len, self.integers))
        assembler = Assembler(program, self.machine, self.fabric, integers, first_integer, self.transfers)
        self.integers += [table.ravel() for table in integers.values()]
        kinds = {}
        for op in program.engines:
            engine, first = op.engine.data, sum(map(len, self.engines))
            self.engines.append(table := self._rows(engine, first_endpoint))
            if is_alone:
                self.code += assembler.assemble(op)
            else:
                woken = [self.endpoint_at[place] - first_endpoint for place in engine.wakes]
                self.code += assembler.assemble_beside(op, self.semaphores - 1, woken)
            buffers = [(assembler.buffers[name], end) for name, end in assembler.cursors]
            uses = [(b, end, self.instances.within(b.level, engine.level)) for b, end in buffers]
            table["cursors"] = self.cursors.add(first, table["instance"], uses, queues_of=first_endpoint)
            kinds[f"{engine.level}.{engine.name}"] = slice(first, first + len(table))
        self.registers += [self._registers(op.engine.data, assembler) for op in program.engines]
        return kinds

    def place(self, program: flow.Program) -> int:
        """Cores that stand elsewhere than their positions say have endpoints of their own. Returns the first."""
        engine = program.engines[0].engine.data
        if not engine.places:
            return 0
        array, first = self.machine.array(engine.level), sum(map(len, self.endpoints))
        numbers = np.arange(array.count)
        numbers[self.instances.running(engine)] = [y * array.shape[0] + x for x, y in engine.places]
        self.endpoint_at |= dict(zip(engine.places, (first + self.instances.running(engine)).tolist(), strict=True))
        self.endpoints.append(self.fabric.endpoints[self.fabric.first_instance[engine.level] + numbers])
        return first

    def _rows(self, engine: flow.Engine, first_endpoint: int) -> Array:
        numbers = self.instances.running(engine)
        table = np.zeros(len(numbers), ENGINE)
        table["level"], table["instance"], table["pc"] = self.machine.depth(engine.level), numbers, len(self.code)
        table["endpoint"] = (first_endpoint or self.fabric.first_instance[engine.level]) + numbers
        table["network"] = engine.network.evaluate(self.instances.coordinates(engine.level, numbers))
        table["semaphores"] = table["endpoint"] * self.semaphores
        table["waiting"] = table["finished"] = table["span"] = -1
        if mover := self.machine.levels[engine.level].movers.get(engine.name):
            table["read_issue"], table["write_issue"] = mover.read_cycles, mover.write_cycles
            table["addressing"], table["sync"] = mover.address_cycles, mover.sync_cycles
        return table

    def _registers(self, engine: flow.Engine, assembler: Assembler) -> Array:
        numbers = self.instances.running(engine)
        registers = np.zeros((len(numbers), len(assembler.code.registers) + 1), np.int64)
        known = self.instances.coordinates(engine.level, numbers)
        for key, register in assembler.code.registers.items():
            registers[:, register] = key if isinstance(key, int) else known.get(str(key), 0)
        return registers

    def state(self) -> State:
        fabric, engines, endpoints = self.fabric, np.concatenate(self.engines), np.concatenate(self.endpoints)
        count, widest = len(engines), max(each.shape[1] for each in self.registers)
        semaphores = np.zeros((len(endpoints), self.semaphores), np.int64)
        cursors, cursor_lists = self.cursors.tables()
        # Each engine starts with an event that resumes it. The heap grows if this room runs out.
        queued = np.zeros((4 * count + 1024, EVENT_FIELDS), np.int64)
        queued[:count, ACTOR] = queued[:count, ORDER] = np.arange(count)
        counters = np.zeros(len(COUNTERS), np.int64)
        counters[QUEUED] = counters[ISSUED] = count
        counters[SPANS] = 1  # The first is an empty one, for engines that have none yet.
        longest_path = 2 * int((fabric.levels["router_columns"] + fabric.levels["router_rows"]).sum()) + 2
        return State(
            code=np.array(self.code, INSTRUCTION),
            transfers=np.array(self.transfers, TRANSFER),
            engines=engines,
            registers=np.concatenate([np.pad(each, ((0, 0), (0, widest - each.shape[1]))) for each in self.registers]),
            integers=np.concatenate(self.integers, dtype=np.int64),
            cursors=cursors,
            cursor_lists=cursor_lists,
            semaphores=semaphores,
            semaphore_waiters=np.full_like(semaphores, -1),
            levels=fabric.levels,
            networks=fabric.networks,
            positions=fabric.positions,
            endpoints=endpoints,
            free_at=np.zeros(fabric.resources),
            reserved_until=np.zeros(fabric.resources),
            last_user=np.zeros(fabric.resources, np.int64),
            last_walk=np.zeros(fabric.resources, np.int64),
            busy=np.zeros(fabric.resources),
            path=np.zeros(longest_path, np.int64),
            path_rates=np.zeros(longest_path),
            times=np.full(len(queued), float(self.machine.header.start_cycles)),
            events=queued,
            counters=counters,
            spans=np.zeros(1, SPAN),
        )


class _Cursors:
    """Each engine's cursors, and for each the list of those at the other end of its queue."""

    def __init__(self) -> None:
        self.rows: list[tuple[int, flow.Buffer, int, str]] = []
        self.members: defaultdict[tuple[str, int, str], list[int]] = defaultdict(list)

    def add(self, first_engine: int, numbers: Array, uses: list[tuple[flow.Buffer, str, int]], queues_of: int) -> Array:
        """`queues_of` tells one Program's owners of queues from another's."""
        starts = len(self.rows) + np.arange(len(numbers)) * len(uses)
        for engine, number in enumerate(numbers.tolist(), first_engine):
            for buffer, end, within in uses:
                self.members[buffer.name, queues_of + number // within, end].append(len(self.rows))
                self.rows.append((engine, buffer, queues_of + number // within, end))
        return starts

    def tables(self) -> tuple[Array, Array]:
        starts, lists = {}, list[int]()
        for key, members in self.members.items():
            starts[key] = len(lists)
            lists += members
        rows = []
        for engine, buffer, owner, end in self.rows:
            opposite = (buffer.name, owner, "front" if end == "back" else "back")
            rows.append((engine, 0, 0, buffer.slots, starts.get(opposite, 0), len(self.members.get(opposite, ()))))
        return np.array(rows, CURSOR), np.array(lists, np.int64)
