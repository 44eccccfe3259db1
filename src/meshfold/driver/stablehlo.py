"""StableHLO as a source: a file of its text, or a jitted JAX function, which takes and returns what that does."""

import inspect
import os
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from meshfold.driver.arguments import by_name, check_argument, described
from meshfold.driver.loading import users_code
from meshfold.driver.model import Model, ModelSource
from meshfold.driver.running import Execute
from meshfold.driver.settings import PathLike
from meshfold.dtypes import BlockFloat, Tensor
from meshfold.errors import Error, unknown
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.importers import stablehlo_module
from meshfold.frontends.launching import as_array, describe, is_tensor
from meshfold.ir.lengths import varies
from meshfold.search.module import PlannedModule
from meshfold.support.files import read_text


class StableHloFile(ModelSource):
    """Its inputs are called `arg0`, `arg1` and so on."""

    def __init__(self, path: PathLike) -> None:
        self.place, self.name = os.fspath(path), Path(path).stem
        self.module = stablehlo_module.parse(read_text(Path(path)), self.place)
        self.inputs = {f"arg{n}": x for n, x in enumerate(stablehlo_module.inputs_of(self.module, self.place))}

    def takes(self, keyword: str) -> bool:
        return keyword in self.inputs

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = by_name(self.place, self.inputs, args, kwargs)
        for name, value in given.items():
            if name not in self.inputs:
                raise unknown("input", name, self.inputs, self.place)
            if (tensor := describe(value if isinstance(value, Tensor) else as_array(value))) != self.inputs[name]:
                raise Error(f"{self.place}: {name} is {tensor}, but the module takes {self.inputs[name]}.")
        return given

    def declared(self, arguments: Mapping[str, Any]) -> Mapping[str, Tensor]:
        return self.inputs

    def to_graph(self, graph: Graph, arguments: Mapping[str, Any]) -> None:
        _import(self.module, graph, self.inputs, arguments)


def _import(module: Any, graph: Graph, inputs: Mapping[str, Tensor], arguments: Mapping[str, Any]) -> None:
    known = {name: as_array(x) for name, x in arguments.items() if name in inputs and not isinstance(x, Tensor)}
    nodes = [graph.input(name, x.shape, x.dtype, known.get(name)) for name, x in inputs.items()]
    stablehlo_module.to_graph(module, graph, nodes)


class JaxFunction(ModelSource):
    """Arrays that it closes over are its weights. Numbers among its arguments are fixed."""

    def __init__(self, function: Any) -> None:
        self.function, self.name = function, getattr(function, "__name__", "the function")
        self.signature = inspect.signature(function)
        self.taken: Any = None
        self.returned: Any = None

    def takes(self, keyword: str) -> bool:
        return keyword in self.signature.parameters

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        leaves, self.taken = _leaves(self.name, self.signature, args, kwargs)
        return leaves

    def to_graph(self, graph: Graph, arguments: Mapping[str, Any]) -> None:
        inputs = {name: describe(value) for name, value in arguments.items() if is_tensor(value)}
        for name, tensor in inputs.items():
            if varies(tensor.sizes) or isinstance(tensor.dtype, BlockFloat):
                raise Error(f"{name} is {tensor}, and JAX traces fixed shapes of its own types. Give those.")

        def of_tensors(*tensors: Any) -> Any:
            leaves = ({**arguments} | dict(zip(inputs, tensors, strict=True))).values()
            bound = inspect.BoundArguments(self.signature, jax.tree.unflatten(self.taken, leaves))
            return self.function(*bound.args, **bound.kwargs)

        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype.numpy) for x in inputs.values())
        with users_code():
            lowered = jax.jit(of_tensors, keep_unused=True).trace(*shapes).lower(lowering_platforms=("tpu",))
        self.returned = lowered.out_tree
        _import(lowered.compiler_ir("stablehlo"), graph, inputs, arguments)

    def compiled(self, planned: PlannedModule, arguments: Mapping[str, Any]) -> Model:
        return JaxModel(planned, self.signature, described(arguments), self.returned)


class JaxModel(Model):
    def __init__(
        self, planned: PlannedModule, signature: inspect.Signature, arguments: Mapping[str, Any], returned: Any
    ) -> None:
        super().__init__(planned)
        self._signature, self._arguments, self._returned = signature, arguments, returned

    def __reduce__(self) -> tuple[Any, ...]:
        return JaxModel, (self._planned, self._signature, self._arguments, self._returned)

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], execute: Execute | None) -> Any:
        module = self._interface
        given, _ = _leaves(module.name, self._signature, args, kwargs)
        if given.keys() != self._arguments.keys():
            raise Error(
                f"{module.name} was compiled for {', '.join(self._arguments)}, and is given {', '.join(given)}."
            )
        for name in given.keys() - module.parameters.keys():
            check_argument(name, given[name], self._arguments[name])
        results = self._results_for({name: given[name] for name in module.parameters}, execute)
        has_jax_arrays = any(isinstance(each, jax.Array) for each in jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(self._returned, map(jax.numpy.asarray, results) if has_jax_arrays else results)


def _leaves(
    function: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], Any]:
    """Of the arguments, each named by its path, and their tree."""
    try:
        bound = OrderedDict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise Error(f"{function}({', '.join(signature.parameters)}): {error}.") from None
    leaves, (paths, tree) = dict[str, Any](), jax.tree.flatten_with_path(bound)
    for path, leaf in paths:
        name = "_".join(re.findall(r"\w+", jax.tree_util.keystr(path)))
        while name in leaves:
            name += "_"
        leaves[name] = _as_jax_takes_it(leaf)
    return leaves, tree


def _as_jax_takes_it(leaf: Any) -> Any:
    """Unless it is told otherwise, JAX narrows what has 64 bits."""
    if isinstance(leaf, Tensor) and varies(leaf.sizes):
        return leaf
    if isinstance(leaf, Tensor | jax.ShapeDtypeStruct):
        dtype = leaf.dtype if isinstance(leaf, jax.ShapeDtypeStruct) else leaf.dtype.numpy
        is_kept = isinstance(leaf.dtype, BlockFloat)
        return leaf if is_kept else Tensor(leaf.shape, jax.dtypes.canonicalize_dtype(dtype))
    if not is_tensor(leaf) and not isinstance(leaf, jax.Array | np.generic):
        return leaf
    array = as_array(leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
