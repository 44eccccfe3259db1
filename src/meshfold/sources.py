"""What a user can compile: a library kernel, a DSL kernel, a KTIR file, or a host function that launches kernels."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from meshfold.dtypes import BlockFloat, Tensor
from meshfold.errors import Error, Fault, install_hint, unknown
from meshfold.forking import cached_property
from meshfold.frontends.dsl.function import KernelFunction, Traced
from meshfold.frontends.ktir import is_ktir
from meshfold.frontends.launching import Launcher, as_array, as_torch, is_tensor, is_torch, launching
from meshfold.importing import after_import
from meshfold.ir.tile import Kernel
from meshfold.library import KERNELS

if TYPE_CHECKING:
    from meshfold.frontends.ktir.function import KtirFunction

MAX_RANK = 8
_PACKAGE = str(Path(__file__).parent)


@contextmanager
def intercepting(launcher: Launcher) -> Iterator[None]:
    """Hands every kernel that is launched within to `launcher`."""
    with launching(launcher), after_import("triton", _intercept_triton):
        yield


def _intercept_triton() -> None:
    from meshfold.frontends.triton.intercept import intercept

    intercept()


class Source:
    """A function, with the names of its parameters."""

    def __init__(self, source: str | os.PathLike[str] | Callable[..., Any]) -> None:
        self.ktir = _read_ktir(os.fspath(source)) if isinstance(source, str | os.PathLike) else None
        self.function = self.ktir or (_find(os.fspath(source)) if isinstance(source, str | os.PathLike) else source)
        if _is_triton_kernel(self.function):
            from meshfold.frontends.triton.intercept import refuse_bare_kernel

            raise refuse_bare_kernel(self.function)
        self.name: str = getattr(self.function, "__name__", "the function")
        self.signature = inspect.signature(self.function)
        self._traced: tuple[Mapping[str, Any], Traced] | None = None

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        parameters = self.signature.parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for name in kwargs.keys() - parameters.keys():
                raise unknown(f"argument of {self.name}", name, parameters)
        try:
            bound = dict(self.signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            remedy = " Give it, as in -i NAME=64x64:bf16." * str(error).startswith("missing")
            raise Error(f"{self.name}({', '.join(parameters)}): {error}.{remedy}") from None
        for name, value in bound.items():
            if is_tensor(value) and len(value.shape) > MAX_RANK:
                raise Error(f"{name} has {len(value.shape)} dimensions, and the limit is {MAX_RANK}. Merge some.")
        return bound | {name: tensor for name, (tensor, _) in self.omitted(bound).items()}

    def omitted(self, arguments: Mapping[str, Any]) -> dict[str, tuple[Tensor, int]]:
        """Inputs that the source describes, so that they need not be given. With each, the size of what it indexes."""
        return self.ktir.inputs(arguments) if self.ktir else {}

    def kernels(self, arguments: Mapping[str, Any]) -> list[Kernel]:
        """The kernels that a call launches, none of which is run."""
        if isinstance(self.function, KernelFunction):
            with _users_code():
                return [self.function.trace(arguments).kernel]
        if self.ktir:
            return self.ktir.kernels(arguments)
        found: list[Kernel] = []
        copies = {id(value): _placeholder(name, value) for name, value in arguments.items()}
        placeholders = {
            name: _placeholder(name, value) if isinstance(value, Tensor) else copies[id(value)]
            for name, value in arguments.items()
        }
        self.call(placeholders, arguments, lambda kernel, tensors: found.append(kernel))
        if not found:
            raise Error(f"{self.name} launched no kernel. It must call a Triton kernel or an @mf.kernel function.")
        return found

    def call(self, arguments: Mapping[str, Any], declared: Mapping[str, Any], launcher: Launcher) -> Any:
        """`declared` has the arguments as they were compiled, which may be of types that NumPy lacks."""
        with _users_code():
            if isinstance(self.function, KernelFunction):
                if not self._traced or self._traced[0] is not declared:
                    self._traced = declared, self.function.trace(declared)
                return self._traced[1].call(arguments, launcher)
            given = {name: self._as_host_likes(value) for name, value in arguments.items()}
            bound = inspect.BoundArguments(self.signature, given)
            with intercepting(launcher):
                return self.function(*bound.args, **bound.kwargs)

    @cached_property
    def _imports_torch(self) -> bool:
        names = getattr(inspect.unwrap(self.function), "__globals__", {}).values()
        return any(isinstance(name, ModuleType) and name.__name__.partition(".")[0] == "torch" for name in names)

    def _as_host_likes(self, value: Any) -> Any:
        if self._imports_torch:
            return as_torch(value) if isinstance(value, np.ndarray) else value
        return as_array(value) if is_torch(value) else value


def _placeholder(name: str, value: Any) -> Any:
    """Zeros that take no memory until written. Real tensors are copied, strides and all: the host may write them."""
    if isinstance(value, Tensor):
        if isinstance(value.dtype, BlockFloat):
            raise Error(f"{name} is {value.dtype}, which a host function's arrays cannot hold. Pass bf16.")
        return np.zeros(value.shape, value.dtype.numpy)
    if not is_tensor(value):
        return value
    array = as_array(value)
    if array.size == 0 or min(array.strides, default=0) < 0:
        copy = array.copy()
    else:
        reach = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
        copy = np.ndarray(array.shape, array.dtype, np.zeros(reach + array.itemsize, np.uint8), strides=array.strides)
        copy[...] = array
    return as_torch(copy) if is_torch(value) else copy


@contextmanager
def _users_code() -> Iterator[None]:
    """An exception that the user's own code raises is refused input, not a fault of ours."""
    try:
        yield
    except (Error, Fault):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        after_ours = frames[max(n for n, frame in enumerate(frames) if frame.filename.startswith(_PACKAGE)) + 1 :]
        theirs = [frame for frame in after_ours if "-packages" not in frame.filename and frame.filename[0] != "<"]
        if isinstance(error, SyntaxError):
            raise Error(f"{error.filename}:{error.lineno}: {error.msg}.") from error
        if not theirs:
            raise
        reason = f"{type(error).__name__}: {error}" if str(error) else f"{type(error).__name__} at `{theirs[-1].line}`"
        if isinstance(error, ModuleNotFoundError) and error.name in ("triton", "torch", "onnx"):
            reason += f". {install_hint(error.name)}"
        raise Error(f"{theirs[-1].filename}:{theirs[-1].lineno}: {reason}") from error


def _read_ktir(source: str) -> "KtirFunction | None":
    file, _, name = (source, "", "") if is_ktir(source) else source.rpartition(":")
    if not is_ktir(file):
        return None
    from meshfold.frontends.ktir.function import read_ktir

    return read_ktir(Path(file), name)


def _find(source: str) -> Callable[..., Any]:
    if source in KERNELS:
        return KERNELS[source]
    file, _, name = source.rpartition(":") if not source.endswith(".py") else (source, "", "")
    if not file.endswith(".py"):
        raise Error(f"{unknown('kernel', source, KERNELS)} Or give a KTIR file, or file.py:function.")
    module = _import(Path(file))
    own = [key for key, value in vars(module).items() if _is_function(value)]
    if not name:
        raise Error(f"{file}: name the function too, as in {file}:{own[-1] if own else 'function'}.")
    if name not in own:
        raise unknown("function", name, own, file)
    function: Callable[..., Any] = getattr(module, name)
    return function


def _is_triton_kernel(value: object) -> bool:
    return type(value).__module__.startswith("triton.runtime")


def _is_function(value: object) -> bool:
    return _is_triton_kernel(value) or (callable(value) and not isinstance(value, type))


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_meshfold_source_{path.stem}", path.resolve())
    if not path.is_file() or not spec or not spec.loader:
        raise Error(f"cannot read {path}: there is no such file.")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    with _users_code():
        spec.loader.exec_module(module)
    return module
