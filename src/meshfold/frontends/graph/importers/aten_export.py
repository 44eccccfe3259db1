"""Exports a module with `torch.export`, and imports the whole of such a program into a graph."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from meshfold.dtypes import BlockFloat, Tensor
from meshfold.errors import Error
from meshfold.frontends.graph.graph import Graph, Unsupported, type_of
from meshfold.frontends.graph.importers.aten_graph import translate
from meshfold.frontends.graph.importers.aten_symbols import Symbols, usual_length
from meshfold.frontends.graph.importers.aten_tracing import first_line, is_update, on_cpu, trace
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.launching import describe, is_tensor
from meshfold.ir.lengths import Length, dims_of, sizes_at


def export(module: Any, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], device: str, remedy: str) -> Any:
    """Tensors may be `mf.Tensor`s. Tracing looks only at shapes, so their stand-ins' memory is never touched."""
    shapes = torch.export.ShapesCollection()

    def stand_in(value: Any) -> Any:
        if not is_tensor(value):
            return value
        tensor = describe(value)
        if isinstance(tensor.dtype, BlockFloat):
            raise Error(f"an input is {tensor.dtype}, which PyTorch lacks. Pass bf16.")
        usual = sizes_at(tensor.sizes, {key: usual_length(most) for key, most in dims_of(tensor.sizes).items()})
        blank = torch.empty(usual, dtype=getattr(torch, tensor.dtype.numpy_name), device=device)
        if varying := [d for d, size in enumerate(tensor.sizes) if isinstance(size, Length)]:
            shapes[blank] = dict.fromkeys(varying, torch.export.Dim.AUTO)
        return blank

    stand_ins = pytree.tree_map(stand_in, (args, dict(kwargs)))
    try:
        with torch.no_grad():
            return torch.export.export(module, *stand_ins, dynamic_shapes=shapes if len(shapes) else None, strict=False)
    except Error:
        raise
    except Exception as error:  # It runs the user's code, which may raise anything.
        reason = first_line(error)
        if "Cache'>" in reason:
            raise Error(f"{name} returns a cache, which is no tensor. Pass use_cache=False.") from error
        if len(shapes):
            remedy = f"If it cannot take lengths so long, lower their maxima. {remedy}"
        raise Error(f"torch.export cannot trace {name}: {type(error).__name__}: {reason}. {remedy}") from error


def inputs_of(program: Any) -> list[Any]:
    """The placeholders that a caller gives."""
    specs = zip(program.graph_signature.input_specs, program.graph.nodes, strict=False)
    return [placeholder for spec, placeholder in specs if spec.kind is InputKind.USER_INPUT]


def import_program(
    program: Any,
    graph: Graph,
    arguments: Mapping[str, Any],
    as_input: Callable[[str, Tensor], Node],
    as_owned: Callable[[str, Any, bool], Node],
) -> list[Any]:
    """Its results, with a node for each tensor. `arguments` has a Tensor or a value for each of `inputs_of`.

    `as_owned` makes the node of a parameter or a buffer from its name, itself, and whether the program changes it.
    """
    signature, owned = program.graph_signature, program.state_dict | program.constants
    symbols = Symbols(dims_of(size for x in arguments.values() if isinstance(x, Tensor) for size in x.sizes))
    placeholders = list(zip(signature.input_specs, program.graph.nodes, strict=False))
    given = [arguments[x.name] if spec.kind is InputKind.USER_INPUT else owned[spec.target] for spec, x in placeholders]
    stand_ins = [symbols.stand_in(describe(value)) if is_tensor(value) else value for value in given]
    traced = trace(on_cpu(program.graph_module), stand_ins)
    _check_lengths(symbols, graph.name)
    # A program that has been made functional returns what it changes, before its results.
    returned = [spec.target for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT]
    changed = {node.args[0] for node in traced.graph.nodes if is_update(node)}
    tensors = [(*each, value) for each, value in zip(placeholders, given, strict=True) if is_tensor(value)]
    makers: dict[Any, Callable[[], Node]] = {}
    targets: dict[str, Node] = {}
    for node, (spec, placeholder, value) in zip(traced.graph.nodes, tensors, strict=False):
        is_input, is_changed = spec.kind is InputKind.USER_INPUT, node in changed or spec.target in returned
        if is_input:
            example = node.meta["val"]
            make = partial(as_input, placeholder.name, Tensor(symbols.shape(example), type_of(example.dtype)))
        else:
            make = partial(as_owned, spec.target, value, is_changed)
        makers[node] = cache(make)
        if is_input or is_changed:  # These are made even if nothing reads them. A weight is made only if it is used.
            targets[spec.target or placeholder.name] = makers[node]()
    if not set(returned) <= targets.keys():
        raise Unsupported("it has effects other than on tensors")
    results = translate(traced, graph, makers, symbols)
    graph.updates |= {targets[name]: value for name, value in zip(returned, results, strict=False)}
    for condition in symbols.conditions:
        graph.require(condition)
    return results[len(returned) :]


def _check_lengths(symbols: Symbols, model: str) -> None:
    for name, most in symbols.maxima.items():
        if symbols.is_fixed(name) and most > 2:
            raise Error(f"{model} works for only one size where {name} stands. Give that size as a number.")
        if symbols.limit(name) < most:
            raise Error(
                f"{name} goes up to {most:,}, and {model} takes at most {symbols.limit(name):,.0f}. Lower its maximum."
            )
