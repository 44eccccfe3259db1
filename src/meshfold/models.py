"""A graph, planned: its launches bound once to its weights and to one arena."""

import io
import os
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from meshfold.backends.request import View, Wiring
from meshfold.compiler import Compiled, Execute, check_argument, execute
from meshfold.dtypes import Array, Tensor, as_dtype
from meshfold.errors import Error, NoRule, missing_extra
from meshfold.forking import ForkSafeLock, cached_property
from meshfold.frontends.launching import as_array, as_torch, is_tensor, is_torch
from meshfold.graph.folding import value_of
from meshfold.graph.fusion import stored
from meshfold.graph.graph import Graph
from meshfold.graph.nodes import Node
from meshfold.graph.steps import Step, to_steps
from meshfold.plan.tiling import round_up
from meshfold.planner import PathLike, Planner
from meshfold.report.layers import describe_layers
from meshfold.search.launch import Launch


class Model(Compiled):
    """Calls take turns, as they share the arena."""

    def __init__(self, graph: Graph, planner: Planner) -> None:
        self._graph, self._machine, self._lock = graph, planner.machine, ForkSafeLock()
        self._steps = to_steps(graph, planner.machine, as_dtype(planner.options.accumulate))
        if planner.layouts:
            raise Error("a model's tensors are placed by its planner. Leave out --layout.")
        planner.check_steering(graph.name, [step.kernel for step in self._steps.steps])
        declared = {node.name: Tensor(node.shape, node.dtype) for node in graph.inputs}
        super().__init__(graph.name, declared, [self._planned(planner, step) for step in self._steps.steps])

    def _planned(self, planner: Planner, step: Step) -> Launch:
        resident, alignment = self._steps.resident, self._machine.memory(self._machine.leaf).alignment
        own = {name: resident.lives[node].nbytes for name, node in step.nodes.items() if node in resident.lives}
        taken = max(resident.nbytes - sum(round_up(nbytes, alignment) for nbytes in own.values()), 0)
        constants = [name for name, node in step.nodes.items() if node.is_constant]
        baseline = planner.baseline
        try:
            return planner.add(step.kernel, constants, resident=list(own), taken=taken)
        except NoRule:
            planner.baseline = ""
            return planner.add(step.kernel, constants)
        finally:
            planner.baseline = baseline

    @property
    def _labels(self) -> list[str]:
        return [step.labels[0] for step in self._steps.steps]

    def __str__(self) -> str:
        labels, arena = [step.labels for step in self._steps.steps], self._steps.arena
        return describe_layers(
            self._name, self._launches, labels, arena.nbytes, arena.peak, self._steps.resident.nbytes
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs, None)

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], check: Execute | None) -> Any:
        given = dict(zip(self._declared, args, strict=False)) | {k: x for k, x in kwargs.items() if k in self._declared}
        if len(args) > len(self._declared) or given.keys() != self._declared.keys():
            raise Error(
                f"{self._name} takes {', '.join(self._declared)}, and was given {', '.join(given) or 'nothing'}."
            )
        for node in self._graph.inputs:
            value = given[node.name] if is_tensor(given[node.name]) else np.asarray(given[node.name], node.dtype.numpy)
            check_argument(node.name, value, self._declared[node.name])
            if node in self._graph.relied_on and not np.array_equal(as_array(value), self._graph.given[node]):
                raise Error(f"{node.name} decides a shape, and is not what this was compiled for. Compile it again.")
        results = self.compute([as_array(given[node.name]) for node in self._graph.inputs], check)
        converted = [as_torch(result) if any(map(is_torch, given.values())) else result for result in results]
        return converted[0] if len(converted) == 1 else tuple(converted)

    def compute(self, inputs: Sequence[Array], check: Execute | None = None) -> list[Array]:
        """For inputs that are known to fit. `check` carries out each launch, if it is given."""
        own: dict[Node, Array] = {
            node: np.require(x, node.dtype.numpy, ["C", "A"])
            for node, x in zip(self._graph.inputs, inputs, strict=True)
        }
        own |= {node: np.empty(node.shape, node.dtype.numpy) for node in self._results}
        with self._lock:
            if self._machine.is_native and not check:
                for table, slot, node in self._changing:
                    table[slot] = own[node].ctypes.data
                self._schedule.run()
            else:
                for launch, tensors in self._bound(own):
                    (check or execute)(launch, tensors)
        results, fresh = [], set(self._results)
        for node in self._graph.outputs:
            array = own[source] if (source := stored(node)) in own else self._arrays[source]
            results.append((array if source in fresh else array.copy()).reshape(node.shape))
            fresh.discard(source)
        return results

    @cached_property
    def _results(self) -> list[Node]:
        return [step.nodes["y"] for step in self._steps.steps if step.nodes["y"] not in self._steps.arena.lives]

    @cached_property
    def _weights(self) -> list[Node]:
        used = [
            *(node for step in self._steps.steps for node in step.nodes.values()),
            *map(stored, self._graph.outputs),
        ]
        others = {*self._steps.arena.lives, *self._results, *self._graph.inputs}
        return [node for node in dict.fromkeys(used) if node not in others]

    @cached_property
    def _arrays(self) -> dict[Node, Array]:
        """What stays from call to call: the arena's tensors, and the weights."""
        from meshfold.backends.cpu.pool import aligned_bytes

        arena = self._steps.arena
        memory = aligned_bytes(max(arena.nbytes, 1))
        arrays = {node: memory[at : at + node.nbytes].view(node.dtype.numpy) for node, at in arena.offsets.items()}
        return arrays | {node: np.require(value_of(node), requirements=["C", "A"]) for node in self._weights}

    def _bound(self, own: Mapping[Node, Array]) -> list[tuple[Launch, dict[str, Array]]]:
        arrays, shapes = {**self._arrays, **own}, self._steps.shapes
        return [
            (launch, {name: arrays[node].reshape(shapes[node]) for name, node in step.nodes.items()})
            for launch, step in zip(self._launches, self._steps.steps, strict=True)
        ]

    @cached_property
    def _schedule(self) -> Any:
        from meshfold.backends.cpu.executable import Schedule

        unset = {node: np.empty(node.shape, node.dtype.numpy) for node in (*self._graph.inputs, *self._results)}
        return Schedule((launch.executable, tensors) for launch, tensors in self._bound(unset) if launch.executable)

    @cached_property
    def _changing(self) -> list[tuple[Any, int, Node]]:
        """Where the schedule holds the address of an input or of a result."""
        return [
            (table, slot, step.nodes[name])
            for table, step in zip(self._schedule.tables, self._steps.steps, strict=True)
            for slot, name in enumerate(step.kernel.tensors)
            if step.nodes[name] not in self._arrays
        ]

    @cached_property
    def _names(self) -> dict[Node, str]:
        names: dict[Node, str] = {node: node.name for node in self._graph.inputs}
        for kind, nodes in (("weight", self._weights), ("layer", [step.nodes["y"] for step in self._steps.steps])):
            free = (name for number in count() if (name := f"{kind}{number}") not in self._declared)
            names |= zip(nodes, free, strict=False)
        return names

    def _wiring(self) -> Wiring:
        """The emitted function takes the model's inputs, then the weights that `weights.npz` holds."""
        names, shapes = self._names, self._steps.shapes

        def described(nodes: Sequence[Node]) -> dict[str, Tensor]:
            return {names[node]: Tensor(shapes.get(node, node.shape), node.dtype) for node in nodes}

        launches = [{name: names[node] for name, node in step.nodes.items()} for step in self._steps.steps]
        results = [View(names[stored(node)], node.shape) for node in self._graph.outputs]
        arguments, temporaries = (
            {**self._declared, **described(self._weights)},
            described([*self._steps.arena.lives, *self._results]),
        )
        return Wiring(arguments, temporaries, launches, results[0] if len(results) == 1 else results)

    def _data_files(self) -> dict[str, bytes]:
        weights: dict[str, Any] = {
            self._names[node]: value_of(node)
            .astype(node.dtype.working)
            .reshape(self._steps.shapes.get(node, node.shape))
            for node in self._weights
        }
        np.savez(archive := io.BytesIO(), **weights)
        return {"weights.npz": archive.getvalue()} if weights else {}


class OnnxFile:
    def __init__(self, path: PathLike) -> None:
        with missing_extra("onnx", "reading ONNX models"):
            from meshfold.graph.importers import onnx_model
        self.importer, self.place, self.name = onnx_model, os.fspath(path), Path(path).stem
        self.model = onnx_model.load(Path(path))

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = [each.name for each in self.importer.inputs_of(self.model)]
        if len(args) > len(names):
            raise Error(f"{self.place} takes {', '.join(names)}, and was given {len(args)} inputs.")
        return dict(zip(names, args, strict=False)) | dict(kwargs)

    def omitted(self, arguments: Mapping[str, Any]) -> dict[str, tuple[Tensor, int]]:
        """Inputs whose shapes follow from the model. Integers are drawn from 0 and 1, which every table holds."""
        declared = self.importer.declare(self.model, arguments, self.place)
        return {name: (tensor, 2) for name, tensor in declared.items() if name not in arguments}

    def compile(self, planner: Planner, arguments: Mapping[str, Any]) -> Model:
        graph = Graph(self.name, fuses=not planner.baseline)
        self.importer.to_graph(self.model, graph, self.importer.declare(self.model, arguments, self.place), arguments)
        return Model(graph, planner)
