"""The ways in from Python. `compile_source` is the whole compiler: import, then plan and lower."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshfold.driver import saving
from meshfold.driver.compiled import Compiled
from meshfold.driver.function import CompiledFunction
from meshfold.driver.intercepting import intercepting
from meshfold.driver.model import Model, ModelSource, OnnxFile
from meshfold.driver.planner import Planner
from meshfold.driver.running import execute
from meshfold.driver.selection import selected
from meshfold.driver.settings import FLAGS, YIELDING, PathLike, Settings
from meshfold.driver.sources import Source, open_function
from meshfold.dtypes import Array
from meshfold.errors import Error, missing_extra
from meshfold.frontends.launching import Variants, no_variants
from meshfold.ir.module import Launch
from meshfold.ir.tile import Kernel
from meshfold.search.result import PlannedLaunch
from meshfold.support.files import read_text

_STABLEHLO = re.compile(r"^[^/\n]*\bstablehlo\.", re.MULTILINE)
"""One of its operations, outside a comment. KTIR's files have the same suffix."""


def compile(source: PathLike | Callable[..., Any], /, *args: Any, target: PathLike, **keywords: Any) -> Compiled:
    """Plans `source(*args, **kwargs)` for a machine. Tensors may be arrays, torch tensors or `mf.Tensor`.

    The keywords `pin`, `set`, `plan`, `baseline`, `layout`, `no_cache`, `tune`, `fidelity`, `accumulate`, `exp`,
    `storage`, `max_error`, `winograd` and `objective` steer as the flags of the same names do. Any others are the
    source's own.
    """
    opened = open_source(source)
    steering = [name for name in FLAGS if name in keywords and not (name in YIELDING and opened.takes(name))]
    planner = Planner(target, Settings(**{name: keywords.pop(name) for name in steering}))
    return compile_source(opened, opened.bind(args, keywords), planner)


def load(path: PathLike) -> Compiled:
    """A model as its `save` wrote it. It takes its tensors by position or by name."""
    planned, generation = saving.load(Path(path))
    if not generation:
        return Model(planned)
    with missing_extra("hf", "generating text"):
        from meshfold.driver.language_model import LanguageModel
    return LanguageModel(planned, generation.context, generation)


def open_source(source: Any) -> Source | ModelSource:
    if isinstance(source, str) and source.startswith("hf:"):
        with missing_extra("hf", "reading Hugging Face's models"):
            from meshfold.driver.language_model import HuggingFaceModel
        return HuggingFaceModel(source.removeprefix("hf:"))
    suffix = Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else ""
    if suffix == ".onnx":
        return OnnxFile(source)
    if suffix == ".pt2" or _is_torch_module(source):
        with missing_extra("torch", "reading PyTorch's models"):
            from meshfold.driver.torch_module import TorchModule
        return TorchModule(source)
    if _is_jitted(source) or (suffix == ".mlir" and _STABLEHLO.search(read_text(Path(source)))):
        with missing_extra("jax", "reading StableHLO"):
            from meshfold.driver.stablehlo import JaxFunction, StableHloFile
        return StableHloFile(source) if suffix else JaxFunction(source)
    opened = open_function(source)
    is_model = _is_torch_module(opened.function) or _is_jitted(opened.function)
    return open_source(opened.function) if is_model else opened


def _is_jitted(source: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(source, jax.stages.Wrapped)


def _is_torch_module(source: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)


def check_settings_suit(source: Source | ModelSource, settings: Settings) -> None:
    if settings.storage and not isinstance(source, ModelSource):
        raise Error(f"storage is for models. The tensors of {source.name} have the types that they are given.")
    if settings.winograd and not isinstance(source, ModelSource):
        raise Error(f"winograd is for models. {source.name} computes as it is written.")


def compile_source(source: Source | ModelSource, arguments: Mapping[str, Any], planner: Planner) -> Compiled:
    check_settings_suit(source, planner.settings)
    if isinstance(source, ModelSource) and planner.settings.storage == "auto":
        storage, choices = selected(source, arguments, planner)
        planned = source.planned(arguments, planner.steered(storage=storage, max_error=None))
        return source.compiled(replace(planned, choices=choices), arguments)
    # A front end makes a Module: tensors, and launches of kernels on them. Each launch gets a Plan, which is lowered
    # to a Program, and timed.
    planned = source.planned(arguments, planner)
    if unchosen := planned.module.dims.keys() - planned.module.sources_of_lengths.keys():
        name = min(unchosen)
        raise Error(f"no argument of {source.name} has a dimension that is just {name}, so no call could choose it.")
    # A model is run from its Module. A function is called again, and its launches are caught.
    if isinstance(source, ModelSource):
        return source.compiled(planned, arguments)
    return CompiledFunction(planned, source, arguments)


@contextmanager
def on(target: PathLike, **steering: Any) -> Iterator[Sequence[PlannedLaunch]]:
    """Plans and runs every kernel that is launched within. Gives the list of those launches."""
    planner = Planner(target, Settings.of(steering, "keyword", "mf.on"))
    if planner.settings.storage or planner.settings.winograd or planner.parts_pins:
        raise Error(
            "storage, winograd and parts are for whole models, and mf.on sees one launch at a time. Use mf.compile."
        )
    launches: list[PlannedLaunch] = []

    def launcher(kernel: Kernel, tensors: Mapping[str, Array], variants: Variants = no_variants) -> None:
        launch = Launch(kernel, {name: name for name in tensors}, variants())
        launches.append(planner.plan_launch(launch, len(launches), tensors))
        execute(launches[-1], tensors)

    with intercepting(launcher):
        yield launches
