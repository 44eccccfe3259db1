"""Models: what their sources share, an ONNX file as one, and a compiled model, which runs from its Module."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshfold.driver.compiled import Compiled, check_argument
from meshfold.driver.planner import Planner
from meshfold.driver.running import Execute, Runner
from meshfold.driver.settings import PathLike
from meshfold.dtypes import Array, Tensor, as_dtype
from meshfold.errors import Error, missing_extra
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.module import to_module
from meshfold.frontends.graph.nodes import UNLIMITED
from meshfold.frontends.launching import as_array, as_torch, is_tensor, is_torch
from meshfold.ir.module import Module, Role
from meshfold.plan.transfers import walks_transfers
from meshfold.report.layers import describe_layers
from meshfold.search.module import PlannedModule


class Model(Compiled):
    def __init__(self, planned: PlannedModule) -> None:
        super().__init__(planned)
        self._runner = Runner(planned)
        variables = planned.module.variables
        given = planned.module.having(Role.INPUT, Role.STATE)
        self._given = {name: variables[name].source_name or name for name in given}

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._planned,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs, None)

    def compute(self, arrays: Mapping[str, Array]) -> list[Array]:
        """The results, for inputs and state that are known to fit, by the source's names for them."""
        return self._runner.run({name: arrays[source_name] for name, source_name in self._given.items()})

    def _describe(self) -> str:
        return describe_layers(self._planned)

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], execute: Execute | None) -> Any:
        module = self._planned.module
        given = dict(zip(module.parameters, args, strict=False))
        given |= {name: value for name, value in kwargs.items() if name in module.parameters}
        if len(args) > len(module.parameters) or given.keys() != module.parameters.keys():
            names = ", ".join(given) or "nothing"
            raise Error(f"{module.name} takes {', '.join(module.parameters)}, and was given {names}.")
        results = self._results_for(given, execute)
        return results[0] if len(results) == 1 else tuple(results)

    def _results_for(self, given: Mapping[str, Any], execute: Execute | None) -> list[Any]:
        module = self._planned.module
        module.require_values("run")
        arrays = {name: self._checked(name, value) for name, value in given.items()}
        for name, variable in module.variables.items():
            if variable.role is Role.STATE and variable.value:
                arrays[name] = variable.value()
        results = self._runner.run(arrays, execute)
        return list(map(as_torch, results)) if any(map(is_torch, given.values())) else results

    def _checked(self, name: str, value: Any) -> Array:
        module = self._planned.module
        declared = module.parameters[name]
        tensor = value if is_tensor(value) else np.asarray(value, declared.dtype.numpy)
        check_argument(name, tensor, declared)
        if name in module.assumed and not np.array_equal(as_array(tensor), module.examples[name]):
            raise Error(f"{name} decides a shape, and is not what this was compiled for. Compile it again.")
        return as_array(tensor)


def new_graph(name: str, planner: Planner) -> Graph:
    """A baseline stands for a runtime that launches each operator by itself.

    A plan of release 0.1 is for the launches that it made: without limits, and with an image's channels first.
    """
    fuses = not planner.settings.baseline
    if planner.replays_release:
        return Graph(name, fuses, UNLIMITED)
    return Graph(name, fuses, moves_by_runs=walks_transfers(planner.machine))


def module_of(graph: Graph, planner: Planner) -> Module:
    return to_module(graph, planner.machine, as_dtype(planner.options.accumulate))


class ModelSource(ABC):
    name: str

    @abstractmethod
    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def omitted(self, arguments: Mapping[str, Any]) -> dict[str, tuple[Tensor, int]]:
        """Inputs whose shapes follow from the model. With each, a number that its integers may be drawn below."""

    @abstractmethod
    def to_graph(self, graph: Graph, arguments: Mapping[str, Any]) -> None: ...

    def to_module(self, arguments: Mapping[str, Any], planner: Planner) -> Module:
        graph = new_graph(self.name, planner)
        self.to_graph(graph, arguments)
        return module_of(graph, planner)

    def compiled(self, planned: PlannedModule, arguments: Mapping[str, Any]) -> Model:
        return Model(planned)


class OnnxFile(ModelSource):
    def __init__(self, path: PathLike) -> None:
        with missing_extra("onnx", "reading ONNX models"):
            from meshfold.frontends.graph.importers import onnx_model
        self.importer = onnx_model
        self.place, self.name = os.fspath(path), Path(path).stem
        self.model = onnx_model.load(Path(path))

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = [each.name for each in self.importer.inputs_of(self.model)]
        if len(args) > len(names):
            raise Error(f"{self.place} takes {', '.join(names)}, and was given {len(args)} inputs.")
        return dict(zip(names, args, strict=False)) | dict(kwargs)

    def omitted(self, arguments: Mapping[str, Any]) -> dict[str, tuple[Tensor, int]]:
        """Integers are drawn from 0 and 1, which every table holds."""
        declared = self.importer.declare(self.model, arguments, self.place)
        return {name: (tensor, 2) for name, tensor in declared.items() if name not in arguments}

    def to_graph(self, graph: Graph, arguments: Mapping[str, Any]) -> None:
        self.importer.to_graph(self.model, graph, self.importer.declare(self.model, arguments, self.place), arguments)
