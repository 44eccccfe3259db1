"""How near the lower bound the search gets on 1,024 cores, or with `odd`, what odd sizes cost. All is simulated."""

import statistics
import sys

from tables import detail, heading, row

import meshfold as mf

WEIGHTS = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
"""N and K of DeepSeek-V3's layers."""


def matmul(m: int, k: int, n: int, dtype: str, **steering: object) -> mf.Compiled:
    return mf.compile("matmul", mf.Tensor((m, k), dtype), mf.Tensor((k, n), dtype), **steering)


def share_of(compiled: mf.Compiled) -> float:
    timing = compiled.timing
    if "--plans" in sys.argv:
        detail(compiled, f"\n  model       {timing.model_cycles:,} cycles")
    return timing.bound_cycles / timing.cycles


def on_many_cores() -> None:
    softhier, shares = {"target": "softhier", "layout": "free"}, []
    heading("N", "K", "Share at M = 4096", "Share at M = 64")
    for n, k in WEIGHTS:
        shares.append([share_of(matmul(m, k, n, "fp8", **softhier)) for m in (4096, 64)])
        row(n, k, *(f"{share:.1%}" for share in shares[-1]))
    row("geometric mean", "", *(f"**{statistics.geometric_mean(column):.1%}**" for column in zip(*shares, strict=True)))

    one, two = ((mf.Tensor((batch, 32, 4096, 128), dtype),) * 3 for batch, dtype in ((1, "bf16"), (2, "f16")))
    others = {
        "8192 cubed": matmul(8192, 8192, 8192, "fp8", **softhier),
        "attention in bf16, 32 heads of 128, length 4096": mf.compile("attention", *one, **softhier),
        "the same with `core.matrix.runs_alone` off": mf.compile(
            "attention", *one, set={"core.matrix.runs_alone": False}, **softhier
        ),
        "a batch of two in f16, on `flatattention`": mf.compile(
            "attention", *two, target="flatattention", layout="free"
        ),
    }
    print()
    heading("Other work", "Share")
    for label, compiled in others.items():
        row(label, f"{share_of(compiled):.1%}")


def odd_sizes() -> None:
    heading("On `wormhole`", "Cycles", "The round size's", "Slower, beyond the work padded to tiles")
    for size in (1024, 2048, 4096):
        even, odd = (matmul(n, n, n, "bf16", target="wormhole").timing.cycles for n in (size, size + 1))
        excess = odd / even / ((size + 32) / size) ** 3 - 1
        row(f"{size + 1} cubed", f"{odd:,}", f"{even:,}", f"{excess:.0%}")


if __name__ == "__main__":
    odd_sizes() if "odd" in sys.argv else on_many_cores()
