"""How well the closed-form model follows the simulator, and the search finds the best of a whole small space."""

import itertools
import statistics

import meshfold as mf
from meshfold.library import KERNELS
from meshfold.machine.load import load_machine
from meshfold.plan.pins import Pins
from meshfold.plan.plan import LevelPlan, MeshDimension, Move, Plan
from meshfold.plan.problem import Problem
from meshfold.search.placements import Boundary
from meshfold.search.search import model_cycles, search, try_plan

WORK = [
    *(
        ("matmul", {"a": (m, k), "b": (k, n)})
        for m, k, n in [(512,) * 3, (2048,) * 3, (64, 4096, 4096), (4096, 512, 1000)]
    ),
    ("attention", dict.fromkeys("qkv", (1, 16, 1024, 64))),
    ("decode", {"q": (4, 32, 128), "k": (4, 8, 2048, 128), "v": (4, 8, 2048, 128)}),
    ("softmax", {"x": (2048, 2048)}),
]


def problem_of(kernel: str, shapes: dict, target: str, changes: dict | None = None) -> Problem:
    traced = KERNELS[kernel].trace({name: mf.Tensor(shape, "bf16") for name, shape in shapes.items()})
    return Problem.of(traced.kernel, load_machine(target, changes))


def whole_space(problem: Problem):
    """Every fold of four cores, power-of-two block, way of sharing, mover of each load, and read-ahead."""
    folds = [((a, 2), (b, 2)) for a, b in itertools.permutations("mnk", 2)] + [((axis, 4),) for axis in "mnk"]
    tensors = {name: problem.default_placement(name) for name in problem.tensors}
    for fold, *sizes in itertools.product(folds, *[(32, 64, 128)] * 3):
        spread = dict(fold)
        if any(size * spread.get(axis, 1) > problem.extents[axis] for axis, size in zip("mnk", sizes, strict=True)):
            continue
        ways = [
            [
                Move(mover, 2 + ahead, "", (share,), ahead=ahead)
                for mover in ("reader", "writer")
                for share, ahead in options
            ]
            for options in (
                [("separate", False), ("multicast", False), ("multicast", True)]
                if axis in spread
                else [("separate", False)]
                for axis in "nm"
            )
        ]
        for a, b in itertools.product(*ways):
            moves = {"a": a, "b": b, "c": Move("writer")}
            level = LevelPlan(
                dict(zip("mnk", sizes, strict=True)),
                ("m", "n"),
                tuple(MeshDimension(*d) for d in fold),
                width=2,
                moves=moves,
            )
            yield Plan("matmul", {"core": level}, tensors)


def main() -> None:
    print("| Machine | Plans simulated | Model's median error | 90th percentile |\n|---|---|---|---|")
    for target in ("wormhole", "blackhole", "softhier"):
        problems = [problem_of(kernel, shapes, target) for kernel, shapes in WORK]
        errors = [
            abs(model_cycles(problem, trial.plan) / trial.trace.cycles - 1)
            for problem in problems
            for trial in search(problem, Pins(problem, {}), Boundary())
        ]
        median, tail = statistics.median(errors), statistics.quantiles(errors, n=10)[-1]
        print(f"| `{target}` | {len(errors)} | {median:.1%} | {tail:.1%} |", flush=True)

    problem = problem_of("matmul", {"a": (128, 128), "b": (128, 128)}, "wormhole", {"chip.array.shape": [2, 2]})
    times = [try_plan(problem, plan).trace.cycles for plan in whole_space(problem)]
    found = search(problem, Pins(problem, {}), Boundary())[0].trace.cycles
    ratio = found / min(times)
    print(f"\nFor 128 cubed on 2x2 cores, the winner takes {ratio:.2f} times the best of {len(times):,} plans.")


if __name__ == "__main__":
    main()
