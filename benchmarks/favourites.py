"""The closed-form model's favourite beside the tuned winner, on 50 drawn problems. All times are simulated."""

import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from tables import detail

import meshfold as mf

TARGETS = ("wormhole", "blackhole", "wormhole", "blackhole-120", "softhier")
SIDES = (32, 128, 197, 384, 512, 768, 1000, 1024, 2048, 3072, 4096)


class Case(NamedTuple):
    target: str
    kernel: str
    shapes: dict[str, tuple[int, ...]]
    keywords: dict[str, object]


def problems(draw: random.Random) -> Iterator[tuple[str, dict, dict]]:
    for _ in range(22):
        m, k, n = (draw.choice(SIDES) for _ in range(3))
        yield "matmul", {"a": (m, k), "b": (k, n)}, {"accumulate": draw.choice(("f32", "bf16"))}
    for _ in range(10):
        heads = (1, draw.choice((4, 12, 32)), draw.choice((197, 512, 1024)), draw.choice((64, 128)))
        yield "attention", dict.fromkeys("qkv", heads), {"causal": draw.random() < 0.5, "exp": "fast"}
    for _ in range(6):
        batch, length = draw.choice((1, 4, 16)), draw.choice((512, 2048))
        yield "decode", {"q": (batch, 32, 128), **dict.fromkeys("kv", (batch, 8, length, 128))}, {"exp": "fast"}
    for kernel in ("softmax", "rms_norm", "layer_norm") * 4:
        yield kernel, {"x": (draw.choice(SIDES), draw.choice(SIDES[3:]))}, {}


def cases(seed: int = 0) -> list[Case]:
    drawn = problems(random.Random(seed))
    found = [Case(TARGETS[number % len(TARGETS)], *problem) for number, problem in enumerate(drawn)]
    return [case._replace(keywords={}) if case.target == "softhier" else case for case in found]  # It has only f32.


def loss(case: Case) -> float:
    tensors = {name: mf.Tensor(shape, "bf16") for name, shape in case.shapes.items()}
    favourite, winner = (
        mf.compile(case.kernel, target=case.target, tune=tune, no_cache=True, **tensors, **case.keywords)
        for tune in (False, True)
    )
    return favourite.timing.cycles / winner.timing.cycles - 1


def main() -> None:
    with ProcessPoolExecutor() as pool:
        losses = list(pool.map(loss, cases()))
    for each, case in sorted(zip(losses, cases(), strict=True), key=lambda pair: -pair[0])[:5]:
        detail(f"{each:.1%}", *case)
    print(
        f"The favourite is {statistics.median(losses):.1%} slower in the median, over 15% slower in "
        f"{sum(each > 0.15 for each in losses)}, and {max(losses):.0%} slower at worst."
    )


if __name__ == "__main__":
    main()
