"""The instances of a machine's levels, numbered, and the engines that a Program runs on them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir import flow
from meshfold.machine.machine import Machine


@dataclass(frozen=True)
class Instances:
    """An instance's number is its parent's times the size of the array, plus its place in row order."""

    machine: Machine

    def coordinates(self, level: str, numbers: Array) -> dict[str, Array]:
        found = {}
        for name in self.machine.names[self.machine.depth(level) : 0 : -1]:
            width, height = self.machine.array(name).shape
            found[f"{name}.x"], found[f"{name}.y"] = numbers % width, numbers // width % height
            numbers = numbers // (width * height)
        return found

    def running(self, engine: flow.Engine) -> Array:
        numbers = np.arange(self.machine.instances(engine.level))
        active = engine.active.evaluate(self.coordinates(engine.level, numbers))
        return numbers[np.flatnonzero(np.broadcast_to(active, numbers.shape))]

    def within(self, outer: str, inner: str) -> int:
        """How many instances of `inner` each instance of `outer` holds."""
        return self.machine.instances(inner) // self.machine.instances(outer)

    def peers(self, level: str, number: int, peers: flow.Peers, values: dict[str, int]) -> Iterator[int]:
        (width, height), stride = self.machine.array(peers.level).shape, self.within(peers.level, level)
        own = values[f"{peers.level}.x"], values[f"{peers.level}.y"]
        left, top = peers.x.at(values), peers.y.at(values)
        for y in range(top, top + peers.rows * peers.y_step, peers.y_step):
            for x in range(left, left + peers.columns * peers.x_step, peers.x_step):
                if not (0 <= x < width and 0 <= y < height):
                    raise IndexError(f"there is no {peers.level} at ({x}, {y})")
                if (x, y) != own:
                    yield number + (x - own[0] + (y - own[1]) * width) * stride

    def label(self, level: str, number: int) -> str:
        at = self.coordinates(level, np.asarray(number))
        names = self.machine.names[1 : self.machine.depth(level) + 1]
        return " ".join(f"{name} ({at[name + '.x']}, {at[name + '.y']})" for name in names)
