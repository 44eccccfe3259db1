"""Real models, with their weights from Hugging Face, beside PyTorch and ONNX Runtime.

    python benchmarks/models.py [cpu] [wormhole] [planning] [MODEL ...] [--layers] [--threads=N]

cpu: measured, in turns within one run. wormhole: simulated, against the same model unfused with TTNN's rules.
planning: CPU seconds for one layer and for twelve, and from the cache.
"""

import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

import meshfold as mf

TOKENS = 128
ROUNDS = 15


class Subject(NamedTuple):
    module: nn.Module
    inputs: tuple
    onnx: str | None = None
    """The published file, if meshfold is to read that rather than the module."""


class Only(nn.Module):
    """Gives a model's one result, for positional arguments."""

    def __init__(self, model: nn.Module, call: Callable) -> None:
        super().__init__()
        self.model, self.call = model.eval(), call

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, *inputs)


def minilm() -> Subject:
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    ids, mask = torch.randint(30000, (1, TOKENS)), (torch.arange(TOKENS) < TOKENS - 9).long()[None]
    only = Only(model, lambda model, ids, mask, kinds: model(ids, mask, token_type_ids=kinds).last_hidden_state)
    return Subject(only, (ids, mask, ids * 0), hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shrink = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
        self.downsample = nn.Sequential(*shrink * (stride > 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18() -> Subject:
    stages = zip((64, 64, 128, 256), (64, 128, 256, 512), strict=True)
    model = nn.Sequential()
    for name, part in {
        "conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "act": nn.ReLU(),
        "pool": nn.MaxPool2d(3, 2, 1),
        **{f"layer{n}": nn.Sequential(Residual(a, b), Residual(b, b)) for n, (a, b) in enumerate(stages, 1)},
        "mean": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(512, 1000),
    }.items():  # fmt: skip
        model.add_module(name, part)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return Subject(model.eval(), (torch.randn(1, 3, 224, 224),))


def distilgpt2() -> Subject:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return Subject(
        Only(model, lambda model, ids: model(ids, use_cache=False).logits), (torch.randint(50000, (1, TOKENS)),)
    )


def llama_layer(layers: int = 1) -> Subject:
    """SmolLM2 has Llama's architecture: RMS norms, rotary embeddings, grouped queries and SwiGLU."""
    model = transformers.AutoModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    x = model.embed_tokens(torch.randint(49000, (1, TOKENS))).detach()

    def call(stack: nn.ModuleList, x: torch.Tensor, *angles: torch.Tensor) -> torch.Tensor:
        for layer in stack:
            x = layer(x, position_embeddings=angles)
        return x

    return Subject(Only(model.layers[:layers], call), (x, *model.rotary_emb(x, torch.arange(TOKENS)[None])))


MODELS = {each.__name__: each for each in (minilm, resnet18, distilgpt2, llama_layer)}


def compiled(subject: Subject, **steering: object) -> tuple[Callable, list]:
    """A function of the inputs, and the planned models that it runs."""
    if subject.onnx:
        model = mf.compile(subject.onnx, *subject.inputs, **steering)
        return model, [model]
    torch._dynamo.reset()
    planned: list[mf.Compiled] = []
    options = steering | {"planned": planned, "freeze": True}
    return torch.compile(subject.module, backend="meshfold", options=options), planned


def error(subject: Subject, run: Callable) -> float:
    """Over the largest value, against PyTorch in f32."""
    expected = subject.module(*subject.inputs)
    return float((run(*subject.inputs) - expected).abs().max() / expected.abs().max())


def runtime(subject: Subject, threads: int, folder: str) -> Callable:
    path = subject.onnx or str(Path(folder, "model.onnx"))
    if not subject.onnx:
        torch.onnx.export(subject.module.eval(), subject.inputs, path, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def medians(runs: list[Callable], inputs: tuple) -> list[float]:
    """The runs take turns. Each waits for the last one's threads to stop spinning, and is then warmed."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(3):
        for run, own in zip(runs, times, strict=True):
            time.sleep(0.2)
            for _ in range(1 + ROUNDS // 3):
                start = time.perf_counter()
                run(*inputs)
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def on_cpu(subjects: dict[str, Subject]) -> None:
    threads = next((int(flag[10:]) for flag in sys.argv if flag.startswith("--threads=")), len(os.sched_getaffinity(0)))
    torch.set_num_threads(threads)
    print(f"| Measured, {threads} threads | ms | Over PyTorch | Over ONNX Runtime | Error |\n|---|---|---|---|---|")
    gains = []
    for name, subject in subjects.items():
        ours, models = compiled(subject, target="cpu", set={"chip.array.shape": [threads, 1]})
        off = error(subject, ours)
        with tempfile.TemporaryDirectory() as folder:
            own, *others = medians([ours, subject.module, runtime(subject, threads, folder)], subject.inputs)
        gains.append(others[1] / own)
        print(f"| {name} | {own * 1e3:.2f} | {others[0] / own:.2f} | {gains[-1]:.2f} | {off:.1e} |", flush=True)
        print(*models * ("--layers" in sys.argv), sep="\n", end="")
    print(f"| geometric mean | | | {statistics.geometric_mean(gains):.2f} | |\n")


def on_wormhole(subjects: dict[str, Subject]) -> None:
    print(
        "| Simulated | Launches | us | Speed over unfused | DRAM MB | Unfused | Arena over peak | Error |\n"
        + "|---" * 8
        + "|"
    )
    for name, subject in subjects.items():
        (ours, models), (theirs, baselines) = (compiled(subject, target="wormhole", baseline=b) for b in (None, "ttnn"))
        off, _ = error(subject, ours), theirs(*subject.inputs) if not subject.onnx else None
        seconds, nbytes = (
            [sum(getattr(x.timing, key) for x in side) for side in (models, baselines)]
            for key in ("seconds", "dram_bytes")
        )
        arena = max(model._planned.memory.arena.nbytes / model._planned.memory.arena.peak for model in models)
        launches = " from ".join(str(sum(len(x._launches) for x in side)) for side in (models, baselines))
        print(
            f"| {name} | {launches} | {seconds[0] * 1e6:,.0f} | {seconds[1] / seconds[0]:.2f} | {nbytes[0] / 1e6:.1f} "
            f"| {nbytes[1] / 1e6:.1f} | {arena:.2f} | {off:.1e} |",
            flush=True,
        )
        print(*(models + baselines) * ("--layers" in sys.argv), sep="\n", end="")


def planning() -> None:
    print("| Llama layers on wormhole | CPU seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MESHFOLD_CACHE"] = folder
        for label, layers, cached in (("1", 1, False), ("12", 12, True), ("12, from the cache", 12, True)):
            subject = llama_layer(layers)
            torch.onnx.export(subject.module.eval(), subject.inputs, path := f"{folder}/model.onnx", verbose=False)
            start = time.process_time()
            mf.compile(path, *subject.inputs, target="wormhole", no_cache=not cached)
            print(f"| {label} | {time.process_time() - start:.1f} |", flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", module="torch|transformers")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    parts = [part for part in ("cpu", "wormhole", "planning") if part in sys.argv] or ("cpu", "wormhole", "planning")
    names = [name for name in MODELS if name in sys.argv] or MODELS
    for part, show in (("cpu", on_cpu), ("wormhole", on_wormhole)):
        if part in parts:
            show({name: MODELS[name]() for name in names})
    if "planning" in parts:
        planning()


if __name__ == "__main__":
    main()
