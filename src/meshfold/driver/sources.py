"""What a user can compile: a library kernel, a DSL kernel, a KTIR file, or a host function that launches kernels."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from meshfold.driver.arguments import described, holds_tensors, with_tensors
from meshfold.driver.generalising import generalised
from meshfold.driver.host import Observer, Recorder
from meshfold.driver.intercepting import as_host_function, intercepting
from meshfold.driver.loading import find_function, is_function, users_code
from meshfold.driver.mesh import are_all_free
from meshfold.driver.planner import Planner
from meshfold.dtypes import BlockFloat, Tensor
from meshfold.errors import Error, unknown
from meshfold.frontends.dsl.function import KernelFunction, Traced
from meshfold.frontends.dsl.values import TensorRef
from meshfold.frontends.ktir import is_ktir
from meshfold.frontends.launching import Launcher, as_array, as_torch, is_tensor, is_torch
from meshfold.ir.lengths import Length, varies
from meshfold.ir.module import Launch, Module, View, variables_for
from meshfold.library import KERNELS
from meshfold.report.words import amount
from meshfold.search.module import PlannedModule
from meshfold.support.forking import cached_property

if TYPE_CHECKING:
    from meshfold.frontends.ktir.function import KtirFunction

MAX_RANK = 8
MAX_BYTES_WITH_LENGTHS = 1 << 31


class Source(ABC):
    """A function, with the names of its parameters."""

    takes_lengths = False
    """Whether a scalar argument may be a run-time length."""

    def __init__(self, function: Callable[..., Any], origin: str | None = None) -> None:
        """`origin` is the text by which it was found, if it was not given."""
        self.function, self.origin = function, origin
        self.name: str = getattr(function, "__name__", "the function")
        self.signature = inspect.signature(function)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_function, (self.origin or self.function,)

    def __deepcopy__(self, memo: object) -> "Source":
        return self

    def bind(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """By the names of its parameters, as `defaults` are. Those stand in for what is left out."""
        parameters = self.signature.parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for name in kwargs.keys() - parameters.keys():
                raise unknown(f"argument of {self.name}", name, parameters)
        try:
            call = self.signature.bind_partial(*args, **kwargs)
            for name, value in (defaults or {}).items():
                call.arguments.setdefault(name, value)
            bound = dict(self.signature.bind(*call.args, **call.kwargs).arguments)
        except TypeError as error:
            remedy = " Give it, as in -i NAME=64x64:bf16." if str(error).startswith("missing") else ""
            raise Error(f"{self.name}({', '.join(parameters)}): {error}.{remedy}") from None
        for name, value in bound.items():
            if isinstance(value, Length) and not self.takes_lengths:
                raise Error(
                    f"{name} is the length {value}, which can stand only in a tensor's shape. Read it from there."
                )
            if is_tensor(value) and len(value.shape) > MAX_RANK:
                raise Error(f"{name} has {len(value.shape)} dimensions, and the limit is {MAX_RANK}. Merge some.")
        return bound | {name: tensor for name, (tensor, _) in self.omitted(bound).items()}

    def takes(self, keyword: str) -> bool:
        parameters = self.signature.parameters
        return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def planned(self, arguments: Mapping[str, Any], planner: Planner) -> PlannedModule:
        """Tensors are placed by chip only if the user leaves them all free, or says how."""
        with planner.show(f"tracing {self.name}"):
            module = self.to_module(arguments)
        is_asked = planner.is_given_a_mesh_plan or are_all_free(module, planner)
        if is_asked and (by_chip := planner.by_chip()).mesh:
            with suppress(Error):  # Host code between launches would need whole tensors.
                module, planner = self.standalone(module, described(arguments)), by_chip
        return planner.plan_module(module)

    def omitted(self, arguments: Mapping[str, Any]) -> dict[str, tuple[Tensor, int]]:
        """Inputs that the source describes, so that they need not be given. With each, the size of what it indexes."""
        return {}

    @abstractmethod
    def to_module(self, arguments: Mapping[str, Any]) -> Module:
        """What a call launches. No kernel is run."""

    def standalone(self, module: Module, declared: Mapping[str, Any]) -> Module:
        """Its Module, as emitted code can stand for it. Raises Error if the source does more than that says."""
        return module

    def call(self, arguments: Mapping[str, Any], declared: Mapping[str, Any], launcher: Launcher) -> Any:
        """`declared` has the arguments as they were compiled, which may be of types that NumPy lacks."""
        given = {name: with_tensors(self._as_host_likes, value) for name, value in arguments.items()}
        bound = inspect.BoundArguments(self.signature, given)  # type: ignore[arg-type, unused-ignore]
        with users_code(), intercepting(launcher):
            return self.function(*bound.args, **bound.kwargs)

    def _parameters(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Every named parameter, in order, with its default if it is not given."""
        bound = inspect.BoundArguments(self.signature, described(arguments))  # type: ignore[arg-type, unused-ignore]
        bound.apply_defaults()
        return {
            name: bound.arguments[name]
            for name, parameter in self.signature.parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    @property
    def place(self) -> str:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else self.name

    @cached_property
    def _imports_torch(self) -> bool:
        names = getattr(inspect.unwrap(self.function), "__globals__", {}).values()
        return any(isinstance(name, ModuleType) and name.__name__.partition(".")[0] == "torch" for name in names)

    def _as_host_likes(self, value: Any) -> Any:
        if self._imports_torch:
            return as_torch(value) if isinstance(value, np.ndarray) else value
        return as_array(value) if is_torch(value) else value


class DslSource(Source):
    function: KernelFunction
    _traced: tuple[Mapping[str, Any], Traced] | None = None

    def to_module(self, arguments: Mapping[str, Any]) -> Module:
        with users_code():
            traced = self.function.trace(arguments)
        kernel, parameters = traced.kernel, self._parameters(arguments)
        views = [View(value.name, value.tensor.sizes) for value in traced.results if isinstance(value, TensorRef)]
        made = {name: tensor for name, tensor in kernel.tensors.items() if not is_tensor(parameters.get(name))}
        tables = {name: arguments[name] for name in kernel.tables if not isinstance(arguments[name], Tensor)}
        return Module(
            name=self.name,
            parameters=parameters,
            variables=variables_for(parameters, made, views),
            launches=[Launch.by_name(kernel)],
            returned=views if isinstance(traced.returned, tuple | list) else next(iter(views), None),
            is_hosted=len(views) < len([value for value in traced.results if value is not None]),
            examples={name: as_array(table).copy() for name, table in tables.items()},
        )

    def standalone(self, module: Module, declared: Mapping[str, Any]) -> Module:
        if module.is_hosted:
            raise Error(f"{self.place}: {self.name} returns something other than tensors. Return only those.")
        return module

    def call(self, arguments: Mapping[str, Any], declared: Mapping[str, Any], launcher: Launcher) -> Any:
        with users_code():
            if not (known := self._traced) or known[0] is not declared:
                self._traced = known = declared, self.function.trace(declared)
            return known[1].call(arguments, launcher)


class KtirSource(Source):
    function: "KtirFunction"
    takes_lengths = True

    def omitted(self, arguments: Mapping[str, Any]) -> dict[str, tuple[Tensor, int]]:
        return {} if varies(arguments.values()) else self.function.inputs(arguments)

    def to_module(self, arguments: Mapping[str, Any]) -> Module:
        given = {name: value for name, value in self._parameters(arguments).items() if value is not None}
        if varies(given.values()):
            return replace(generalised(given, self._with_all_inputs, str(self.function.op.place)), parameters=given)
        for name in (name for name, value in given.items() if isinstance(value, Tensor) and varies(value.sizes)):
            raise Error(
                f"{name} is {given[name]}, and KTIR's shapes are fixed by its text and its scalars. "
                "Give its sizes as numbers, or give the length to the argument that sizes its view."
            )
        return self.function.to_module(given)

    def _with_all_inputs(self, given: Mapping[str, Any]) -> Module:
        for name in self.function.inputs(given):
            raise Error(f"{self.name} has a run-time length, so {name} cannot be left out. Give its shape and type.")
        return self.function.to_module(given)


class HostSource(Source):
    """A plain function that launches Triton or DSL kernels."""

    def to_module(self, arguments: Mapping[str, Any]) -> Module:
        if any(isinstance(value, Tensor) and varies(value.sizes) for value in arguments.values()):
            self._check_observable(arguments)
            return generalised(
                arguments, lambda fixed: self.standalone(self.to_module(fixed), described(fixed)), self.place
            )
        # An array that is passed twice stays one array.
        copies = {id(value): with_tensors(partial(_placeholder, name), value) for name, value in arguments.items()}
        placeholders = {
            name: _placeholder(name, value) if isinstance(value, Tensor) else copies[id(value)]
            for name, value in arguments.items()
        }
        real = [name for name, value in arguments.items() if not isinstance(value, Tensor)]
        recorder = Recorder(self.name, self._parameters(arguments), placeholders, real)
        result = self.call(placeholders, arguments, recorder.launch)
        if not recorder.launches:
            raise Error(f"{self.name} launched no kernel. It must call a Triton kernel or an @mf.kernel function.")
        return recorder.module(result)

    def standalone(self, module: Module, declared: Mapping[str, Any]) -> Module:
        if not module.is_hosted:
            return module
        for name, value in declared.items():
            if holds_tensors(value):
                raise Error(
                    f"{self.place}: {name} holds tensors. Give each a parameter of its own, as emitted code does."
                )
        observer = Observer(module, declared, self.place)
        return observer.module(self.call(observer.arguments, declared, observer.launch))

    def _check_observable(self, arguments: Mapping[str, Any]) -> None:
        """To serve every length, it is run on real arrays of nearly the longest."""
        nbytes = sum(x.dtype.nbytes(x.size) for x in arguments.values() if isinstance(x, Tensor))
        if nbytes > MAX_BYTES_WITH_LENGTHS:
            raise Error(
                f"{self.place}: at its longest, {self.name} takes {amount(nbytes)}, and the limit for a host function "
                f"with run-time lengths is {amount(MAX_BYTES_WITH_LENGTHS)}. Lower the maxima, or fix the sizes."
            )


def open_function(source: str | os.PathLike[str] | Callable[..., Any]) -> Source:
    """A library kernel's name, a KTIR file, `file.py:function`, or the function itself."""
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source)
        if ktir := open_ktir(text):
            return ktir
        origin = text if text in KERNELS else os.path.abspath(text)
        function = find_function(text)
    elif is_function(source):
        function, origin = source, None
    else:
        raise Error(f"the source must be a function, a model or a name, and not this {type(source).__name__}.")
    function = as_host_function(function)
    return DslSource(function, origin) if isinstance(function, KernelFunction) else HostSource(function, origin)


def _placeholder(name: str, value: Any) -> Any:
    """Zeros that take no memory until written. Real tensors are copied, strides and all: the host may write them."""
    if isinstance(value, Tensor):
        if isinstance(value.dtype, BlockFloat):
            raise Error(f"{name} is {value.dtype}, which a host function's arrays cannot hold. Pass bf16.")
        return np.zeros(value.shape, value.dtype.numpy)
    array = as_array(value)
    if array.size == 0 or min(array.strides, default=0) < 0:
        copy = array.copy()
    else:
        reach = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
        copy = np.ndarray(array.shape, array.dtype, np.zeros(reach + array.itemsize, np.uint8), strides=array.strides)
        copy[...] = array
    return as_torch(copy) if is_torch(value) else copy


def file_and_function(source: str) -> tuple[str, str]:
    """Of KTIR's `FILE` or `FILE:FUNCTION`."""
    file, _, name = (source, "", "") if is_ktir(source) else source.rpartition(":")
    return file, name


def open_ktir(source: str, may_shift: bool = False) -> KtirSource | None:
    """`FILE` or `FILE:FUNCTION`, if the file is named as KTIR's are."""
    file, name = file_and_function(source)
    if not is_ktir(file):
        return None
    from meshfold.frontends.ktir.function import read_ktir

    return KtirSource(read_ktir(Path(file), name, may_shift), os.path.abspath(source))
