"""What double buffering, the second corelet and hoisting gain on `spyre`, in simulated cycles.

Each is switched off by pins, in two ways: in the best plan with all else kept, and in a fresh search, which may
choose other blocks to make up for it.
"""

from tables import heading, row

import meshfold as mf


def f16(*shape):
    return mf.Tensor(shape, "f16")


CASES = {
    "matmul 2048x2048x2048": ("matmul", {"a": f16(2048, 2048), "b": f16(2048, 2048)}),
    "matmul 8192x512x512": ("matmul", {"a": f16(8192, 512), "b": f16(512, 512)}),
    "attention 8x1024x128": ("attention", dict.fromkeys("qkv", f16(1, 8, 1024, 128))),
    "rms_norm 4096x4096": ("rms_norm", {"x": f16(4096, 4096), "weight": f16(4096)}),
}


def switches(moves):
    one_slot = {f"moves.{name}.{key}": value for name in moves for key, value in (("depth", 1), ("ahead", False))}
    return {
        "double buffering": one_slot,
        "second corelet": {"datapaths": 1},
        "hoisting": {f"moves.{name}.hold": "" for name in moves},
    }


def main():
    heading(
        "Kernel",
        "Cycles",
        "Share of the bound",
        "Double buffering (`depth=1`)",
        "Second corelet (`datapaths=1`)",
        "Hoisting (`hold=`)",
    )
    for title, (kernel, tensors) in CASES.items():
        best = mf.compile(kernel, target="spyre", **tensors)
        moves, cycles, cells = best.plan.levels["core"].moves, best.timing.cycles, []
        for name, pins in switches(moves).items():
            # A held block needs no second slot, but one that is loaded at each step keeps its double buffer.
            freed = {f"moves.{key}.depth": max(move.depth, 2 + move.ahead) for key, move in moves.items() if move.hold}
            kept = mf.compile(
                kernel, target="spyre", plan=best.plan, pin=pins | (freed if name == "hoisting" else {}), **tensors
            )
            searched = mf.compile(kernel, target="spyre", pin=pins, **tensors)
            cells.append(f"{kept.timing.cycles / cycles:.2f}x, {searched.timing.cycles / cycles:.2f}x")
        row(title, f"{cycles:,}", f"{best.timing.bound_cycles / cycles:.0%}", *cells)


if __name__ == "__main__":
    main()
