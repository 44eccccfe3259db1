"""PyTorch's modules as sources: an `nn.Module`, an `ExportedProgram`, or a `.pt2` file.

Parameters and buffers are copied as they are when it is compiled. On the meta device they are absent, and it plans
all the same.
"""

import inspect
import logging
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from meshfold.driver.arguments import check_argument, described, lengths_in
from meshfold.driver.model import Model, ModelSource
from meshfold.driver.running import Execute
from meshfold.dtypes import Tensor
from meshfold.errors import Error
from meshfold.frontends.graph.graph import Graph, Unsupported, type_of
from meshfold.frontends.graph.importers.aten_export import export, import_program, inputs_of
from meshfold.frontends.graph.importers.aten_graph import weight_node
from meshfold.frontends.graph.importers.aten_tracing import Untraceable
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.launching import as_array, describe, is_tensor, is_torch
from meshfold.ir.lengths import capacity, sizes_at
from meshfold.search.module import PlannedModule

_IN_RANGE = "Give a size in that range, or export it for a wider one. A `Dim` starts at 1, so a slice must allow that."
_FALLBACK = 'torch.compile(module, backend="meshfold") leaves to PyTorch what meshfold cannot take.'


class TorchModule(ModelSource):
    def __init__(self, source: Any) -> None:
        self.source = _load(Path(source)) if isinstance(source, str | os.PathLike) else source
        is_file, is_exported = self.source is not source, isinstance(self.source, ExportedProgram)
        self.name = Path(source).stem if is_file else "model" if is_exported else type(source).__name__
        self.program = self.source if is_exported else None
        self.results: list[Any] = []
        """For each leaf of what it returns: a Tensor if it is computed, and otherwise its value."""

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """By the exported program's names for the leaves of the arguments. Those of a program may be left out."""
        if self.program is None:
            self.program = self._export(args, kwargs)
        examples = _examples(self.program)
        if not args and kwargs.keys() <= examples.keys():
            return examples | dict(kwargs)
        return dict(zip(examples, _leaves(self.program.call_spec.in_spec, args, kwargs, self.name), strict=True))

    def declared(self, arguments: Mapping[str, Any]) -> Mapping[str, Tensor]:
        examples = _examples(self.program) if self.program else {}
        return {name: x for name, x in examples.items() if isinstance(x, Tensor)}

    def takes(self, keyword: str) -> bool:
        return keyword in (
            _examples(self.program) if self.program else inspect.signature(self.source.forward).parameters
        )

    def _export(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        owned = [*self.source.parameters(), *self.source.buffers()]
        device = "meta" if any(each.is_meta for each in owned) else "cpu"
        return export(self.source, self.name, args, kwargs, device, _FALLBACK)

    def to_graph(self, graph: Graph, arguments: Mapping[str, Any]) -> None:
        program = self.program
        assert program
        _check_ranges(program, arguments, self.name)
        for placeholder in inputs_of(program):
            _check_input(placeholder, arguments[placeholder.name], self.name)

        def as_input(name: str, tensor: Tensor) -> Node:
            return graph.input(name, tensor.sizes, tensor.dtype, _integers_of(arguments[name]))

        def as_owned(name: str, tensor: Any, is_changed: bool) -> Node:
            copy = tensor.detach().clone()
            if not is_changed:
                return weight_node(graph, name, copy)
            return graph.owned(name, copy.shape, type_of(copy.dtype), None if copy.is_meta else partial(as_array, copy))

        try:
            results = import_program(program, graph, described(arguments), as_input, as_owned)
        except (Unsupported, Untraceable) as reason:
            is_training = getattr(self.source, "training", False) and "dropout" in str(reason)
            remedy = "Call its eval() first." if is_training else _FALLBACK
            raise Error(f"{self.name} cannot be compiled whole: {reason}. {remedy}") from None
        graph.outputs += [each for each in results if isinstance(each, Node)]
        self.results = [Tensor(each.shape, each.dtype) if isinstance(each, Node) else each for each in results]

    def compiled(self, planned: PlannedModule, arguments: Mapping[str, Any]) -> Model:
        assert self.program
        return TorchModel(planned, described(arguments), self.results, *self.program.call_spec)


class TorchModel(Model):
    """It takes and returns what its module does."""

    def __init__(
        self, planned: PlannedModule, arguments: Mapping[str, Any], results: list[Any], taken: Any, returned: Any
    ) -> None:
        super().__init__(planned)
        self._arguments, self._results, self._taken, self._returned = arguments, results, taken, returned

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchModel, (self._planned, self._arguments, self._results, self._taken, self._returned)

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], execute: Execute | None) -> Any:
        module = self._interface
        if not args and kwargs.keys() == module.parameters.keys():
            given = dict(kwargs)
        else:
            given = dict(zip(self._arguments, _leaves(self._taken, args, kwargs, module.name), strict=True))
        for name in given.keys() - module.parameters.keys():
            check_argument(name, given[name], self._arguments[name])
        computed = iter(self._results_for({name: given[name] for name in module.parameters}, execute))
        lengths = lengths_in(module, given)
        leaves = [next(computed) if isinstance(x, Tensor) else sizes_at([x], lengths)[0] for x in self._results]
        return tuple(leaves) if execute else pytree.tree_unflatten(leaves, self._returned)


def _load(path: Path) -> Any:
    logging.getLogger("torch.export").setLevel(logging.ERROR)  # It logs a traceback for each format that it tries.
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # Each layer of the archive has errors of its own.
        raise Error(f"{path} is damaged, or is not what torch.export.save writes. Export it again.") from error


def _examples(program: Any) -> dict[str, Any]:
    """A dimension that may vary has the size that it was exported with."""
    examples = {}
    for spec, placeholder in zip(program.graph_signature.input_specs, program.graph.nodes, strict=False):
        if spec.kind is InputKind.USER_INPUT:
            value = placeholder.meta.get("val", getattr(spec.arg, "value", None))
            examples[placeholder.name] = (
                Tensor(list(map(_usual_size, value.shape)), value.dtype) if is_torch(value) else value
            )
    return examples


def _usual_size(size: Any) -> int:
    return (
        size if isinstance(size, int) else int(size.node.hint or size.node.shape_env.bound_sympy(size.node.expr).lower)
    )


def _check_input(placeholder: Any, given: Any, model: str) -> None:
    exported = placeholder.meta.get("val")
    if not is_torch(exported):
        is_same = not is_tensor(given) and (given == exported or not isinstance(exported, int | float | str))
    else:
        sizes = zip(describe(given).sizes, exported.shape, strict=False) if is_tensor(given) else ()
        is_same = is_tensor(given) and (len(given.shape), describe(given).dtype) == (
            exported.ndim,
            type_of(exported.dtype),
        )
        is_same &= all(size == wanted for size, wanted in sizes if isinstance(wanted, int))
    if not is_same:
        shown = describe(given) if is_tensor(given) else given
        wanted = f"{'x'.join(map(str, exported.shape))}:{type_of(exported.dtype)}" if is_torch(exported) else exported
        raise Error(f"{placeholder.name} is {shown}, but {model} was exported for {wanted}. Export it again.")


def _check_ranges(program: Any, arguments: Mapping[str, Any], model: str) -> None:
    """The program is right only for the sizes that it was exported for."""
    sizes: dict[Any, Any] = {}
    for placeholder in program.graph.find_nodes(op="placeholder"):
        exported, given = placeholder.meta.get("val"), arguments.get(placeholder.name)
        if given is None or not (is_tensor(given) and is_torch(exported)):
            continue
        for wanted, size in zip(exported.shape, describe(given).sizes, strict=False):
            if isinstance(wanted, int):
                continue
            symbol = wanted.node.expr
            allowed, place = program.range_constraints.get(symbol), f"{placeholder.name} is {describe(given)}"
            if allowed is not None and not _is_within(size, allowed):
                span = f"{allowed.lower} to {allowed.upper}".replace("to int_oo", "or more")
                raise Error(f"{place}, but {model} was exported for {span} in place of {size}. {_IN_RANGE}")
            if sizes.setdefault(symbol, size) != size:
                raise Error(f"{place}, but {model} needs {sizes[symbol]} in place of {size}, as in an earlier input.")


def _is_within(size: Any, allowed: Any) -> bool:
    # PyTorch takes sizes to be at least 2 while it traces, and lets 0 and 1 pass afterwards.
    least = allowed.lower if allowed.lower > 2 else 0
    return bool(least <= getattr(size, "min", size) and capacity(size) <= allowed.upper)


def _leaves(structure: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], model: str) -> list[Any]:
    """Keywords may come in any order."""
    positional, keywords = structure.child(0), structure.child(1)
    ordered = {name: kwargs[name] for name in keywords.context if name in kwargs} | dict(kwargs)
    leaves, found = pytree.tree_flatten((args, ordered))
    if found != structure:
        wanted = ", ".join([f"{positional.num_children} by position", *keywords.context])
        raise Error(f"{model} takes its arguments as it did when it was traced: {wanted}. Pass them so.")
    return list(leaves)


def _integers_of(value: Any) -> Any:
    """Lookups are timed on these, and an emitted check runs on them."""
    has_values = not isinstance(value, Tensor) and not getattr(value, "is_meta", False)
    return as_array(value).copy() if has_values and describe(value).dtype.is_integer else None
