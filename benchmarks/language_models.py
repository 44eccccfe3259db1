"""Language models, and what they need.

    python benchmarks/language_models.py [tokens] [first] [lengths] [rows] [perplexity TEXT.txt]

tokens      agreement with PyTorch
first       the time to a first token, measured
lengths     what a run-time length costs, simulated
rows        rows as long as a vocabulary, simulated
perplexity  of each storage type, measured
"""

import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from tables import detail, heading, row, this_computer

import meshfold as mf

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPT = "The capital of France is"
FIRST_TOKEN = f"""
import sys, torch, transformers as hf
model = hf.AutoModelForCausalLM.from_pretrained("{SMOL}", dtype=torch.float32)
model.forward = torch.compile(model.forward) if sys.argv[1:] else model.forward
model.generate(**hf.AutoTokenizer.from_pretrained("{SMOL}")("{PROMPT}", return_tensors="pt"), max_new_tokens=1)
"""


def _greedy(model: torch.nn.Module, ids: list[int], count: int, **options: object) -> list[int]:
    prompt = torch.tensor([ids])
    options |= {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    with torch.inference_mode():
        return model.generate(prompt, max_new_tokens=count, **options)[0, len(ids) :].tolist()


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def tokens() -> None:
    heading("Model", "Run by", "Has PyTorch's greedy tokens", "Last plans at token", "MB more after that")
    for name in (SMOL, GPT2):
        model, title = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), name.partition("/")[2]
        ids, eager = hf.AutoTokenizer.from_pretrained(name)(PROMPT).input_ids, model.forward
        expected = _greedy(model, ids, 32)
        ours = mf.compile(f"hf:{name}", target="cpu", tune=False)(ids)
        row(title, "`generate` on `cpu`", _agreeing(ours, expected), "", "")
        for cache in ("dynamic", "static"):
            torch.compiler.reset()
            planned, steps = [], []
            model.forward = torch.compile(eager, backend="meshfold", options={"tune": False, "planned": planned})
            hook = model.register_forward_hook(lambda *_: steps.append((len(planned), _peak_megabytes())))  # noqa: B023
            ours = _greedy(model, ids, 32, cache_implementation=cache)
            hook.remove()
            last = [count for count, _ in steps].index(len(planned))
            growth = f"{steps[-1][1] - steps[last][1]:.0f}"
            row(title, f"`torch.compile`, {cache} cache", _agreeing(ours, expected), last + 1, growth)
        if name == SMOL:
            simulated = mf.compile(f"hf:{name}", target="wormhole", prompt=32, context=32, tune=False)
            row(title, "`generate` on simulated `wormhole`", _agreeing(simulated(ids, tokens=4), expected[:4]), "", "")


def _agreeing(ours: list[int], expected: list[int]) -> str:
    return f"{sum(map(int.__eq__, ours, expected))} of {len(expected)}"


def _whole_process(arguments: list[str], caches: str) -> tuple[float, float]:
    """Its seconds, and its peak in megabytes."""
    variables = os.environ | {"MESHFOLD_CACHE": caches, "TORCHINDUCTOR_CACHE_DIR": caches}
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], env=variables, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


def first() -> None:
    ours = ["-m", "meshfold", "generate", f"hf:{SMOL}", "-t", "cpu", "--prompt", PROMPT, "--tokens", "1"]
    runs = {"PyTorch eager": ["-c", FIRST_TOKEN], "`torch.compile` with Inductor, cold": ["-c", FIRST_TOKEN, "compile"]}
    heading(f"Measured on {this_computer()}", "Seconds", "Peak MB")
    with tempfile.TemporaryDirectory() as caches:
        for title, arguments in (runs | {"meshfold, cold": ours, "meshfold, from its cache": ours}).items():
            print("| {} | {:.1f} | {:,.0f} |".format(title, *_whole_process(arguments, caches)), flush=True)


def lengths() -> None:
    problems = {
        "matmul": (4000, lambda n: [(n, 4096), (4096, 4096)], {}),
        "rms_norm": (4000, lambda n: [(n, 4096)], {}),
        "attention": (2000, lambda n: [(1, 16, n, 128)] * 3, {"causal": True}),
        "decode": (4000, lambda n: [(8, 32, 1, 128), (8, 8, n, 128), (8, 8, n, 128)], {}),
    }
    print("| Kernel, and its longest | A tenth of that | A half | All |\n|---|---|---|---|")
    for kernel, (most, shapes, scalars) in problems.items():
        sizes = mf.Dim("tokens", max=most), most // 10, most // 2, most
        tensors = ([mf.Tensor(shape, "bf16") for shape in shapes(size)] for size in sizes)
        varying, *fixed = (mf.compile(kernel, *each, target="wormhole", **scalars) for each in tensors)
        ratios = [varying.timing_at(tokens=n).cycles / x.timing.cycles for n, x in zip(sizes[1:], fixed, strict=True)]
        print(f"| {kernel}, to {most:,} | " + " | ".join(f"{ratio:.2f}" for ratio in ratios) + " |", flush=True)


def rows() -> None:
    x, module = mf.Tensor((32, 128256), "bf16"), torch.nn.Module()
    heading("Kernel", "µs", "Over its traffic at DRAM's peak rate")
    for name, passes in (("amax", 1), ("argmax", 1), ("softmax", 2)):
        module.forward = lambda x, name=name: getattr(x, name)(1)
        sources = {f"PyTorch's `{name}`": module} | ({"the library's `softmax`": name} if passes > 1 else {})
        for title, source in sources.items():
            compiled = mf.compile(source, x, target="wormhole")
            least = passes * x.size * 2 / compiled._planned.machine.peak_bandwidth
            print(f"| {title} | {compiled.timing.seconds * 1e6:.0f} | {compiled.timing.cycles / least:.1f} |")


def perplexity() -> None:
    text = Path(sys.argv[sys.argv.index("perplexity") + 1]).read_text()
    ids = hf.AutoTokenizer.from_pretrained(SMOL)(" ".join(text.split())).input_ids[:513]
    choices = {"f32": None, "bf16": "bf16", "bfp8": "bfp8"}
    choices |= {f"{name} weights": {"weights": name} for name in ("bfp8", "fp8", "int8", "bfp4", "int4")}
    auto = mf.compile(f"hf:{SMOL}", target="wormhole", context=128, storage="auto", max_error=0.05, tune=False)
    detail(str(auto).rpartition("\n\n")[2])
    choices["auto"] = {choice.tensors: choice.type for choice in auto._planned.choices if choice.type}
    for title, storage in choices.items():
        steps = mf.compile(f"hf:{SMOL}", target="cpu", storage=storage, tune=False)._steps
        logits = np.stack([steps.decode(token, start)[1][0] for start, token in enumerate(ids[:-1])])
        loss = torch.nn.functional.cross_entropy(torch.from_numpy(logits), torch.tensor(ids[1:]))
        print(f"| {title} | {math.exp(loss):.2f} |", flush=True)


if __name__ == "__main__":
    usual = tokens, first, lengths, rows
    for part in [part for part in (*usual, perplexity) if part.__name__ in sys.argv] or usual:
        part()
