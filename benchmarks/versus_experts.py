"""Whole models beside Tenstorrent's hand-tuned ones. Our times are simulated, and theirs were measured on cards.

    python benchmarks/versus_experts.py [one-chip] [meshes] [WORK ...] [--launch] [--layers]

Each work is planned in a process of its own with the cache off, and that is measured beside ZigZag's search.
*Moved* is the range of our lead when the fitted constants move by 20%, while the plans stay as they are.
--launch also emits each model without its weights, and launches it on a mock card (make tenstorrent-stack).
--layers prints each one's launches.

The cards' figures are from tenstorrent/tt-metal (Apache-2.0): the table of models/README.md at 0206815, and for
attention a thread there. Those of the products are from tenstorrent/tt-mlir (Apache-2.0), unified_ds_analysis.md at
4a39cd9.
"""

import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from planning import ROOT, measure
from tables import detail, heading, row
from versus_ttnn import disturbances

import meshfold as mf
from meshfold.backends import backend_named
from meshfold.backends.output import write_files
from meshfold.calibration.replay import machine_with
from meshfold.driver import emitting
from meshfold.machine.machine import Machine
from meshfold.machine.mesh import Mesh
from meshfold.report.confidence import accuracy_of
from meshfold.search.bound import lower_bound
from meshfold.search.module import PlannedModule
from meshfold.search.result import PlannedLaunch
from meshfold.simulator.timing.collectives import cycles_of
from meshfold.simulator.timing.run import run_timing, time_together
from meshfold.simulator.timing.state import Run

FAST = {"accumulate": "bf16", "exp": "fast", "no_cache": True}
LLAMAS = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
}


class Figure(NamedTuple):
    title: str
    on_a_card: float
    samples: int = 0
    """For a rate, how many a call gives. Otherwise the figure is a time."""
    unit: float = 1e-6
    entry: str = ""

    def of(self, seconds: float) -> float:
        return self.samples / seconds if self.samples else seconds / self.unit

    def lead(self, seconds: float) -> float:
        return (self.of(seconds) / self.on_a_card) ** (1 if self.samples else -1)


class Work(NamedTuple):
    chip: str
    compile: Callable[..., mf.Compiled]
    figures: list[Figure]


def llama(size: str, **settings: object) -> mf.Compiled:
    import transformers as hf

    common = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    narrow = "*gate_proj*", "*up_proj*"
    with tempfile.TemporaryDirectory() as folder:
        hf.LlamaConfig(max_position_embeddings=131072, **common | LLAMAS[size]).save_pretrained(folder)
        storage = {"weights": "bfp8", "state": "bfp8", **dict.fromkeys(narrow, "bfp4")}
        settings |= {"storage": storage, "fidelity": dict.fromkeys(narrow, "LoFi")}
        return mf.compile(f"hf:{folder}", batch=32, prompt=128, context=160, **FAST, **settings)


def encoder(name: str, given: mf.Tensor, **settings: object) -> mf.Compiled:
    import torch
    import transformers as hf

    large = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    makers = {
        "bert": lambda: hf.BertForQuestionAnswering(hf.BertConfig(**large)),
        "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)),
        "resnet": lambda: hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)),
    }
    with torch.device("meta"):
        model = makers[name]().to(torch.bfloat16).eval()
    return mf.compile(model, given, storage="bfp8", fidelity="LoFi", **FAST, **settings)


def attention(**settings: object) -> mf.Compiled:
    queries, keys = (mf.Tensor((1, heads, 4096, 128), "bfp8") for heads in (32, 8))
    return mf.compile("attention", queries, keys, keys, causal=True, fidelity="HiFi2", no_cache=True, **settings)


def product(k: int, n: int, dtype: str, microseconds: float) -> Work:
    """As in the hand-tuned model, the activations are in L1."""
    tensors = mf.Tensor((32, k), "bf16"), mf.Tensor((k, n), dtype)
    settings = {"fidelity": "LoFi" if dtype == "bfp4" else "HiFi2", "layout": {"a": "l1", "b": "free", "c": "l1"}}
    figure = Figure(f"32x{k}x{n} in {dtype}, µs", microseconds)
    return Work("wormhole", partial(mf.compile, "matmul", *tensors, **FAST, **settings), [figure])


def tokens(size: str, rate: float, first_ms: float = 0) -> list[Figure]:
    name = f"Llama {'3.2' if size == '1B' else '3.1'} {size}"
    first = [Figure(f"{name}, first token, ms", first_ms, unit=1e-3, entry="prefill")] if first_ms else []
    return [Figure(f"{name}, tokens a second for each user", rate, 1, entry="decode"), *first]


def images(batch: int) -> mf.Tensor:
    return mf.Tensor((batch, 3, 224, 224), "bf16")


WORKS = {
    "llama-8b": Work("wormhole", partial(llama, "8B"), tokens("8B", 26.0, 104)),
    "llama-8b-blackhole": Work("blackhole-120", partial(llama, "8B"), tokens("8B", 42.1)),
    "llama-1b": Work("wormhole", partial(llama, "1B"), tokens("1B", 80.5, 23)),
    "llama-8b-n300": Work("wormhole-n300", partial(llama, "8B"), tokens("8B", 43.3)),
    "llama-70b-t3k": Work("wormhole-t3k", partial(llama, "70B"), tokens("70B", 15.9, 159)),
    "llama-70b-galaxy": Work("wormhole-galaxy", partial(llama, "70B"), tokens("70B", 72.5, 53)),
    "resnet": Work(
        "wormhole", partial(encoder, "resnet", images(16)), [Figure("ResNet-50, batch 16, a second", 4700, 16)]
    ),
    "vit": Work("wormhole", partial(encoder, "vit", images(8)), [Figure("ViT-base, batch 8, a second", 1370, 8)]),
    "bert": Work(
        "wormhole",
        partial(encoder, "bert", mf.Tensor((8, 384), "i64")),
        [Figure("BERT-large, 8 by 384, a second", 270, 8)],
    ),
    "attention": Work(
        "blackhole-120",
        partial(attention, accumulate="bf16", exp="fast"),
        [Figure("causal attention of length 4,096, µs", 1347)],
    ),
    "attention-default": Work("blackhole-120", attention, [Figure("the same with default flags, µs", 1347)]),
    "qkv": product(4096, 6144, "bfp8", 109),
    "output": product(4096, 4096, "bfp8", 83),
    "gate-or-up": product(4096, 14336, "bfp4", 184),
    "down": product(14336, 4096, "bfp8", 248),
}
MESHES = [name for name, work in WORKS.items() if work.chip.startswith("wormhole-")]
GROUPS = {"meshes": MESHES, "one-chip": [name for name in WORKS if name not in MESHES]}


def disturbed_seconds(planned: PlannedModule, chip: str) -> Iterator[float]:
    groups = [[planned.launches[number] for number in group] for group in planned.module.groups.values()]
    distinct = {tuple(id(launch.program) for launch in group): group for group in groups}
    for constants in disturbances(chip):
        mesh = Mesh.of(machine := machine_with(chip, constants))
        machine, collectives = mesh.chip if mesh else machine, planned.module.collectives
        cycles = {key: cycles_on(machine, group) for key, group in distinct.items()}
        total = sum(cycles[tuple(id(launch.program) for launch in group)] for group in groups)
        total += sum(cycles_of(each, planned.module.variables[each.source].tensor.dtype, mesh) for each in collectives)
        yield machine.seconds(total + machine.header.gap_cycles * (len(groups) + len(collectives) - 1))


def cycles_on(machine: Machine, group: list[PlannedLaunch]) -> float:
    runs = [Run(launch.at({}).program, launch.problem.integers) for launch in group]
    return time_together(runs, machine) if runs[1:] else run_timing(runs[0].program, machine, runs[0].integers).cycles


def least_seconds(planned: PlannedModule) -> float:
    """A chip's products at the peak rate, or all that it must have from DRAM at its peak, whichever takes longer."""
    bounds = [lower_bound(launch.problem, launch.plan.tensors) for launch in planned.launches]
    return planned.machine.seconds(max(sum(x.matrix_cycles for x in bounds), sum(x.dram_cycles for x in bounds)))


def launches_on_a_mock_card(planned: PlannedModule, chip: str) -> bool:
    sys.path.append(str(ROOT / "tests/tenstorrent"))
    from stack.install import HERE
    from stack.session import run_on_stack

    backend = backend_named("metalium")
    request, obstacles = emitting._prepare(backend, planned, None, top=1)
    if chip == "wormhole-galaxy":  # Its mock has no links that close the rings.
        request = replace(request, mesh=Mesh.of(machine_with(chip, {"system.networks.ethernet.topology": "mesh"})))
    with tempfile.TemporaryDirectory() as folder:
        if not obstacles:
            write_files(Path(folder), backend.emit(request))
            finished = run_on_stack(chip, HERE / "launch.py", folder, mock=True, seconds=1800)
            obstacles = [finished.output[-3000:]] if finished.status else []
    print(*obstacles, sep="\n", end="", file=sys.stderr)
    return not obstacles


def report(work: Work, yardstick: float) -> None:
    compiled = work.compile(target=work.chip)
    usage, whole = resource.getrusage(resource.RUSAGE_SELF), compiled._planned
    planning = f"{(usage.ru_utime + usage.ru_stime) / yardstick:.1f}", f"{usage.ru_maxrss / 1e3:,.0f}"
    for figure in work.figures:
        planned = whole.entry(figure.entry) if figure.entry else whole
        seconds, lead = planned.timing.seconds, figure.lead(planned.timing.seconds)
        leads = sorted(map(figure.lead, disturbed_seconds(planned, work.chip)))
        errors = accuracy_of(planned.launches, planned.timing.collective_cycles).values()
        error = max(median for median, _ in filter(None, errors))
        row(
            figure.title,
            f"`{work.chip}`",
            f"{figure.on_a_card:,}",
            f"{figure.of(seconds):,.{1 if figure.of(seconds) < 200 else 0}f}",
            f"**{lead:.2f}**" if min(lead - error, leads[0]) > 1 else f"{lead:.2f}",
            f"{error:.0%}",
            f"{leads[0]:.2f} to {leads[-1]:.2f}",
            f"{least_seconds(planned) / seconds:.0%}",
            *planning,
        )
        planning = "", ""
    if "--layers" in sys.argv:
        detail(compiled)
    if "--launch" in sys.argv and not launches_on_a_mock_card(whole, work.chip):
        sys.exit("It does not launch on a mock card.")


def main() -> None:
    if "--one" in sys.argv:
        name, yardstick = sys.argv[-2:]
        report(WORKS[name], float(yardstick))
        return
    seconds, _ = measure([str(ROOT / "benchmarks" / "yardstick.py")], repeats=1)
    heading("Work", "Machine", "Card", "Ours", "Lead", "Error", "Moved", "Share", "Planning, over ZigZag", "MB")
    flags = [each for each in sys.argv if each.startswith("--")]
    words = [each for each in sys.argv[1:] if each not in flags]
    for name in [name for word in words for name in GROUPS.get(word, [word])] or WORKS:
        subprocess.run([sys.executable, __file__, *flags, "--one", name, str(seconds)], check=True)


if __name__ == "__main__":
    main()
