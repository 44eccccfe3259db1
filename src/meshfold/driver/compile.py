"""The ways in from Python. `compile_source` is the whole compiler: import, then plan and lower."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from meshfold.driver.compiled import Compiled
from meshfold.driver.function import CompiledFunction
from meshfold.driver.model import ModelSource, OnnxFile
from meshfold.driver.planner import Planner
from meshfold.driver.running import execute
from meshfold.driver.settings import FLAGS, PathLike, Settings
from meshfold.driver.sources import Source, intercepting, open_function
from meshfold.dtypes import Array
from meshfold.errors import missing_extra
from meshfold.frontends.launching import Variants, no_variants
from meshfold.ir.module import Launch
from meshfold.ir.tile import Kernel
from meshfold.search.result import PlannedLaunch


def compile(source: PathLike | Callable[..., Any], /, *args: Any, target: PathLike, **keywords: Any) -> Compiled:
    """Plans `source(*args, **kwargs)` for a machine. Tensors may be arrays, torch tensors or `mf.Tensor`.

    The keywords `pin`, `set`, `plan`, `baseline`, `layout`, `no_cache`, `tune`, `fidelity`, `accumulate` and `exp`
    steer as the flags of the same names do. Any others are the source's own arguments.
    """
    settings = Settings(**{name: keywords.pop(name) for name in FLAGS if name in keywords})
    planner = Planner(target, settings)
    opened = open_source(source)
    return compile_source(opened, opened.bind(args, keywords), planner)


def open_source(source: Any) -> Source | ModelSource:
    suffix = Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else ""
    if suffix == ".onnx":
        return OnnxFile(source)
    if suffix == ".pt2" or _is_torch_module(source):
        with missing_extra("torch", "reading PyTorch's models"):
            from meshfold.driver.torch_module import TorchModule
        return TorchModule(source)
    opened = open_function(source)
    return open_source(opened.function) if _is_torch_module(opened.function) else opened


def _is_torch_module(source: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)


def compile_source(source: Source | ModelSource, arguments: Mapping[str, Any], planner: Planner) -> Compiled:
    # A front end makes a Module: tensors, and launches of kernels on them.
    module = source.to_module(arguments, planner)
    # Each launch gets a Plan, which is lowered to a Program, and timed.
    planned = planner.plan_module(module)
    # A model is run from its Module. A function is called again, and its launches are caught.
    if isinstance(source, ModelSource):
        return source.compiled(planned, arguments)
    return CompiledFunction(planned, source, arguments)


@contextmanager
def on(target: PathLike, **steering: Any) -> Iterator[Sequence[PlannedLaunch]]:
    """Plans and runs every kernel that is launched within. Gives the list of those launches."""
    planner = Planner(target, Settings.of(steering, "keyword", "mf.on"))
    launches: list[PlannedLaunch] = []

    def launcher(kernel: Kernel, tensors: Mapping[str, Array], variants: Variants = no_variants) -> None:
        launch = Launch(kernel, {name: name for name in tensors}, variants())
        launches.append(planner.plan_launch(launch, len(launches), tensors))
        execute(launches[-1], tensors)

    with intercepting(launcher):
        yield launches
