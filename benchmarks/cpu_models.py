"""Whole models in f32 at batch 1, beside ONNX Runtime, OpenVINO and Inductor. All take turns within one run.

    python benchmarks/cpu_models.py [--threads N ...] [--rivals NAME ...] [--winograd] [MODEL ...]

Each rival has its settings for the least latency: all graph optimisations, frozen weights, and f32 arithmetic.
A contender's time is the median call of its best turn.
"""

import argparse
import copy
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
import subjects
import torch
from stopwatch import best_times, keep_freed_memory
from subjects import Subject
from tables import detail, heading, row, this_computer

import meshfold as mf

MODELS = {
    "minilm": "all-MiniLM-L6-v2",
    "bert": "BERT-base",
    "vit": "ViT-base",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "distilgpt2": "distilgpt2",
}


def in_onnx_runtime(subject: Subject, path: str, threads: int) -> Callable:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))[0]


def in_openvino(subject: Subject, path: str, threads: int) -> Callable:
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({port: list(given.shape) for port, given in zip(model.inputs, subject.inputs, strict=True)})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings | {"ENABLE_CPU_PINNING": False}).create_infer_request()
    return lambda *inputs: request.infer(list(map(np.asarray, inputs)), share_inputs=True, share_outputs=True)[0]


def in_inductor(subject: Subject, path: str, threads: int) -> Callable:
    torch._dynamo.reset()
    return torch.compile(copy.deepcopy(subject.module), dynamic=False, options={"freezing": True})


RIVALS = {"onnxruntime": in_onnx_runtime, "openvino": in_openvino, "inductor": in_inductor}


def in_meshfold(subject: Subject, threads: int, winograd: bool) -> Callable:
    source = subject.onnx or subject.module.eval()
    return mf.compile(source, *subject.inputs, target="cpu", set={"chip.array.shape": [threads, 1]}, winograd=winograd)


def measure(subject: Subject, path: str, threads: int, flags: argparse.Namespace) -> tuple[list[float], float]:
    """Our seconds and then the rivals', and our error over the largest value."""
    torch.set_num_threads(threads)
    expected = subject.module(*subject.inputs).numpy()
    rivals = (RIVALS[name](subject, path, threads) for name in flags.rivals)
    contenders = [in_meshfold(subject, threads, flags.winograd), *rivals]
    errors = [np.abs(np.asarray(run(*subject.inputs)) - expected).max() / np.abs(expected).max() for run in contenders]
    assert max(errors) < 1e-3, errors
    return best_times([(run, subject.inputs) for run in contenders], seconds_a_turn=0.3, seconds_in_all=10), errors[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, len(os.sched_getaffinity(0))}))
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--winograd", action="store_true")
    flags = parser.parse_args()
    subjects.set_up()
    keep_freed_memory()
    titles = [title for threads in flags.threads for title in (f"ms on {threads}", "Ratio")]
    heading(f"Measured on {this_computer()}", *titles, "Error")
    ratios: dict[int, list[float]] = {threads: [] for threads in flags.threads}
    for name in flags.models:
        subject, cells = getattr(subjects, name)(), []
        with tempfile.TemporaryDirectory() as folder:
            if not (path := subject.onnx):
                path = str(Path(folder, "model.onnx"))
                torch.onnx.export(subject.module.eval(), subject.inputs, path, verbose=False)
            for threads in flags.threads:
                times, error = measure(subject, path, threads, flags)
                ratios[threads].append(ratio := min(times[1:]) / times[0])
                cells += [f"{times[0] * 1e3:.1f}", f"{ratio:.2f}"]
                rivals = (
                    f"{rival} {seconds * 1e3:.1f}" for rival, seconds in zip(flags.rivals, times[1:], strict=True)
                )
                detail(f"{name} on {threads}, ms:", *rivals)
        row(MODELS[name], *cells, f"{error:.0e}")
    means = [cell for found in ratios.values() for cell in ("", f"**{statistics.geometric_mean(found):.2f}**")]
    row("geometric mean", *means, "")


if __name__ == "__main__":
    main()
