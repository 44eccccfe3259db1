"""Five classic matmul dataflows, each as a few pins on one kernel, beside the search's own choice."""

import sys

import meshfold as mf


def both(share: str) -> dict[str, str]:
    return {
        f"moves.{operand}.{key}": value for operand in "ab" for key, value in (("share", share), ("fetcher", "first"))
    }


# An 8x8 grid, and the same as 2x2 groups of 4x4 cores. A share has an entry for each dimension of its group.
FLAT, GROUPED = "m:8 n:8", "m:2 m:4 n:2 n:4"
DATAFLOWS = {
    "SUMMA": {"fold": FLAT, **both("multicast")},
    "systolic": {"fold": FLAT, **both("forward")},
    "systolic between groups, SUMMA within": {"fold": GROUPED, **both("forward multicast")},
    "SUMMA between groups, systolic within": {"fold": GROUPED, **both("multicast forward")},
    "split-K": {"fold": "m:4 n:4 k:4", "combine": "network"},
    "searched": {},
}
MACHINE = {"target": "softhier", "set": {"chip.array.shape": "8x8"}, "layout": "free"}


def main(size: int = 1024) -> None:
    a = b = mf.Tensor((size, size), "fp8")
    print(f"{size} cubed in fp8, on 8x8 SoftHier cores (simulated)\n")
    print(f"{'dataflow':<40}{'cycles':>10}{'of bound':>10}{'DRAM MB':>9}  bottleneck")
    runs = {name: {"pin": pins} for name, pins in DATAFLOWS.items()} | {"no reuse": {"baseline": "naive"}}
    for name, steering in runs.items():
        timing = mf.compile("matmul", a, b, **MACHINE, **steering).timing
        share = timing.bound_cycles / timing.cycles
        print(f"{name:<40}{timing.cycles:>10,}{share:>10.0%}{timing.dram_bytes / 1e6:>9.1f}  {timing.bottleneck}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
