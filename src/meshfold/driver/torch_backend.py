"""`torch.compile(model, backend="meshfold", options={"target": "cpu"})`, for inference.

A model is planned at its first call with each set of shapes. PyTorch does not count every change to a tensor, so
buffers are state, which each call reads afresh. Parameters are constants only where that is safe: see `_Freezing`.
"""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import fx

from meshfold.driver.model import Model, module_of, new_graph
from meshfold.driver.planner import Planner
from meshfold.driver.settings import Settings
from meshfold.errors import Error
from meshfold.frontends.graph.importers.aten_graph import Run, partition
from meshfold.frontends.graph.importers.aten_tracing import Untraceable, as_traced, is_update, trace
from meshfold.frontends.launching import as_array, as_torch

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
    target, planned, freeze = given.pop("target", "cpu"), given.pop("planned", []), given.pop("freeze", None)
    settings = Settings.of(given, "option", "torch.compile", _OWN_OPTIONS)
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    owned = [_is_owned(example, node) for example, node in zip(examples, placeholders, strict=True)]
    freezing = _freezing(freeze, Planner(target, settings))
    frozen = [isinstance(example, torch.nn.Parameter) and freezing is not _Freezing.NEVER for example in examples]
    if Planner(target, settings).replays_release:
        # Parameters and buffers were then all constants, and its plans are for the launches that this gives.
        frozen, freezing = owned, _Freezing.CHECKED
    programs: dict[object, _Program | None] = {}

    def compile_for(arguments: Sequence[Any]) -> "_Program | None":
        try:
            program = _Program(module, arguments, owned, frozen, freezing, partial(Planner, target, settings))
        except Untraceable as reason:
            warnings.warn(f"meshfold leaves to PyTorch a graph that it cannot trace: {reason}", stacklevel=3)
            return None
        planned.extend(program.models.values())
        return program

    def run(*given: Any) -> Any:
        arguments = as_traced(module, given)
        key = tuple(map(_key, arguments, frozen))
        if key not in programs or ((program := programs[key]) and program.is_stale()):
            if len(programs) == _MOST_SHAPES:
                del programs[next(iter(programs))]
            programs[key] = compile_for(arguments)
        tensors = [x for x in arguments if torch.is_tensor(x)]
        if not (program := programs[key]) or any(x.is_meta for x in tensors):  # Those have only shapes to give.
            return module(*given)
        if program.changes_shared_memory(tensors):
            warnings.warn("meshfold leaves to PyTorch a graph that changes an input which shares memory.", stacklevel=2)
            return module(*given)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return _WithoutGradient.apply(program, *tensors)
        return program(tensors)

    return run


def _freezing(freeze: bool | None, planner: Planner) -> _Freezing:
    if freeze is not None:
        return _Freezing.TRUSTED if freeze else _Freezing.NEVER
    return _Freezing.NEVER if planner.machine.is_native else _Freezing.CHECKED


def _key(argument: Any, is_frozen: bool) -> object:
    """Equal for arguments that one program serves."""
    if not torch.is_tensor(argument):
        return repr(argument)
    form = argument.shape, argument.stride(), argument.dtype
    if not is_frozen:
        return form
    return form, argument.data_ptr(), 0 if argument.is_inference() else argument._version


def _is_owned(example: Any, placeholder: Any) -> bool:
    """Whether this is a parameter or a buffer."""
    static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(example, torch.nn.Parameter) or (bool(static) and torch.is_tensor(example))


class _Program:
    """A graph for one set of shapes: Models, and between them the operators that are left to PyTorch."""

    def __init__(
        self,
        module: Any,
        arguments: Sequence[Any],
        owned: Sequence[bool],
        frozen: Sequence[bool],
        freezing: _Freezing,
        planner: Callable[[], Planner],
    ) -> None:
        self.traced = trace(module, arguments)
        nodes = self.traced.graph.nodes
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        self.held = {node: getattr(self.traced, node.target) for node in nodes if node.op == "get_attr"}
        changed = {node.args[0] for node in nodes if is_update(node)}
        self.changed = [number for number, node in enumerate(self.inputs) if node in changed]

        places = [place for place, argument in enumerate(arguments) if torch.is_tensor(argument)]
        unchanged = {node: place for node, place in zip(self.inputs, places, strict=True) if node not in changed}
        self.weights = {node: arguments[place] for node, place in unchanged.items() if frozen[place]}
        """Kept, so that no other tensor takes the address of one."""
        state = {node: arguments[place] for node, place in unchanged.items() if owned[place] and not frozen[place]}
        literals = {node: x for node, x in self.held.items() if torch.is_tensor(x)}
        watched = literals | (self.weights if freezing is _Freezing.CHECKED else {})
        self.digests = [(x, _digest(x)) for x in watched.values()]

        first = planner()
        self.parts, left = partition(self.traced, self.weights | literals, state, lambda: new_graph("model", first))
        self.models = {id(part): _model(part, planner()) for part in self.parts if isinstance(part, Run)}
        if left:
            warnings.warn(f"meshfold leaves these operators to PyTorch: {', '.join(left)}.", stacklevel=2)

    def is_stale(self) -> bool:
        return any(_digest(x) != digest for x, digest in self.digests)

    def changes_shared_memory(self, tensors: Sequence[Any]) -> bool:
        """The trace takes the inputs to be apart."""
        starts = [x.untyped_storage().data_ptr() for x in tensors] if self.changed else []
        return any(starts.count(starts[number]) > 1 for number in self.changed)

    def __call__(self, tensors: Sequence[Any]) -> Any:
        values = dict(zip(self.inputs, tensors, strict=True)) | self.held
        for part in self.parts:
            if isinstance(part, Run):
                arrays = {name: as_array(values[node]) for name, node in part.inputs.items()}
                results = self.models[id(part)].compute(arrays)
                values.update(zip(part.outputs, map(_with_strides, results, part.outputs), strict=True))
            elif part.op == "output":
                return fx.node.map_arg(part.args[0], values.__getitem__)
            else:
                args, kwargs = fx.node.map_arg((part.args, part.kwargs), values.__getitem__)
                with torch.no_grad():
                    values[part] = part.target(*args, **kwargs)
        raise AssertionError("a traced graph ends with its output")


def _model(run: Run, planner: Planner) -> Model:
    return Model(planner.plan_module(module_of(run.graph, planner)))


def _digest(tensor: Any) -> bytes:
    if tensor.device.type != "cpu" or tensor.layout is not torch.strided:
        return b""  # No Model takes it.
    flat = tensor.detach().resolve_conj().reshape(-1).contiguous()
    return hashlib.sha256(flat.view(torch.uint8).numpy() if flat.numel() else b"").digest()


def _with_strides(array: Any, node: Any) -> Any:
    """What follows a graph may count on the strides that PyTorch would have given."""
    result, example = as_torch(array), node.meta["val"]
    if example.is_contiguous():
        return result
    return torch.empty_strided(example.shape, example.stride(), dtype=result.dtype).copy_(result)


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, program: _Program, *tensors: Any) -> Any:
        return tuple(program(tensors))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise Error("meshfold compiles models for inference, and has no gradients. Train with another backend.")
