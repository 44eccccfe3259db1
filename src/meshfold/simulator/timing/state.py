"""A Program on a machine, as the tables that the event loop starts from."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir import flow
from meshfold.machine.machine import Machine
from meshfold.simulator.instances import Instances
from meshfold.simulator.timing.assembler import Assembler, Instruction
from meshfold.simulator.timing.fabric import Fabric
from meshfold.simulator.timing.tables import ACTOR, CURSOR, ENGINE, INSTRUCTION, ORDER, SPAN, TRANSFER, State


def initial_state(
    program: flow.Program, machine: Machine, fabric: Fabric, integers: Mapping[str, Array]
) -> tuple[State, dict[str, slice]]:
    instances, assembler = Instances(machine), Assembler(program, machine, fabric, integers)
    endpoints = _endpoints(program, instances, fabric)
    semaphores = np.zeros((len(endpoints), max(1, len(assembler.semaphores))), np.int64)
    code: list[Instruction] = []
    tables, cursors, kinds, count = [], _Cursors(), {}, 0
    for op in program.engines:
        engine, numbers = op.engine.data, instances.running(op.engine.data)
        table = np.zeros(len(numbers), ENGINE)
        table["level"], table["instance"], table["pc"] = machine.depth(engine.level), numbers, len(code)
        table["endpoint"] = (len(fabric.endpoints) if engine.places else fabric.first_instance[engine.level]) + numbers
        table["network"] = engine.network.evaluate(instances.coordinates(engine.level, numbers))
        table["semaphores"] = table["endpoint"] * semaphores.shape[1]
        table["waiting"] = table["finished"] = table["span"] = -1
        if mover := machine.levels[engine.level].movers.get(engine.name):
            table["read_issue"], table["write_issue"] = mover.read_cycles, mover.write_cycles
            table["addressing"], table["sync"] = mover.address_cycles, mover.sync_cycles
        code += assembler.assemble(op)
        buffers = [(assembler.buffers[name], end) for name, end in assembler.cursors]
        table["cursors"] = cursors.add(
            count, numbers, [(b, end, instances.within(b.level, engine.level)) for b, end in buffers]
        )
        kinds[f"{engine.level}.{engine.name}"] = slice(count, count + len(numbers))
        tables.append(table)
        count += len(numbers)
    engines = np.concatenate(tables)
    registers = np.zeros((count, len(assembler.registers) + 1), np.int64)
    for op, members in zip(program.engines, kinds.values(), strict=True):
        known = instances.coordinates(op.engine.data.level, engines["instance"][members])
        for key, register in assembler.registers.items():
            registers[members, register] = key if isinstance(key, int) else known.get(str(key), 0)
    queued = np.zeros((4 * count + 1024, 8), np.int64)
    queued[:count, ACTOR] = queued[:count, ORDER] = np.arange(count)
    longest_path = 2 * int((fabric.levels["router_columns"] + fabric.levels["router_rows"]).sum()) + 2
    state = State(
        np.array(code, INSTRUCTION),
        np.array(assembler.transfers, TRANSFER),
        engines,
        registers,
        np.concatenate([[0], *(table.ravel() for table in integers.values())], dtype=np.int64),
        *cursors.tables(),
        semaphores,
        np.full_like(semaphores, -1),
        fabric.levels,
        fabric.networks,
        fabric.positions,
        endpoints,
        free_at=np.zeros(fabric.resources),
        reserved_until=np.zeros(fabric.resources),
        last_user=np.zeros(fabric.resources, np.int64),
        last_walk=np.zeros(fabric.resources, np.int64),
        busy=np.zeros(fabric.resources),
        path=np.zeros(longest_path, np.int64),
        path_rates=np.zeros(longest_path),
        times=np.full(len(queued), float(machine.header.start_cycles)),
        events=queued,
        counters=np.array([count, count, 0, 1, 0], np.int64),
        spans=np.zeros(1, SPAN),
    )
    return state, kinds


def _endpoints(program: flow.Program, instances: Instances, fabric: Fabric) -> Array:
    """Cores that stand elsewhere than their positions say have endpoints of their own, after the fabric's."""
    engine = program.engines[0].engine.data
    if not engine.places:
        return fabric.endpoints
    array = instances.machine.array(engine.level)
    numbers = np.arange(array.count)
    numbers[instances.running(engine)] = [y * array.shape[0] + x for x, y in engine.places]
    return np.concatenate([fabric.endpoints, fabric.endpoints[fabric.first_instance[engine.level] + numbers]])


class _Cursors:
    """Each engine's cursors, and for each the list of those at the other end of its queue."""

    def __init__(self) -> None:
        self.rows: list[tuple[int, flow.Buffer, int, str]] = []
        self.members: defaultdict[tuple[str, int, str], list[int]] = defaultdict(list)

    def add(self, first_engine: int, numbers: Array, uses: list[tuple[flow.Buffer, str, int]]) -> Array:
        starts = len(self.rows) + np.arange(len(numbers)) * len(uses)
        for engine, number in enumerate(numbers.tolist(), first_engine):
            for buffer, end, within in uses:
                self.members[buffer.name, number // within, end].append(len(self.rows))
                self.rows.append((engine, buffer, number // within, end))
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
