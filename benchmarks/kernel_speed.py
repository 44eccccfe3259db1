"""Triton kernels beside the library's, row-wise kernels beside the machine's limits, and the gain from fusing a scan.

All figures are simulated, on wormhole, in bf16.
"""

import sys

import numpy as np
import torch
import triton
import triton.language as tl
from planning import ROOT

import meshfold as mf
from meshfold.frontends.launching import as_torch

SETTINGS = {"target": "wormhole", "accumulate": "bf16", "exp": "fast"}


def bf16(*shape: int) -> mf.Tensor:
    return mf.Tensor(shape, "bf16")


def triton_beside_library() -> None:
    print("| Triton kernel in `examples/` | Cycles over the library's |\n|---|---|")
    square, heads = bf16(4096, 4096), bf16(1, 32, 4096, 128)
    work = [("matmul", "4096 cubed", (square, square), {})]
    work += [
        ("attention", f"32 heads of 128, length 4096{', causal' * c}", (heads,) * 3, {"causal": c})
        for c in (False, True)
    ]
    for name, label, tensors, scalars in work:
        sources = (f"{ROOT}/examples/triton_{name}.py:{name}", name)
        theirs, ours = (mf.compile(source, *tensors, **scalars, **SETTINGS).timing.cycles for source in sources)
        print(f"| {name}, {label} | {theirs / ours:.3f} |", flush=True)


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def add(x: torch.Tensor, y: torch.Tensor) -> None:
    add_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, torch.empty_like(x), x.numel(), 1024)


def liger(name: str, *others: object):
    import liger_kernel.ops

    return lambda *tensors: getattr(liger_kernel.ops, f"Liger{name}Function").apply(*tensors, *others)


def rows() -> None:
    print("\n| 8192 rows of 4096 | Share of the bound | Busiest resource |\n|---|---|---|")
    x, y, w, b = (as_torch(np.zeros(shape, bf16().dtype.numpy)) for shape in [(8192, 4096)] * 2 + [(4096,)] * 2)
    for label, source, *tensors in (
        ("library softmax", "softmax", x),
        ("library layer_norm", "layer_norm", x, w, b),
        ("library swiglu", "swiglu", x, y),
        ("Triton add", add, x, y),
        ("Triton add, as flat vectors", add, x.ravel(), y.ravel()),
        ("Liger softmax", liger("Softmax"), x),
        ("Liger RMS norm", liger("RMSNorm", 1e-6), x, w),
        ("Liger SwiGLU", liger("SiLUMul"), x, y),
    ):
        host = (
            source
            if isinstance(source, str)
            else lambda x, y=None, f=source: f(*(each for each in (x, y) if each is not None))
        )
        compiled = mf.compile(host, *tensors, **SETTINGS)
        loads, timing = compiled._launches[0].trace.loads, compiled.timing
        busy = {"compute": loads["matrix"] + loads["vector"], "links": loads["noc"], "DRAM": loads["dram"]}
        busiest = max(busy, key=busy.get)
        print(f"| {label} | {timing.bound_cycles / timing.cycles:.0%} | {busiest}, {busy[busiest]:.0%} |", flush=True)


def step(function, *shapes: tuple[int, ...], result: tuple[int, ...]) -> mf.Compiled:
    """One element-wise operator of a framework, whose operands broadcast along dimensions of 1."""

    @mf.kernel
    def elementwise(a, b=None):
        out = mf.empty(result, "bf16")
        for at in mf.grid(**dict(zip("bmn", result, strict=True))):
            own = (
                x[*(i if size > 1 else 0 for i, size in zip(at, x.shape, strict=True))] for x in (a, b) if x is not None
            )
            out[at] = function(*own)
        return out

    return mf.compile(elementwise, *(bf16(*shape) for shape in shapes), **SETTINGS)


def chunk_scan(length: int = 4096, heads: int = 32, dim: int = 64, state: int = 128, chunk: int = 256) -> None:
    """The separate kernels are the operators of the scan as PyTorch would write it, each with its own best plan."""
    chunks = length // chunk
    decays, many = bf16(1, heads, chunks, chunk), heads * chunks
    inputs = [bf16(1, chunks, 1, chunk, chunk), bf16(1, length, heads, dim), decays, decays, bf16(1, length, 1, state)]
    fused = mf.compile("chunk_scan", *inputs, bf16(1, chunks, heads, dim, state), bf16(heads), **SETTINGS).timing
    square, tokens, down, across = (many, chunk, chunk), (many, chunk, dim), (many, chunk, 1), (many, 1, chunk)
    product, total = (lambda a, b: a * b), (lambda a, b: a + b)
    separate = [
        step(lambda a, b: a - b, down, across, result=square),
        step(mf.exp, square, result=square),
        *(step(product, square, other, result=square) for other in ((1, chunk, chunk), (1, chunk, chunk), across)),
        mf.compile("matmul", bf16(*square), bf16(*tokens), **SETTINGS),
        mf.compile("matmul", bf16(chunks, 1, chunk, state), bf16(chunks, heads, state, dim), **SETTINGS),
        step(mf.exp, down, result=down),
        *(step(product, tokens, other, result=tokens) for other in (down, (many, 1, 1))),
        *[step(total, tokens, tokens, result=tokens)] * 2,
    ]
    cycles, nbytes = (sum(getattr(each.timing, key) for each in separate) for key in ("cycles", "dram_bytes"))
    print(
        f"\nThe library's `chunk_scan` (length {length}, {heads} heads of {dim}, state {state}, chunks of {chunk}) is "
        f"{cycles / fused.cycles:.1f} times as fast as the same work\nin {len(separate)} separate kernels, each with "
        f"its own best plan. It moves {fused.dram_bytes / 1e6:.0f} MB through DRAM, and they move {nbytes / 1e6:.0f}."
    )


if __name__ == "__main__":
    parts = triton_beside_library, rows, chunk_scan
    for part in [part for part in parts if part.__name__ in sys.argv] or parts:
        part()
