"""`torch.compile(model, backend="meshfold", options={"target": "cpu"})`, for inference.

A model is planned at its first call, and again when its shapes outgrow that (`torch_lengths.py`).
PyTorch does not count every change to a tensor, so buffers are state, which each call reads afresh. Parameters are
constants only where that is safe: see `_Freezing`.
"""

import hashlib
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import fx

from meshfold.driver.model import Model, module_of, new_graph
from meshfold.driver.planner import Planner
from meshfold.driver.settings import Settings
from meshfold.driver.torch_lengths import FIXED, History, Place, Varying
from meshfold.dtypes import Tensor
from meshfold.errors import Error
from meshfold.frontends.graph.importers.aten_graph import Run, is_size, partition
from meshfold.frontends.graph.importers.aten_symbols import Symbols
from meshfold.frontends.graph.importers.aten_tracing import Untraceable, as_traced, is_traced, is_update, trace
from meshfold.frontends.launching import as_array, as_torch
from meshfold.ir.lengths import Dim, Lengths, Undecided, sizes_at, varies

_MOST_SHAPES = 16
_OWN_OPTIONS = ("target", "planned", "freeze")


class _Freezing(Enum):
    """Whether parameters are constants, which can be folded and packed ahead of time."""

    NEVER = "they are state. On a processor, reading them all to be sure would cost as much as the call"
    CHECKED = "they are constants, and each call compares all their bytes with those that were compiled"
    TRUSTED = "the user says that they change only in ways that PyTorch counts"


def backend(
    module: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` asks Inductor for more or less effort. Ours is the `tune` option, so any mode is taken."""
    given = dict(options or {})
    target, planned, freeze = given.pop("target", "cpu"), given.pop("planned", None), given.pop("freeze", None)
    settings = Settings.of(given, "option", "torch.compile", _OWN_OPTIONS)
    if settings.storage == "auto":
        raise Error("torch.compile cannot select storage types. Find them with mf.compile, and give them as `storage`.")
    return _Graph(module, examples, partial(Planner, target, settings), freeze, planned).run


class _Graph:
    """One of Dynamo's graphs, with a program for each range of shapes that it has lately been called with."""

    def __init__(
        self,
        module: Any,
        examples: Sequence[Any],
        new_planner: Callable[[], Planner],
        freeze: bool | None,
        planned: list[Model] | None,
    ) -> None:
        """`planned` is the user's list, if there is one."""
        self.module, self.new_planner, self.planned = module, new_planner, planned
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        self.owned = [_is_owned(example, node) for example, node in zip(examples, placeholders, strict=True)]
        planner = new_planner()
        if planner.replays_release:
            # Parameters and buffers were then all constants, and its plans are for the launches that this gives.
            self.freezing, self.frozen = _Freezing.CHECKED, self.owned
        else:
            self.freezing = _freezing(freeze, planner)
            self.frozen = [isinstance(x, torch.nn.Parameter) and self.freezing is not _Freezing.NEVER for x in examples]
        self.can_vary = planner.replay is None
        """A stored plan is for the launches of fixed shapes."""
        self.history = History(placeholders, self.owned)
        self.programs: list[_Program] = []
        self.untraceable: set[object] = set()

    def run(self, *given: Any) -> Any:
        arguments = as_traced(self.module, given)
        found, tensors = self._program_for(arguments), [x for x in arguments if torch.is_tensor(x)]
        if not found or any(x.is_meta for x in tensors):  # Those have only shapes to give.
            return self.module(*given)
        program, lengths = found
        if program.changes_shared_memory(tensors):
            warnings.warn("meshfold leaves to PyTorch a graph that changes an input which shares memory.", stacklevel=2)
            return self.module(*given)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return _WithoutGradient.apply(partial(program, lengths), *tensors)
        return program(lengths, tensors)

    def _program_for(self, arguments: Sequence[Any]) -> "tuple[_Program, Lengths] | None":
        sizes = self.history.sizes(arguments)
        for program in reversed(self.programs):
            lengths = program.lengths_for(arguments, sizes)
            if lengths is not None and not program.is_stale():
                return program, lengths
        if (key := _key(arguments, self.frozen, FIXED)) in self.untraceable:
            return None
        try:
            program = self._compile(arguments, self.history.varying(sizes) if self.can_vary else FIXED)
        except Untraceable as reason:
            warnings.warn(f"meshfold leaves to PyTorch a graph that it cannot trace: {reason}", stacklevel=3)
            self.untraceable.add(key)
            return None
        kept = [each for each in self.programs if not program.replaces(each)]
        self.programs = [*kept, program][-_MOST_SHAPES:]
        if self.planned is not None:
            self.planned.extend(program.models.values())
        return program, program.varying.lengths(sizes) or {}

    def _compile(self, arguments: Sequence[Any], varying: Varying) -> "_Program":
        if varying.names:
            with suppress(Error, Untraceable):  # Whatever refuses these lengths, fixed shapes may still do.
                return _Program(self, arguments, varying)
        return _Program(self, arguments, FIXED)


def _freezing(freeze: bool | None, planner: Planner) -> _Freezing:
    if freeze is not None:
        return _Freezing.TRUSTED if freeze else _Freezing.NEVER
    return _Freezing.NEVER if planner.machine.is_native and not planner.settings.storage else _Freezing.CHECKED


def _key(arguments: Sequence[Any], frozen: Sequence[bool], varying: Varying) -> tuple[object, ...]:
    """Equal for arguments that one program serves, if their lengths fit it."""
    keys: list[object] = []
    varied = {place.argument for place in varying.names}
    for number, x in enumerate(arguments):
        if not torch.is_tensor(x):
            keys.append(None if number in varied else repr(x))
        elif number in varied:
            keys.append(
                (tuple(varying.names.get(Place(number, d), size) for d, size in enumerate(x.shape)), _order(x), x.dtype)
            )
        else:
            version = (x.data_ptr(), 0 if x.is_inference() else x._version) if frozen[number] else None
            keys.append((x.shape, x.is_contiguous() or x.stride(), x.dtype, version))
    return tuple(keys)


def _order(tensor: Any) -> tuple[int, ...]:
    """Its dimensions by their strides, the longest first."""
    strides = tensor.stride()
    return tuple(
        range(tensor.ndim) if tensor.is_contiguous() else sorted(range(tensor.ndim), key=lambda d: -strides[d])
    )


def _is_owned(example: Any, placeholder: Any) -> bool:
    """Whether this is a parameter or a buffer."""
    static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(example, torch.nn.Parameter) or (bool(static) and torch.is_tensor(example))


class _Program:
    """A graph for some shapes: Models, and between them the operators that are left to PyTorch."""

    def __init__(self, graph: _Graph, arguments: Sequence[Any], varying: Varying) -> None:
        module, owned, frozen = graph.module, graph.owned, graph.frozen
        planner, sizes = graph.new_planner().by_chip(), graph.history.sizes(arguments)
        self.frozen, self.key = frozen, _key(arguments, frozen, varying)
        self.symbols = symbols = Symbols(varying.capacities, varying.lengths(sizes))
        stand_ins = _stand_ins(arguments, varying, symbols)
        self.traced = trace(module, stand_ins)
        symbols.tighten()
        self.varying = varying._replace(capacities=symbols.maxima)
        nodes = self.traced.graph.nodes
        places = dict(zip(nodes, (place for place, x in enumerate(stand_ins) if is_traced(x)), strict=False))
        self.inputs = [node for node in places if not is_size(node)]
        self.held = {node: getattr(self.traced, node.target) for node in nodes if node.op == "get_attr"}
        self.sizes = {node: symbols.size(node.meta["val"]) for node in nodes if is_size(node)}
        changed = {node.args[0] for node in nodes if is_update(node)}
        self.changed = [number for number, node in enumerate(self.inputs) if node in changed]
        self.weights = {x: arguments[places[x]] for x in self.inputs if frozen[places[x]] and x not in changed}
        """Kept, so that no other tensor takes the address of one."""
        state = {x: arguments[places[x]] for x in self.inputs if owned[places[x]] and x not in self.weights}
        literals = {node: x for node, x in self.held.items() if torch.is_tensor(x)}
        watched = literals | (self.weights if graph.freezing is _Freezing.CHECKED else {})
        self.digests = [(x, _digest(x)) for x in watched.values()]
        names = [node.name for node in module.graph.nodes if node.op == "placeholder"]
        for node, place in places.items():
            node.meta["name"] = names[place]
        constants = self.weights | literals
        self.parts, left = partition(self.traced, constants, state, lambda: new_graph("model", planner), symbols)
        modules = {id(x): module_of(x.graph, planner, owns_state=False) for x in self.parts if isinstance(x, Run)}
        self.conditions = [
            *symbols.conditions,
            *symbols.equalities,
            *(x for each in modules.values() for x in each.requirements),
        ]
        if self.lengths_for(arguments, sizes) is None:
            raise Undecided("the lengths of this very call are not among those that its trace serves.")
        self.models = {key: Model(planner.plan_module(each)) for key, each in modules.items()}
        if left:
            warnings.warn(f"meshfold leaves these operators to PyTorch: {', '.join(left)}.", stacklevel=2)

    def lengths_for(self, arguments: Sequence[Any], sizes: Mapping[Place, int]) -> Lengths | None:
        """None unless it serves this call."""
        if (lengths := self.varying.lengths(sizes)) is None or _key(arguments, self.frozen, self.varying) != self.key:
            return None
        return lengths if all(test.with_dims(lengths).const for test in self.conditions) else None

    def replaces(self, other: "_Program") -> bool:
        """Whether that would only take up memory."""
        is_within = all(
            most <= self.varying.capacities[name]
            for name, most in other.varying.capacities.items()
            if name in self.varying.capacities
        )
        return other.key == self.key and is_within and not self.conditions

    def is_stale(self) -> bool:
        return any(_digest(x) != digest for x, digest in self.digests)

    def changes_shared_memory(self, tensors: Sequence[Any]) -> bool:
        """The trace takes the inputs to be apart."""
        starts = Counter(x.untyped_storage().data_ptr() for x in tensors) if self.changed else Counter()
        return any(starts[tensors[number].untyped_storage().data_ptr()] > 1 for number in self.changed)

    def __call__(self, lengths: Lengths, tensors: Sequence[Any]) -> Any:
        values = dict(zip(self.inputs, tensors, strict=True)) | self.held
        for number, node in enumerate(self.inputs if lengths else ()):
            # A tensor whose shape varies was traced as if it had no gaps, and a view of it may count on that.
            if not values[node].is_contiguous() and number not in self.changed and not _is_fixed(node):
                values[node] = values[node].clone()

        def value_of(node: Any) -> Any:
            return sizes_at([self.sizes[node]], lengths)[0] if node in self.sizes else values[node]

        for part in self.parts:
            if isinstance(part, Run):
                arrays = {name: as_array(values[node]) for name, node in part.inputs.items()}
                results = self.models[id(part)].compute(arrays, lengths)
                values.update(zip(part.outputs, map(_with_strides, results, part.outputs), strict=True))
                for node in part.changed:
                    torch.autograd.graph.increment_version(values[node])
            elif part.op == "output":
                return fx.node.map_arg(part.args[0], value_of)
            else:
                args, kwargs = fx.node.map_arg((part.args, part.kwargs), value_of)
                with torch.no_grad():
                    values[part] = part.target(*args, **kwargs)
        raise AssertionError("a traced graph ends with its output")


def _stand_ins(arguments: Sequence[Any], varying: Varying, symbols: Symbols) -> list[Any]:
    """With a symbol for each size that varies."""
    if varying is FIXED:
        return list(arguments)
    dims, stand_ins = {place: Dim(name, varying.capacities[name]) for place, name in varying.names.items()}, []
    for number, x in enumerate(arguments):
        if not torch.is_tensor(x):
            stand_ins.append(symbols.stand_in(dims[Place(number, None)]) if Place(number, None) in dims else x)
        elif x.device.type != "cpu" or x.layout is not torch.strided:
            raise Undecided("only plain tensors on the CPU can have lengths.")
        elif varies(shape := [dims.get(Place(number, d), size) for d, size in enumerate(x.shape)]):
            stand_ins.append(symbols.stand_in(Tensor(shape, x.dtype), _order(x)))
        else:
            stand_ins.append(symbols.mode.from_tensor(x.detach(), static_shapes=True))
    return stand_ins


def _is_fixed(node: Any) -> bool:
    return all(isinstance(size, int) for size in node.meta["val"].shape)


def _digest(tensor: Any) -> bytes:
    if tensor.device.type != "cpu" or tensor.layout is not torch.strided:
        return b""  # No Model takes it.
    flat = tensor.detach().resolve_conj().reshape(-1).contiguous()
    return hashlib.sha256(flat.view(torch.uint8).numpy() if flat.numel() else b"").digest()


def _with_strides(array: Any, node: Any) -> Any:
    """What follows a graph may count on the strides that PyTorch would have given."""
    result, example = as_torch(array), node.meta["val"]
    if _is_fixed(node) and all(isinstance(stride, int) for stride in example.stride()):
        is_plain = example.is_contiguous()
        return (
            result
            if is_plain
            else torch.empty_strided(example.shape, example.stride(), dtype=result.dtype).copy_(result)
        )
    strides = [getattr(getattr(stride, "node", None), "hint", stride) for stride in example.stride()]
    order = sorted(range(result.ndim), key=lambda d: -strides[d])
    return (
        result
        if result.permute(order).is_contiguous()
        else torch.empty_permuted(result.shape, order, dtype=result.dtype).copy_(result)
    )


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, program: Callable[[Sequence[Any]], Any], *tensors: Any) -> Any:
        return tuple(program(tensors))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise Error("meshfold compiles models for inference, and has no gradients. Train with another backend.")
