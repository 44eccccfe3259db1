"""Reads the custom syntax of IBM's `ktdf_arch` dialect: a graph of memories, execution units and switches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from meshfold.errors import Error, unknown
from meshfold.support.files import read_text
from meshfold.support.mlir_syntax import Attribute, Constant, Pair, Parametric, Place, Reader, Token, Word

MAX_PORTS = 64
_PREFIX = "ktdf_arch."
_RESOURCES = ("memory", "exec_unit", "switch", "datapath", "group", "yield", "patterns")

Attributes = dict[str, Attribute]


@dataclass(eq=False)
class Node:
    type: str
    """`memory`, `exec_unit` or `port`."""
    name: str
    """Its kind, else its symbol, else the name of its value."""
    attributes: Attributes
    place: Place
    group: tuple[int, ...]
    """The groups around it, outermost first."""
    links: dict[Node, Attributes] = field(default_factory=dict)

    def feature(self, name: str) -> Attribute:
        features = self.attributes.get("ktdf_arch.features")
        return features.get(f"ktdf_arch.feature.{name}") if isinstance(features, dict) else None


@dataclass
class Device:
    name: str
    attributes: Attributes
    place: Place
    nodes: list[Node]


def number_of(attribute: Attribute) -> int | None:
    """If it is a positive integer."""
    value = attribute.value if isinstance(attribute, Constant) else attribute
    return value if type(value) is int and value > 0 else None


def entries_of(attribute: Attribute) -> list[Pair]:
    """Of a `#ktdf_arch.map`."""
    parameters = attribute.parameters if isinstance(attribute, Parametric) else ()
    return [entry for entry in parameters if isinstance(entry, Pair)]


def shortest_paths(start: Node, may_pass: Callable[[Node], bool]) -> dict[Node, list[Node]]:
    """To every node that data can reach from `start`, both ends included."""
    paths, pending = {start: [start]}, deque([start])
    while pending:
        node = pending.popleft()
        for following in node.links:
            if following not in paths:
                paths[following] = [*paths[node], following]
                if may_pass(following):
                    pending.append(following)
    return paths


def read_device(text: str, file: str, may_import: bool = True) -> Device:
    """The first device in a file, or the one that it imports."""
    return _DeviceReader(text, file).device(may_import)


class _DeviceReader(Reader):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self.nodes: list[Node] = []

    def device(self, may_import: bool) -> Device:
        self.read_aliases()
        while not self.at(f"{_PREFIX}device"):
            if self.token.kind == "end":
                raise self.error("this file has no ktdf_arch.device, so it describes no machine.")
            self.advance()
        place = self.place(self.advance())
        name, attributes = self.symbol(), self.dictionary() if self.accept("attributes") else {}
        if not self.at("import"):
            self._region({}, ())
            return Device(name, attributes, place, self.nodes)
        if not may_import:
            raise self.error("an imported device cannot import another.")
        self.expect("import", "(")
        path = Path(self.file).parent / self.string().replace("\0", "")
        try:
            text = read_text(path)
        except Error as error:
            raise Error(f"{place}: {error} Give the device's own file.") from None
        imported = read_device(text, str(path), may_import=False)
        imported.attributes |= attributes
        return imported

    def _region(self, values: dict[str, list[Node]], group: tuple[int, ...]) -> list[Node]:
        """Returns what it yields."""
        yielded: list[Node] = []
        self.expect("{")
        with self.nested():
            while not self.accept("}"):
                results = self.separated(self._result) if self.token.kind == "value" else []
                if results:
                    self.expect("=")
                op = self.take("word")
                if op.text.removeprefix(_PREFIX) == "yield":
                    yielded = self.separated(lambda: self._operand(values)) if self.token.kind == "value" else []
                    continue
                made = self._resource(op, results[0][0].text[1:] if results else "", values, group)
                if results and len(made) != (named := sum(count for _, count in results)):
                    raise self.error(f"this {op.text} has {len(made)} results, and {named} are named.", op)
                for result, count in results:
                    if result.text in values:
                        raise self.error(f"{result.text} is defined twice.", result)
                    values[result.text], made = made[:count], made[count:]
                self.skip_location()
        return yielded

    def _result(self) -> tuple[Token, int]:
        return self.take("value"), self.integer() if self.accept(":") else 1

    def _operand(self, values: dict[str, list[Node]]) -> Node:
        token = self.take("value")
        name, _, number = token.text.partition("#")
        if int(number or 0) >= len(values.get(name, ())):
            raise unknown("resource", token.text, values, str(self.place(token)))
        return values[name][int(number or 0)]

    def _resource(self, op: Token, hint: str, values: dict[str, list[Node]], group: tuple[int, ...]) -> list[Node]:
        kind = op.text.removeprefix(_PREFIX)
        if kind not in _RESOURCES:
            raise unknown("operation", op.text, _RESOURCES, str(self.place(op)))
        if kind == "patterns":
            raise self.error("a device's rewrite patterns change what its programs mean, and are not supported.", op)
        symbol = self.symbol() if self.token.kind == "symbol" else ""
        ports = self.bracketed("[", self.integer) if kind == "switch" else []
        attributes = self.dictionary() if self.at("{") or self.token.kind == "attribute" else {}
        if kind == "datapath":
            self._datapath(attributes, values)
            return []
        if kind == "group":
            return self._group(values, (*group, op.start))
        name = attributes["kind"] if isinstance(attributes.get("kind"), str) else symbol or hint or kind
        if kind == "switch":
            return self._switch(op, ports, Node("port", name, attributes, self.place(op), group))
        self.nodes.append(Node(kind, name, attributes, self.place(op), group))
        return self.nodes[-1:]

    def _group(self, values: dict[str, list[Node]], group: tuple[int, ...]) -> list[Node]:
        self.expect("share")
        shared = dict(self.bracketed("(", lambda: (self.token.text, [self._operand(values)])))
        yielded = self._region(shared, group)
        if self.accept("->"):
            self.separated(self._resource_type)
        return yielded

    def _datapath(self, attributes: Attributes, values: dict[str, list[Node]]) -> None:
        source = self._operand(values)
        self.expect("to")
        target = self._operand(values)
        for separator, end in ((":", source), (",", target)):
            self.expect(separator)
            token = self.token
            if self._resource_type() != end.type:
                raise self.error(f"{end.name} is of type {end.type}, not {token.text}.", token)
        source.links.setdefault(target, attributes)

    def _resource_type(self) -> str:
        return self.take("type" if self.token.kind == "type" else "word").text.removeprefix(f"!{_PREFIX}")

    def _switch(self, op: Token, sizes: list[int], like: Node) -> list[Node]:
        if len(sizes) != 1 or not 0 <= sizes[0] <= MAX_PORTS:
            raise self.error(f"a switch takes one count of ports, up to {MAX_PORTS}.", op)
        ports = [Node("port", like.name, like.attributes, like.place, like.group) for _ in range(sizes[0])]
        matrix = like.attributes.get("connectivity")
        for row, source in enumerate(ports):
            source.links |= {target: {} for column, target in enumerate(ports) if _joins(matrix, row, column)}
        self.nodes += ports
        return ports

    def attribute(self) -> Attribute:
        if not self.accept("sparse"):
            return super().attribute()
        with self.nested():
            parameters = tuple(self.bracketed("<", self.attribute))
        self.expect(":")
        self.type()
        return Parametric(Word("sparse"), parameters)


def _joins(matrix: Attribute, row: int, column: int) -> bool:
    """Whether a switch's `connectivity` joins two ports. It is sparse, dense, or absent if all are joined."""
    if isinstance(matrix, Parametric):
        return any(isinstance(points, tuple) and (row, column) in points for points in matrix.parameters[:1])
    entry = matrix.value if isinstance(matrix, Constant) else True
    for index in (row, column):
        entry = (entry[index] if index < len(entry) else False) if isinstance(entry, tuple) else entry
    return bool(entry)
