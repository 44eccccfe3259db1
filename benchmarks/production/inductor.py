"""The Triton that PyTorch's Inductor generates at run time. The reference is the same function, run eagerly."""

import runpy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from kernel_cases import Case, normal

OPTIONS = {"cpu_backend": "triton", "compile_threads": 1, "fx_graph_cache": False}


class Launcher:
    """Takes the place of Inductor's autotuner, which builds binaries. Launches its first configuration."""

    def __init__(self, kernel, config, meta: dict) -> None:
        self.kernel, self.config, self.meta = kernel, config, meta

    def run(self, *args, stream=None) -> None:
        from torch._inductor.runtime.triton_heuristics import GridExpr

        names = self.kernel.arg_names
        grid = GridExpr.from_meta(self.meta, self.config).eval_slow(dict(zip(names, args, strict=False)))
        blocks = {name: size for name, size in self.config.kwargs.items() if name in names}
        self.kernel[grid](*args, **blocks)


def untuned(size_hints, configs, *args, inductor_meta, **keywords) -> Callable:
    return partial(Launcher, config=configs[0], meta=inductor_meta)


def compiled(function: Callable, *args: torch.Tensor) -> object:
    """Inductor's own wrapper allocates the buffers and calls the kernels."""

    def define(compiler, name: str, source: str, device_str: str) -> Launcher:
        path = Path(folder, f"{name}.py")  # Triton reads a kernel's source from its file
        path.write_text(source)
        return runpy.run_path(str(path))[name]

    with (
        tempfile.TemporaryDirectory() as folder,
        patch("torch.utils._triton.triton_hash_with_backend", lambda: "none"),  # it would ask for a driver
        patch("torch._inductor.async_compile.AsyncCompile.triton", define),
        patch("torch._inductor.runtime.triton_heuristics.cached_autotune", untuned),
    ):
        return torch.compile(function, fullgraph=True, options=OPTIONS)(*args)


def inductor(name: str, function: Callable, *inputs: torch.Tensor) -> Case:
    return Case(f"inductor {name}", partial(compiled, function), function, inputs)


def cases() -> Iterator[Case]:
    # A short row is reduced in one block, and a long one in a loop.
    short, long = normal(13, 50), normal(5, 2500)
    yield inductor("pointwise", lambda x, bias: F.gelu(x + bias) * x.sigmoid(), short, normal(50))
    yield inductor("transposed_add", lambda x, y: x + y.T, normal(37, 70), normal(70, 37))
    yield inductor("persistent_reduction", lambda x, w: F.rms_norm(x, (50,), w, 1e-6), short, normal(50))
    yield inductor("looped_reduction", lambda x, y: (x * y).sum(1), long, normal(5, 2500))
    yield inductor("welford", lambda x, w, b: F.layer_norm(x, (2500,), w, b), long, normal(2500), normal(2500))
    yield inductor("softmax", lambda x: x.softmax(-1), long)
    yield inductor("cross_entropy", F.cross_entropy, short, torch.randint(50, (13,)))
    yield inductor("argmax", lambda x: x.argmax(1), long)
    yield inductor("cumsum", lambda x: x.cumsum(1), short)
    yield inductor("gather", lambda x, index: x.gather(1, index), short, torch.randint(50, (13, 7)))
    yield inductor("cat", lambda x, y: torch.cat([x.relu(), -y], 1) * 2, short, normal(13, 21))
