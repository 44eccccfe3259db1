"""Reads the kinds of core in an array. Each has some of its columns or rows, and gives only what differs."""

import copy
import math
from typing import Annotated, Any

from pydantic import Field

from meshfold.errors import Error, unknown
from meshfold.machine.process import with_energies
from meshfold.machine.schema import LEAST_RATE, Kind, Level, Matrix, Name, Process, Vector
from meshfold.support import documents

MAX_KINDS = 16
"""Each launch is planned on every one."""
_KEYS = ("columns", "rows", "memory", "datapath", "matrix", "vector")
_Kinds = Annotated[dict[Name, Any], Field(max_length=MAX_KINDS)]


def read_kinds(given: Any, usual: dict[str, Any], leaf: str, process: Process, file: str, text: str) -> dict[str, Kind]:
    """Those that have any cores. `usual` is the table of the array's other cores."""
    tables: dict[str, Any] = documents.validate(_Kinds, given, file, text, [leaf, "kinds"])
    kinds = {
        name: _read_kind(table, usual, process, [leaf, "kinds", name], file, text) for name, table in tables.items()
    }
    return {name: kind for name, kind in kinds.items() if kind.columns or kind.rows}


def _read_kind(given: Any, usual: dict[str, Any], process: Process, path: list[str], file: str, text: str) -> Kind:
    place = documents.locate(file, text, path)
    if not isinstance(given, dict):
        raise Error(f"{place}: {'.'.join(path)} must be a table, with columns or rows and what differs.")
    for key in given.keys() - set(_KEYS):
        raise unknown(f"key of {'.'.join(path)}", key, _KEYS, documents.locate(file, text, [*path, key]))
    if ("columns" in given) == ("rows" in given):
        raise Error(f"{place}: {'.'.join(path)} needs columns or rows, and not both: how many of the array's it has.")

    differences, table = dict(given), copy.deepcopy(usual)
    lines = {key: differences.pop(key) for key in ("columns", "rows") if key in differences}
    has_matrix = differences.pop("matrix") if isinstance(differences.get("matrix"), bool) else True
    documents.overlay(table, differences)
    core = with_energies(documents.validate(Level, table, file, text, path), process, is_home=False)
    if not has_matrix and core.matrix and core.vector:
        on_lanes = documents.validate(Matrix, _on_lanes(core.matrix, core.vector), file, text, [*path, "matrix"])
        core = core.model_copy(update={"matrix": on_lanes})
    return documents.validate(Kind, {**lines, "core": core}, file, text, path)


def _on_lanes(matrix: Matrix, vector: Vector) -> dict[str, Any]:
    """Without a matrix unit, each lane of the vector unit takes one simple operation for a multiply-add."""
    cycles = math.prod(matrix.shape) / vector.lanes * vector.cycles["default"]
    return {
        "shape": matrix.shape,
        "cycles": {"default": max(cycles, LEAST_RATE)},
        "picojoules_per_product": vector.picojoules_per_lane,
        "fidelities": dict.fromkeys(matrix.fidelities, 1),
        "default_fidelity": matrix.default_fidelity,
        "is_unit": False,
    }
