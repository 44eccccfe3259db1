"""Models: what their sources share, an ONNX file as one, and a compiled model, which runs from its Module."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshfold.driver import saving
from meshfold.driver.across import given_parts
from meshfold.driver.arguments import by_name, check_argument, lengths_in
from meshfold.driver.compiled import Compiled
from meshfold.driver.planner import Planner
from meshfold.driver.running import Execute, Runner
from meshfold.driver.settings import PathLike
from meshfold.dtypes import Array, Tensor, as_dtype
from meshfold.errors import Error, missing_extra
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.module import to_module
from meshfold.frontends.graph.nodes import UNLIMITED
from meshfold.frontends.graph.purpose import Purpose
from meshfold.frontends.launching import as_array, as_torch, check_written, is_tensor, is_torch
from meshfold.ir.lengths import Lengths
from meshfold.ir.module import Module, Role
from meshfold.plan.transfers import walks_transfers
from meshfold.report.layers import describe_layers
from meshfold.search.module import PlannedModule
from meshfold.search.narrowing import narrowed
from meshfold.search.panels import in_panels


class Model(Compiled):
    def __init__(self, planned: PlannedModule) -> None:
        super().__init__(planned)
        self._runner = Runner(planned)
        module = self._interface
        self._given = {
            name: module.variables[name].source_name or name for name in module.having(Role.INPUT, Role.STATE)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._planned,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs, None)

    def save(self, path: PathLike) -> None:
        saving.save(self._planned, Path(path))

    def compute(self, arrays: Mapping[str, Array], lengths: Lengths) -> list[Array]:
        """The results, for inputs, state and lengths that are known to fit, by the source's names for them."""
        return self._runner.run({name: arrays[source_name] for name, source_name in self._given.items()}, None, lengths)

    def _describe(self) -> str:
        return describe_layers(self._longest)

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], execute: Execute | None) -> Any:
        module = self._interface
        # The keywords that it was compiled with may be passed again, and some of those name no input.
        named = by_name(module.name, module.parameters, args, kwargs)
        given = {name: value for name, value in named.items() if name in module.parameters}
        if given.keys() != module.parameters.keys():
            names = ", ".join(given) or "nothing"
            raise Error(f"{module.name} takes {', '.join(module.parameters)}, and was given {names}.")
        if unread := [name for name, value in named.items() if name not in given and is_tensor(value)]:
            warnings.warn(f"{module.name} takes {', '.join(given)}, and ignores {', '.join(unread)}.", stacklevel=3)
        results = self._results_for(given, execute)
        return results[0] if len(results) == 1 else tuple(results)

    def _results_for(self, given: Mapping[str, Any], execute: Execute | None) -> list[Any]:
        module = self._interface
        module.require_values("run")
        lengths = lengths_in(module, given)
        arrays = {name: self._checked(name, value, lengths) for name, value in given.items()}
        for name in arrays.keys() & self._runner.written:
            check_written(name, arrays, module.name)
        results = self._runner.run(arrays, execute, lengths)
        return list(map(as_torch, results)) if any(map(is_torch, given.values())) else results

    def _checked(self, name: str, value: Any, lengths: Lengths) -> Array:
        module = self._interface
        declared = module.parameters[name]
        try:
            tensor = value if is_tensor(value) else np.asarray(value, declared.dtype.numpy)
        except (TypeError, ValueError):
            raise Error(
                f"{name} is a {type(value).__name__}, and {module.name} takes {declared}. Pass an array."
            ) from None
        check_argument(name, tensor, declared, lengths)
        if name in module.assumed and not np.array_equal(as_array(tensor), module.examples[name]):
            raise Error(f"{name} decides a shape, and is not what this was compiled for. Compile it again.")
        return as_array(tensor)


def new_graph(name: str, planner: Planner) -> Graph:
    """A baseline stands for a runtime that launches each operator by itself.

    A plan of release 0.1 is for the launches that it made: without limits, and with an image's channels first.
    """
    fuses = not planner.settings.baseline
    if planner.replays_release:
        return Graph(name, Purpose(fuses, UNLIMITED))
    machine = planner.machine
    if planner.settings.winograd and not machine.is_native:
        raise Error(f"winograd needs products in f32, as a processor has, and {machine.name} is none. Leave it out.")
    purpose = Purpose(
        fuses,
        run_alignment=machine.memory(machine.leaf).alignment * walks_transfers(machine),
        is_for_vectors=machine.is_native,
        uses_winograd=planner.settings.winograd,
        batch_parts=given_parts(planner) * (planner.mesh.count if planner.mesh else 1),
        integer_bits=planner.precision.integer_bits,
    )
    return Graph(name, purpose)


def module_of(graph: Graph, planner: Planner, owns_state: bool = True) -> Module:
    module = to_module(graph, planner.machine, as_dtype(planner.options.accumulate))
    module = narrowed(module, planner.machine, planner.precision, owns_state)
    planner.precision.check_integers(graph.quantised)
    return in_panels(module, planner.machine) if planner.machine.is_native and not graph.is_as_released else module


class ModelSource(ABC):
    name: str

    @abstractmethod
    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]: ...

    def omitted(self, arguments: Mapping[str, Any]) -> dict[str, tuple[Tensor, int]]:
        """Inputs that need not be given, each with a limit for its integers. Every table holds 0 and 1."""
        return {name: (tensor, 2) for name, tensor in self.declared(arguments).items() if name not in arguments}

    def declared(self, arguments: Mapping[str, Any]) -> Mapping[str, Tensor]:
        """The inputs whose shapes follow from the model."""
        return {}

    @abstractmethod
    def to_graph(self, graph: Graph, arguments: Mapping[str, Any]) -> None: ...

    def to_module(self, arguments: Mapping[str, Any], planner: Planner) -> Module:
        graph = new_graph(self.name, planner)
        self.to_graph(graph, arguments)
        return module_of(graph, planner)

    @abstractmethod
    def takes(self, keyword: str) -> bool: ...

    def planned(self, arguments: Mapping[str, Any], planner: Planner) -> PlannedModule:
        planner = planner.by_chip()
        with planner.show(f"tracing {self.name}"):
            module = self.to_module(arguments, planner)
        return planner.plan_module(module)

    def compiled(self, planned: PlannedModule, arguments: Mapping[str, Any]) -> Compiled:
        return Model(planned)

    def sample(self, planned: PlannedModule, weights: dict[str, Array], arguments: Mapping[str, Any]) -> list[Array]:
        """The results by which storage types are judged, with these values in place of some weights'."""
        module = planned.module.interface
        for name in module.parameters:
            if not is_tensor(arguments.get(name)) or isinstance(arguments[name], Tensor):
                raise Error(f"storage auto measures errors on the inputs' values, and {name} has none. Pass an array.")
        state = {name: x.value() for name, x in module.variables.items() if x.role is Role.STATE and x.value}
        given = {name: as_array(arguments[name]) for name in module.parameters}
        return Runner(planned, weights).run({name: array.copy() for name, array in (given | state).items()})


class OnnxFile(ModelSource):
    def __init__(self, path: PathLike) -> None:
        with missing_extra("onnx", "reading ONNX models"):
            from meshfold.frontends.graph.importers import onnx_model
        self.importer = onnx_model
        self.place, self.name = os.fspath(path), Path(path).stem
        self.model = onnx_model.load(Path(path))

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return by_name(self.place, (each.name for each in self.importer.inputs_of(self.model)), args, kwargs)

    def takes(self, keyword: str) -> bool:
        return keyword in self.dimensions or any(each.name == keyword for each in self.importer.inputs_of(self.model))

    @property
    def dimensions(self) -> set[str]:
        """The names of the symbolic ones."""
        inputs = self.importer.inputs_of(self.model)
        return {dim.dim_param for each in inputs for dim in each.type.tensor_type.shape.dim if dim.dim_param}

    def declared(self, arguments: Mapping[str, Any]) -> Mapping[str, Tensor]:
        return self.importer.declare(self.model, arguments, self.place)

    def to_graph(self, graph: Graph, arguments: Mapping[str, Any]) -> None:
        self.importer.to_graph(self.model, graph, self.declared(arguments), arguments)
