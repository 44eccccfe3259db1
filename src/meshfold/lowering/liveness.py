"""Which buffers hold a value that is still needed, at each point of a symbolic program."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from xdsl.ir import Block, Operation

from meshfold.ir import flow

Clashing = Callable[[Operation, set[str]], set[str]]
"""From an operation and the buffers that are live after it, those which its target must not overwrite."""


class Interference:
    """The pairs of buffers that cannot lie in one place."""

    def __init__(self, program: flow.Program, clashing: Clashing) -> None:
        self.clashing = clashing
        self.neighbours: defaultdict[str, set[str]] = defaultdict(set)
        self._live_before(program.block, set())

    def join(self, kept: str, dropped: str) -> None:
        """From now on, `kept` stands for both."""
        self._add(kept, self.neighbours.pop(dropped, set()))

    def _live_before(self, block: Block, live: set[str]) -> set[str]:
        for op in reversed(block.ops):
            if isinstance(op, flow.Scope):  # It may run any number of times, or not at all.
                live = live | reads_of(op)
                while newly_live := self._live_before(op.block, live) - live:
                    live = live | newly_live
                continue
            if written := _written(op):
                self._add(written, self.clashing(op, live))
            live = live - {written} | reads_of(op)
        return live

    def _add(self, name: str, others: Iterable[str]) -> None:
        for other in set(others) - {name}:
            self.neighbours[name].add(other)
            self.neighbours[other].add(name)


def reads_of(op: Operation) -> set[str]:
    match op:
        case flow.ComputeOp():
            unpacked = set(op.sources)
            return unpacked | {op.target} if op.accumulates else unpacked
        case flow.StoreOp():
            return {op.subject.data}
        case flow.ExchangeOp():
            return set(op.partial.data)
    return {slot.buffer for slot in flow.slots_of(op)}


def _written(op: Operation) -> str:
    """A pad changes no lane of a block, so it counts only as a read."""
    return op.target if isinstance(op, flow.ComputeOp | flow.MaskOp) else ""
