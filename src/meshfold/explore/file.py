"""The tables of a sweep file. `docs/exploring.md` explains each key."""

import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from meshfold.errors import Error
from meshfold.explore.ranges import values_in
from meshfold.machine.schema import Table
from meshfold.support import documents

FORMAT = 1
MAX_FIELDS = 64


def _checked_limit(given: Any) -> Any:
    is_positive = type(given) in (int, float) and 0 < given <= sys.float_info.max
    if not is_positive and given != "base":
        raise ValueError('give a positive number without a unit, or "base"')
    return given


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Limit = Annotated[float | str | None, PlainValidator(_checked_limit)]
"""`base` is the figure of the machine before any field is varied."""


class Workload(Table):
    source: str
    inputs: dict[str, str | bool | int | float] = Field(default_factory=dict)
    pin: dict[str, Any] = Field(default_factory=dict)
    layout: str | dict[str, str] | None = None
    baseline: str | None = None
    fidelity: str | dict[str, str] | None = None
    accumulate: str = "f32"
    exp: str = "accurate"
    storage: str | dict[str, str] | None = None
    entry: Literal["prefill", "decode"] | None = None
    weight: Annotated[float, Field(ge=1e-15, le=1e15)] = 1.0

    @property
    def steering(self) -> dict[str, Any]:
        """Its keys that are `Settings`."""
        return self.model_dump(exclude={"source", "inputs", "entry", "weight"})


class Limits(Table):
    area_mm2: Limit = None
    dollars: Limit = None
    static_watts: Limit = None
    peak_watts: Limit = None
    watts: Positive | None = None


class Goal(Table):
    minimize: Literal["time", "energy", "edp"] = "time"
    points: Annotated[int, Field(gt=0, le=100_000)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    batch: Annotated[int, Field(gt=0, le=4096)] = 8


class Sweep(Table):
    format: int = FORMAT
    machine: str
    tune: bool | None = None
    confirm: bool = True
    set: dict[str, Any] = Field(default_factory=dict)
    vary: Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], Field(min_length=1)]
    limits: Limits = Limits()
    goal: Goal = Goal()
    workloads: Annotated[dict[str, Workload], Field(min_length=1)]


def parse_sweep(text: str, file: str) -> Sweep:
    document = documents.parse_toml(text, file)
    documents.check_format(document, FORMAT, file)
    if isinstance(document.get("set"), dict):
        document["set"] = dict(documents.flatten(document["set"]))
    if isinstance(document.get("vary"), dict):
        fields = list(_varied(document["vary"]))
        if len(fields) > MAX_FIELDS:
            raise Error(f"{file} varies {len(fields):,} fields, and the limit is {MAX_FIELDS}. Move some to [set].")
        document["vary"] = {key: _values(given, key, file, text) for key, given in fields}
    return documents.validate(Sweep, document, file, text)


def _is_range(table: Mapping[str, Any]) -> bool:
    """Or was meant as one. A machine has keys named `max` too, but their values here are lists."""
    return any(key in ("from", "to") or (key in ("min", "max") and type(x) is not list) for key, x in table.items())


def _varied(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys, each with its list or its range."""
    for key, value in table.items():
        if isinstance(value, dict) and not _is_range(value):
            yield from _varied(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _values(given: Any, key: str, file: str, text: str) -> Any:
    if not isinstance(given, dict):
        return given
    try:
        return values_in(given, f"the range of {key}")
    except Error as error:
        raise Error(f"{documents.locate(file, text, ['vary', key])}: {error}") from None
