"""The ways in from Python."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from meshfold.compiler import Compiled, compile_function, execute
from meshfold.errors import unknown
from meshfold.models import OnnxFile
from meshfold.planner import PathLike, Planner
from meshfold.search.launch import Launch
from meshfold.sources import Source, intercepting


def open_source(source: PathLike | Callable[..., Any]) -> Source | OnnxFile:
    is_model = isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".onnx")
    return OnnxFile(source) if is_model and not callable(source) else Source(source)


def compile_source(planner: Planner, source: Source | OnnxFile, arguments: Mapping[str, Any]) -> Compiled:
    if isinstance(source, OnnxFile):
        return source.compile(planner, arguments)
    return compile_function(planner, source, arguments)


def compile(source: PathLike | Callable[..., Any], /, *args: Any, target: PathLike, **keywords: Any) -> Compiled:
    """Plans `source(*args, **kwargs)` for a machine. Tensors may be arrays, torch tensors or `mf.Tensor`.

    The keywords `pin`, `set`, `plan`, `baseline`, `layout`, `no_cache`, `tune`, `fidelity`, `accumulate` and `exp`
    steer as the flags of the same names do. Any others are the source's own arguments.
    """
    steering = {name: keywords.pop(name) for name in Planner.__init__.__kwdefaults__ or () if name in keywords}
    planner, found = Planner(target, **steering), open_source(source)
    return compile_source(planner, found, found.bind(args, keywords))


@contextmanager
def on(target: PathLike, **steering: Any) -> Iterator[list[Launch]]:
    """Plans and runs every kernel that is launched within. Gives the list of those launches."""
    for name in steering.keys() - (known := Planner.__init__.__kwdefaults__ or {}).keys():
        raise unknown("keyword", name, known, "mf.on")
    planner = Planner(target, **steering)
    with intercepting(lambda kernel, tensors: execute(planner.add(kernel, tensors=tensors), tensors)):
        yield planner.launches
