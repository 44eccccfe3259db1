"""Finds a function in the library or in a user's file, and tells the user's exceptions from our own."""

import importlib.util
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from meshfold.driver.intercepting import LANGUAGES, is_triton_kernel, taking_over
from meshfold.errors import Error, Fault, install_hint, unknown
from meshfold.library import KERNELS

_EXTRAS = {**{name: name for name in (*LANGUAGES, "torch", "onnx", "jax")}, "transformers": "hf"}
"""By the package that each installs."""
_PACKAGE = str(Path(__file__).parents[1])
_PUBLIC_NAMES = str(Path(_PACKAGE, "__init__.py"))
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))


@contextmanager
def users_code() -> Iterator[None]:
    """An exception that the user's own code raises is refused input, not a fault of ours."""
    try:
        yield
    except (Error, Fault):
        raise
    except SyntaxError as error:
        raise Error(f"{error.filename}:{error.lineno}: {error.msg}.") from error
    except (Exception, SystemExit) as error:
        if not (frame := _users_frame(error)):
            raise
        reason = f"{type(error).__name__}: {error}" if str(error) else f"{type(error).__name__} at `{frame.line}`"
        if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
            reason += f". {install_hint(_EXTRAS[error.name])}"
        raise Error(f"{frame.filename}:{frame.lineno}: {reason}") from error


def _users_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The innermost one, unless the error came from within meshfold."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if (frame.filename, frame.name) == (_PUBLIC_NAMES, "__getattr__"):
            continue  # The user misspelt one.
        if frame.filename.startswith(_PACKAGE):
            break
        if not frame.filename.startswith(("<", *_LIBRARIES)):
            return frame
    return None


def find_function(source: str) -> Callable[..., Any]:
    """A library kernel's name, or `file.py:function`."""
    if source in KERNELS:
        return KERNELS[source]
    file, _, name = source.rpartition(":") if not source.endswith(".py") else (source, "", "")
    if not file.endswith(".py"):
        raise Error(f"{unknown('kernel', source, KERNELS)} Or give a KTIR, ONNX or .pt2 file, or file.py:function.")
    module = _import(Path(file))
    own = [key for key, value in vars(module).items() if is_function(value)]
    if not name:
        raise Error(f"{file}: name the function too, as in {file}:{own[-1] if own else 'function'}.")
    if name not in own:
        raise unknown("function", name, own, file)
    function: Callable[..., Any] = getattr(module, name)
    return function


def is_function(value: object) -> bool:
    is_prim_func = type(value).__name__ == "PrimFunc"
    return is_triton_kernel(value) or is_prim_func or (callable(value) and not isinstance(value, type))


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_meshfold_source_{path.stem}", path.resolve())
    if not path.is_file() or not spec or not spec.loader:
        raise Error(f"cannot read {path}: there is no such file.")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    with users_code(), taking_over():  # It may compile a kernel as it is imported.
        spec.loader.exec_module(module)
    return module
