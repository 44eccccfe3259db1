"""A model that was compiled for a processor, in one safetensors file: its weights, and as JSON its kernels and plans.

It holds no code. Loading lowers each kernel by its plan, and searches for nothing.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import ConfigDict, with_config

from meshfold.driver.planner import Planner
from meshfold.driver.settings import Settings
from meshfold.dtypes import Array, Tensor
from meshfold.errors import Error
from meshfold.ir import expr, expr_syntax
from meshfold.ir.lengths import Size, as_size
from meshfold.ir.module import Entry, Launch, Module, Role, Variable, View
from meshfold.ir.text import from_text, to_text
from meshfold.ir.tile import Kernel
from meshfold.machine.machine import Machine
from meshfold.machine.schema import Header, Level
from meshfold.plan import file
from meshfold.search.module import PlannedModule
from meshfold.support import documents
from meshfold.support.files import write_atomically
from meshfold.support.slabs import adjacent_bytes

FORMAT = 1
_KEY, _CHECKSUM = "meshfold", "crc32"
_strict = with_config(ConfigDict(extra="forbid"))
Sizes = list[str]
"""Expressions of the run-time lengths."""
Views = list[tuple[str, Sizes]]


@_strict
@dataclass(frozen=True)
class Generation:
    """What a language model needs beside its Module."""

    context: int
    last_tokens: list[int]


@_strict
@dataclass(frozen=True)
class _Variable:
    sizes: Sizes
    dtype: str
    role: str
    is_written_whole: bool
    source_name: str


@_strict
@dataclass(frozen=True)
class _Launch:
    kernel: int
    bound: dict[str, str]
    labels: list[str]
    when: str
    entry: str


@_strict
@dataclass(frozen=True)
class _Model:
    name: str
    machine: tuple[Header, dict[str, Level]]
    accumulate: str
    exp: str
    parameters: list[str]
    variables: dict[str, _Variable]
    kernels: list[str]
    launches: list[_Launch]
    plans: dict[str, Any]
    returned: Views
    entries: dict[str, tuple[list[str], Views]]
    assumed: list[str]
    conditions: list[str]
    generation: Generation | None
    format: int = FORMAT


def save(planned: PlannedModule, path: Path, generation: Generation | None = None) -> None:
    module, machine = planned.module, planned.machine
    if not machine.is_native:
        raise Error(f"only a model for a processor is saved whole. For {machine.name}, use emit or save_plan.")
    module.require_values("be saved")
    kernels: dict[str, int] = {}
    launches = []
    for launch, each in zip(module.launches, planned.launches, strict=True):
        number = kernels.setdefault(to_text(each.written or launch.kernel), len(kernels))
        launches.append(_Launch(number, dict(launch.bound), list(launch.labels), str(launch.when), launch.entry))
    options = planned.launches[0].problem.options if planned.launches else Settings()
    model = _Model(
        name=module.name,
        machine=(machine.header, dict(machine.levels)),
        accumulate=options.accumulate,
        exp=options.exp,
        parameters=list(module.parameters),
        variables={name: _described(variable) for name, variable in module.variables.items()},
        kernels=list(kernels),
        launches=launches,
        plans=file.to_document(planned.plans),
        returned=_as_text(module.results),
        entries={name: (list(own.parameters), _as_text(own.returned)) for name, own in module.entries.items()},
        assumed=list(module.assumed),
        conditions=list(map(str, module.conditions)),
        generation=generation,
    )
    # A language model's cache is filled by each prompt.
    roles = (Role.WEIGHT,) if generation else (Role.WEIGHT, Role.STATE)
    arrays = {name: each.value() for name, each in module.variables.items() if each.value and each.role in roles}
    arrays |= {name: module.examples[name] for name in module.assumed}
    contents = {name: np.frombuffer(np.ascontiguousarray(array), np.uint8) for name, array in arrays.items()}
    described = documents.adapter(_Model).dump_json(model).decode()
    metadata = {_KEY: described, _CHECKSUM: _checksum(described, contents)}
    write_atomically(path, safetensors.numpy.save(contents, metadata))


def _checksum(described: str, contents: Mapping[str, Array]) -> str:
    running = zlib.crc32(described.encode())
    for name in sorted(contents):
        running = zlib.crc32(contents[name].data, running)
    return f"{running:08x}"


def _described(variable: Variable) -> _Variable:
    tensor, role = variable.tensor, variable.role.name.lower()
    return _Variable(_spelt(tensor.sizes), tensor.dtype.name, role, variable.is_written_whole, variable.source_name)


def _spelt(sizes: tuple[Size, ...]) -> Sizes:
    return [str(expr.expr(size)) for size in sizes]


def _as_text(views: list[View]) -> Views:
    return [(name, _spelt(shape)) for name, shape in views]


def load(path: Path) -> tuple[PlannedModule, Generation | None]:
    try:
        with safetensors.safe_open(path, "numpy") as opened:
            metadata = opened.metadata() or {}
            if (text := metadata.get(_KEY)) is None:
                raise Error(f"{path} holds tensors, but no compiled model. Write one with the model's `save`.")
            contents = {name: _on_huge_pages(opened.get_tensor(name)) for name in opened.offset_keys()}
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"cannot read {path} as a compiled model: {error}") from None
    documents.check_format(document := documents.parse_json(text, str(path)), FORMAT, str(path))
    if metadata.get(_CHECKSUM) != _checksum(text, contents):
        raise Error(f"{path} has changed since it was saved, as its checksum shows. Copy or save it again.")
    model = documents.validate(_Model, document, str(path))
    plans = file.from_document(model.plans, str(path))
    settings = Settings(plan=plans, tune=False, accumulate=model.accumulate, exp=model.exp)
    planned = Planner(Machine(*model.machine), settings).plan_module(
        _module(model, contents, path), splits_ranges=False
    )
    return planned, model.generation


def _on_huge_pages(content: Array) -> Array:
    (copy := adjacent_bytes(content.nbytes))[:] = content
    return copy


def _module(model: _Model, contents: Mapping[str, Array], path: Path) -> Module:
    variables, examples = {}, {}
    for name, saved in model.variables.items():
        tensor, role = Tensor(_sizes(saved.sizes), saved.dtype), Role[saved.role.upper()]
        value = None
        if role in (Role.WEIGHT, Role.STATE) or name in model.assumed:
            is_cache = role is Role.STATE and model.generation
            content = np.zeros(tensor.dtype.nbytes(tensor.size), np.uint8) if is_cache else contents[name]
            value = partial(np.asarray, content.view(tensor.dtype.numpy).reshape(tensor.shape))
        if value and name in model.assumed:
            examples[name], value = value(), None
        variables[name] = Variable(tensor, role, value, "", saved.is_written_whole, saved.source_name)
    kernels = [op for text in model.kernels for op in from_text(text, str(path)) if isinstance(op, Kernel)]
    launches = [
        Launch(
            kernels[each.kernel],
            each.bound,
            labels=tuple(each.labels),
            when=expr_syntax.parse(each.when),
            entry=each.entry,
        )
        for each in model.launches
    ]
    return Module(
        model.name,
        {name: variables[name].tensor for name in model.parameters},
        variables,
        launches,
        _views(model.returned),
        examples=examples,
        assumed=tuple(model.assumed),
        conditions=tuple(map(expr_syntax.parse, model.conditions)),
        entries={name: Entry(tuple(taken), _views(given)) for name, (taken, given) in model.entries.items()},
    )


def _sizes(texts: Sizes) -> tuple[Size, ...]:
    return tuple(as_size(expr_syntax.parse(text)) for text in texts)


def _views(views: Views) -> list[View]:
    return [View(name, _sizes(sizes)) for name, sizes in views]
