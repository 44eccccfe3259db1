"""`torch.compile(model, backend="meshfold", options={"target": "cpu"})`, for inference.

A model is planned at its first call with each set of shapes. Its parameters and buffers are taken as constants, so
it is planned again, from the cache, if one of them is changed or replaced.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from meshfold.dtypes import Array
from meshfold.errors import Error, unknown
from meshfold.frontends.launching import as_array, as_torch
from meshfold.graph.graph import Graph
from meshfold.graph.importers.aten_graph import Run, partition
from meshfold.graph.importers.aten_tracing import is_update, trace
from meshfold.models import Model
from meshfold.planner import Planner

_MOST_SHAPES = 16


def backend(module: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    steering = dict(options or {})
    target, planned = steering.pop("target", "cpu"), steering.pop("planned", [])
    for name in steering.keys() - (known := Planner.__init__.__kwdefaults__ or {}).keys():
        raise unknown("option", name, ["target", "planned", *known], "torch.compile")
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    fixed = [_is_weight(example, node) for example, node in zip(examples, placeholders, strict=True)]
    programs: dict[object, _Program] = {}

    def run(*arguments: Any) -> Any:
        key, tensors = tuple(map(_key, arguments, fixed)), [x for x in arguments if torch.is_tensor(x)]
        if key not in programs or programs[key].is_stale():
            if len(programs) == _MOST_SHAPES:
                del programs[next(iter(programs))]
            programs[key] = _Program(module, arguments, fixed, lambda: Planner(target, **steering))
            planned.extend(programs[key].models.values())
        if programs[key].changes_shared_memory(tensors):
            warnings.warn("meshfold leaves to PyTorch a graph that changes an input which shares memory.", stacklevel=2)
            return module(*arguments)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return _WithoutGradient.apply(programs[key], *tensors)
        return programs[key](tensors)

    return run


def _key(argument: Any, is_weight: bool) -> object:
    if is_weight:
        return argument.data_ptr(), 0 if argument.is_inference() else argument._version
    return (argument.shape, argument.stride(), argument.dtype) if torch.is_tensor(argument) else argument


def _is_weight(example: Any, placeholder: Any) -> bool:
    static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(example, torch.nn.Parameter) or (bool(static) and torch.is_tensor(example))


class _Program:
    def __init__(
        self, module: Any, arguments: Sequence[Any], fixed: Sequence[bool], planner: Callable[[], Planner]
    ) -> None:
        self.traced = trace(module, arguments)
        self.inputs = [node for node in self.traced.graph.nodes if node.op == "placeholder"]
        given = [(x, is_weight) for x, is_weight in zip(arguments, fixed, strict=True) if torch.is_tensor(x)]
        self.held = {
            node: getattr(self.traced, node.target) for node in self.traced.graph.nodes if node.op == "get_attr"
        }
        changed = {node.args[0] for node in self.traced.graph.nodes if is_update(node)}
        self.changed = [number for number, node in enumerate(self.inputs) if node in changed]
        self.weights = {
            node: x
            for node, (x, is_weight) in zip(self.inputs, given, strict=True)
            if is_weight and node not in changed
        }
        """Kept, so that no other tensor takes the address of one."""
        constants = {node: x for node, x in (self.weights | self.held).items() if torch.is_tensor(x)}
        self.corners = [(view := _corners(x), view.tobytes()) for x in self.weights.values() if _is_readable(x)]
        fuses = not planner().baseline
        self.parts, left = partition(self.traced, constants, lambda: Graph("model", fuses))
        self.models = {id(part): Model(part.graph, planner()) for part in self.parts if isinstance(part, Run)}
        if left:
            warnings.warn(f"meshfold leaves these operators to PyTorch: {', '.join(left)}.", stacklevel=2)

    def is_stale(self) -> bool:
        """PyTorch counts no change that is made through `.data`, but nearly any shows in a weight's corners."""
        return any(view.tobytes() != seen for view, seen in self.corners)

    def changes_shared_memory(self, tensors: Sequence[Any]) -> bool:
        """The trace takes the inputs to be apart."""
        starts = [x.untyped_storage().data_ptr() for x in tensors] if self.changed else []
        return any(starts.count(starts[number]) > 1 for number in self.changed)

    def __call__(self, tensors: Sequence[Any]) -> Any:
        values = dict(zip(self.inputs, tensors, strict=True)) | self.held
        for part in self.parts:
            if isinstance(part, Run):
                results = self.models[id(part)].compute([as_array(values[node]) for node in part.inputs])
                values.update(zip(part.outputs, map(_with_strides, results, part.outputs), strict=True))
            elif part.op == "output":
                return fx.node.map_arg(part.args[0], values.__getitem__)
            else:
                args, kwargs = fx.node.map_arg((part.args, part.kwargs), values.__getitem__)
                with torch.no_grad():
                    values[part] = part.target(*args, **kwargs)
        raise AssertionError("a traced graph ends with its output")


def _is_readable(weight: Any) -> bool:
    return bool(weight.device.type == "cpu" and weight.layout is torch.strided and weight.element_size() <= 8)


def _corners(weight: Any) -> Array:
    bits = weight.detach().view(getattr(torch, f"int{8 * weight.element_size()}")).numpy()
    corners: Array = bits[(*(slice(None, None, max(size - 1, 1)) for size in bits.shape), ...)]
    return corners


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
