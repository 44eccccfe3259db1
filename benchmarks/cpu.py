"""Native code against NumPy and PyTorch: side by side, on the same threads, packing and allocation counted.

    python benchmarks/cpu.py [WORD ...] [--threads N ...]     only the cases whose names hold one of the words

Each contender has up to nine turns, taken in rotation once the others' threads have gone quiet. Its time is the
median call of its best turn. Every result is first checked against PyTorch's.
"""

import argparse
import math
import os
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import threadpoolctl
import torch
from stopwatch import best_times, keep_freed_memory
from tables import detail, heading, row, this_computer
from torch.nn import functional

import meshfold as mf
from meshfold.backends.cpu.peak import multiply_adds_per_second

PRODUCTS = [  # M, N, K
    *((n, n, n) for n in (64, 128, 256, 512, 1024, 2048, 4096)),
    *((n, n, n) for n in (67, 127, 509, 1021, 2039)),
    *((64, 4096, 4096), (4096, 64, 4096), (4096, 4096, 64), (64, 64, 4096), (4096, 64, 64), (64, 4096, 64)),
    *((128, 3072, 768), (128, 768, 3072), (1000, 1000, 1000), (97, 3001, 1009)),
]
NARROW = [(256, 256, 256), (512, 512, 512), (1024, 1024, 1024), (128, 3072, 768), (128, 768, 3072)]
FUSED = [(128, 3072, 768), (512, 3072, 768), (2048, 1024, 256), (1024, 4096, 1024)]
LENGTHS = [256, 512, 1024, 2048, 4096]
ROWS = [(128, 768), (1024, 1024), (4096, 1000), (2048, 4096), (16384, 128)]
CONVOLUTIONS = [  # channels in and out, the input's side, the filter's, and the stride: all of ResNet-18's
    *((3, 64, 224, 7, 2), (64, 64, 56, 3, 1), (64, 128, 56, 3, 2), (64, 128, 56, 1, 2), (128, 128, 28, 3, 1)),
    *((128, 256, 28, 3, 2), (128, 256, 28, 1, 2), (256, 256, 14, 3, 1), (256, 512, 14, 3, 2)),
    *((256, 512, 14, 1, 2), (512, 512, 7, 3, 1)),
]
GROUPS = {
    "matmul": f"matmul, {len(PRODUCTS)} shapes from 64 to 4096, flat and prime ones too",
    "bf16": f"matmul in bf16, {len(NARROW)} shapes",
    "int8": "the same in int8",
    "triton": "the Triton example matmul, 3 sizes",
    "gelu": f"matmul, bias and GELU, {len(FUSED)} shapes",
    "attention": "attention, lengths 256 to 4096, causal and not",
    "softmax": f"softmax, {len(ROWS)} shapes",
    "layer_norm": "layer norm",
    "rms_norm": "RMS norm",
    "conv2d": f"ResNet-18's {len(CONVOLUTIONS)} convolutions, batch 1, NCHW",
}


class Case(NamedTuple):
    group: str
    label: str
    source: object
    shapes: list
    keywords: dict
    multiply_adds: float
    in_torch: object
    in_numpy: object = None
    dtype: torch.dtype = torch.float32


def cases():
    for m, n, k in PRODUCTS:
        yield Case("matmul", f"{m}x{n}x{k}", "matmul", [(m, k), (k, n)], {}, m * n * k, torch.matmul, np.matmul)
    for m, n, k in NARROW:
        label, shapes = f"{m}x{n}x{k}", [(m, k), (k, n)]
        yield Case("bf16", label, "matmul", shapes, {}, m * n * k, torch.matmul, dtype=torch.bfloat16)
        yield Case("int8", label, "matmul", shapes, {}, m * n * k, torch._int_mm, dtype=torch.int8)
    example = f"{Path(__file__).parents[1] / 'examples/triton_matmul.py'}:matmul"
    for n in (512, 1021, 2048):
        yield Case("triton", f"{n}x{n}x{n}", example, [(n, n)] * 2, {}, n**3, torch.matmul, np.matmul)
    for m, n, k in FUSED:
        shapes, rival = [(m, k), (k, n), (n,)], lambda a, b, bias: functional.gelu(torch.addmm(bias, a, b))
        yield Case("gelu", f"{m}x{n}x{k}", "matmul", shapes, {"activation": "gelu"}, m * n * k, rival)
    for length in LENGTHS:
        for causal in (False, True):
            heads = 8 if length < 2048 else 4

            def rival(q, k, v, causal=causal):
                return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

            label, work = f"{heads}x{length}x64{' causal' * causal}", heads * length**2 * 128 / (1 + causal)
            yield Case("attention", label, "attention", [(1, heads, length, 64)] * 3, {"causal": causal}, work, rival)
    for name, vectors, rival in (
        ("softmax", 0, lambda x: torch.softmax(x, -1)),
        ("layer_norm", 2, lambda x, w, b: functional.layer_norm(x, w.shape, w, b, 1e-5)),
        ("rms_norm", 1, lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5)),
    ):
        for m, n in ROWS:
            yield Case(name, f"{m}x{n}", name, [(m, n), *[(n,)] * vectors], {"eps": 1e-5} if vectors else {}, 0, rival)
    for inputs, outputs, side, size, stride in CONVOLUTIONS:
        shapes, keywords = [(1, inputs, side, side), (outputs, inputs, size, size)], {"stride": stride}
        keywords["padding"] = size // 2

        def rival(x, w, keywords=keywords):
            return functional.conv2d(x, w, **keywords)

        label, work = (
            f"{inputs}>{outputs} at {side}, {size}x{size}/{stride}",
            math.prod(shapes[1]) * (side // stride) ** 2,
        )
        yield Case("conv2d", label, "conv2d", shapes, keywords, work, rival)


def measure(case, threads, clock, tune):
    """Seconds for meshfold, PyTorch and NumPy."""
    generator = torch.Generator().manual_seed(0)
    scale = 1 if case.dtype.is_floating_point else 20
    tensors = [(torch.randn(shape, generator=generator) * scale).to(case.dtype) for shape in case.shapes]
    arrays = [tensor.numpy() for tensor in tensors] if case.dtype is torch.float32 else tensors
    machine = {"chip.array.shape": [threads, 1]}
    compiled = mf.compile(case.source, *arrays, target="cpu", set=machine, tune=tune, **case.keywords)
    expected, error = case.in_torch(*tensors), 2**-7 if case.dtype is torch.bfloat16 else 1e-4
    result = torch.as_tensor(compiled(*arrays))
    torch.testing.assert_close(result, expected, rtol=0, atol=error * float(expected.abs().max()))
    rivals = [(case.in_torch, tensors), *([(case.in_numpy, arrays)] if case.in_numpy else [])]
    return best_times([(compiled, arrays), *rivals], clock)


def summaries(threads, peak, flags):
    """For each group, its ratio and its share of the peak, in words."""
    torch.set_num_threads(threads)
    threadpoolctl.threadpool_limits(threads)
    detail(f"{f'threads: {threads}':<40}{'meshfold':>10}{'PyTorch':>10}{'NumPy':>10}  ratio  of peak  (microseconds)")
    groups = {}
    for case in cases():
        name = f"{case.group} {case.label}"
        if not flags.words or any(word in name for word in flags.words):
            times = measure(case, threads, time.thread_time if flags.busy else time.perf_counter, not flags.no_tune)
            ratio, share = min(times[1:]) / times[0], case.multiply_adds / times[0] / peak
            groups.setdefault(case.group, []).append((ratio, share))
            columns = "".join(f"{seconds * 1e6:>10.1f}" for seconds in times)
            detail(f"{name:<40}{columns:<30}{ratio:>7.2f}{f'{share:.0%}' if share else '':>9}")
    return {group: in_words(*zip(*found, strict=True)) for group, found in groups.items()}


def in_words(ratios, shares):
    share = statistics.median(shares)
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})", f"{share:.0%}" if share else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, len(os.sched_getaffinity(0))}))
    parser.add_argument("--no-tune", action="store_true", help="take the model's favourite plan")
    parser.add_argument("--busy", action="store_true", help="with one thread on a busy machine: count its CPU time")
    flags = parser.parse_args()
    if forced := [name for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if name in os.environ]:
        sys.exit(f"Unset {' and '.join(forced)}, so that NumPy runs its best kernel.")
    keep_freed_memory()
    torch.set_grad_enabled(False)
    peak = max(multiply_adds_per_second.__wrapped__() for _ in range(50))
    columns = [summaries(threads, peak * threads, flags) for threads in flags.threads]
    blas = next(each for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas")
    print(
        f"Measured on {this_computer()}, with a peak of {2 * peak / 1e9:.0f} GFLOPS a core. NumPy {np.__version__} has "
        f"{blas['internal_api']} {blas['version']} ({blas.get('architecture')}), and PyTorch is {torch.__version__}.\n"
    )
    heading("Work", *(title for threads in flags.threads for title in (f"Ratio on {threads}", "Of peak")))
    for group in columns[0]:
        row(GROUPS[group], *(cell for column in columns for cell in column[group]))


if __name__ == "__main__":
    main()
