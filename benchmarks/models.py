"""Real models on simulated Wormhole, against the same models unfused with TTNN's rules.

    python benchmarks/models.py [wormhole] [planning] [MODEL ...] [--layers]

planning: CPU seconds for one layer and for twelve, and from the cache.
"""

import os
import sys
import tempfile
import time

import torch
from subjects import Subject, compiled, distilgpt2, error, llama_layer, minilm, set_up
from tables import detail, heading, row

import meshfold as mf

MODELS = {each.__name__: each for each in (minilm, distilgpt2, llama_layer)}


def on_wormhole(subjects: dict[str, Subject]) -> None:
    heading(
        "Model", "Launches", "µs", "Speed over unfused", "DRAM MB", "Unfused MB", "Arena over the peak alive", "Error"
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
        megabytes = (f"{each / 1e6:.0f}" for each in nbytes)
        row(
            name,
            launches,
            f"{seconds[0] * 1e6:,.0f}",
            f"{seconds[1] / seconds[0]:.2f}",
            *megabytes,
            f"{arena:.2f}",
            f"{off:.0e}",
        )
        if "--layers" in sys.argv:
            detail(*models, *baselines)


def planning() -> None:
    print()
    heading("Planning Llama layers for `wormhole`", "CPU seconds (measured)")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MESHFOLD_CACHE"] = folder
        for label, layers, cached in (("1", 1, False), ("12", 12, True), ("12, from the cache", 12, True)):
            subject = llama_layer(layers)
            torch.onnx.export(subject.module.eval(), subject.inputs, path := f"{folder}/model.onnx", verbose=False)
            start = time.process_time()
            mf.compile(path, *subject.inputs, target="wormhole", no_cache=not cached)
            print(f"| {label} | {time.process_time() - start:.1f} |", flush=True)


def main() -> None:
    set_up()
    parts = [part for part in ("wormhole", "planning") if part in sys.argv] or ("wormhole", "planning")
    if "wormhole" in parts:
        on_wormhole({name: MODELS[name]() for name in [name for name in MODELS if name in sys.argv] or MODELS})
    if "planning" in parts:
        planning()


if __name__ == "__main__":
    main()
