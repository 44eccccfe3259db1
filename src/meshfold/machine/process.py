"""A machine file's `[process]`: a table of a node's figures, with the file's own changes."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from meshfold.errors import Error, unknown
from meshfold.machine.schema import Level, Process, Table
from meshfold.support import documents
from meshfold.support.files import read_text

USUAL_NODE = "7nm"
_TABLES = Path(__file__).parent / "processes"


def nodes() -> list[str]:
    return sorted(path.stem for path in _TABLES.glob("*.toml"))


def names_a_table(node: Any) -> bool:
    """Whether a `node` is the path of a user's file, and not one of ours."""
    return isinstance(node, str) and node.strip().lower().endswith(".toml")


def gives_every_figure(table: Mapping[str, Any]) -> bool:
    """Then its `node` is only a name."""
    return table.keys() >= Process.model_fields.keys() - {"node"}


def read_process(given: Any, file: str, text: str, folder: Path) -> Process:
    """`given` is the table, or just its `node`: one of ours, or a file that is named from `folder`."""
    table = dict(given) if isinstance(given, dict) else {"node": given}
    node = str(table.setdefault("node", USUAL_NODE)).strip()
    if gives_every_figure(table):
        figures = {}
    elif names_a_table(node):
        figures = _figures(folder / node)
        node = Path(node).name
    else:
        node = _our_node(node, documents.locate(file, text, ["process", "node"]))
        figures = _our_figures(node)
    return documents.validate(Process, figures | table | {"node": node}, file, text, ["process"])


def _our_node(name: str, place: str) -> str:
    if (node := name.lower().replace(" ", "")) not in nodes():
        raise Error(f"{unknown('node', name, nodes(), place)} Or give the path of a .toml file of its figures.")
    return node


@cache
def _our_figures(node: str) -> dict[str, Any]:
    """A sweep loads thousands of machines."""
    return _figures(_TABLES / f"{node}.toml")


def _figures(path: Path) -> dict[str, Any]:
    """A table may give only its differences from one of ours."""
    text = read_text(path)
    figures = documents.parse_toml(text, str(path))
    if "node" in figures:
        node = _our_node(str(figures["node"]), documents.locate(str(path), text, ["node"]))
        figures = _our_figures(node) | figures
    documents.validate(Process, figures, str(path), text)
    return figures


class _Consumer(NamedTuple):
    """A part of a level that uses energy."""

    path: tuple[str, ...]
    """Of its table, within the level's."""
    part: Table
    key: str
    """Under which it may state an energy of its own."""
    figure: str
    """The process's, which it takes otherwise."""

    @property
    def states_its_own(self) -> bool:
        return self.key in self.part.model_fields_set


def _consumers(level: Level, is_home: bool) -> Iterator[_Consumer]:
    if level.memory:
        figure = "dram_picojoules_per_byte" if is_home else "sram_picojoules_per_byte"
        yield _Consumer(("memory",), level.memory, "picojoules_per_byte", figure)
    if level.matrix:
        yield _Consumer(("matrix",), level.matrix, "picojoules_per_product", "picojoules_per_product")
    if level.vector:
        yield _Consumer(("vector",), level.vector, "picojoules_per_lane", "picojoules_per_lane")
    for name, network in level.networks.items():
        yield _Consumer(("networks", name), network, "picojoules_per_byte", "hop_picojoules_per_byte")


def with_energies(level: Level, process: Process, is_home: bool) -> Level:
    """A part that states no energy takes the process's."""
    parts: dict[str, Any] = {"networks": dict(level.networks)}
    for consumer in _consumers(level, is_home):
        if not consumer.states_its_own:
            priced = consumer.part.model_copy(update={consumer.key: getattr(process, consumer.figure)})
            *within, name = consumer.path
            table = parts[within[0]] if within else parts
            table[name] = priced
    return level.model_copy(update=parts)


def overruling_keys(figure: str, levels: Mapping[str, Level], home: str) -> list[str]:
    """If every part that would take this figure of the process states its own: the keys that do so."""
    consumers = {
        ".".join((name, *consumer.path, consumer.key)): consumer
        for name, level in levels.items()
        for consumer in _consumers(level, is_home=name == home)
        if consumer.figure == figure
    }
    return list(consumers) if all(consumer.states_its_own for consumer in consumers.values()) else []
