"""Random loads and stores in random loops, however they are fused, cut and spread, act as if run one by one."""

import os
import random

import numpy as np
import pytest
from support.ktir import Text

import meshfold as mf

EXAMPLES = int(os.environ.get("MESHFOLD_EXAMPLES", 4))
ROWS, WIDTH, PROGRAMS = 8, 4, 2


def draw_block(rng, text, counters, values):
    """Adds statements to `text`, and returns them as functions of the tensors and of each name's value."""
    steps, values = [], list(values)
    for _ in range(rng.randint(2, 3)):
        name, tensor = f"v{len(text.lines)}", rng.choice("xyz")
        terms = [(counter, rng.choice([0, 0, 1, 2])) for counter in counters]
        first = rng.choice([0, 0, 0, 1, 2])
        at = " + ".join([str(first), *(f"%{counter} * {k}" for counter, k in terms if k)]) + f", %id * {WIDTH}"

        def window(tensors, known, tensor=tensor, terms=terms, first=first):
            row = first + sum(known[counter] * k for counter, k in terms)
            return tensors[tensor][row : row + 2, known["id"] * WIDTH :][:, :WIDTH]

        if len(counters) < 2 and rng.random() < 0.35:
            steps.append(draw_loop(rng, text, name, counters, values))
            continue
        if not values or rng.random() < 0.7:
            other = rng.choice([f"{name}_loaded", *values])
            text.load(f"{name}_loaded", tensor, at, (2, WIDTH))
            text.add(f"%{name} = arith.addf %{name}_loaded, %{other} : T<2x{WIDTH}>")

            def load(tensors, known, name=name, other=other, window=window):
                part = window(tensors, known)
                known[f"{name}_loaded"] = np.pad(part, [(0, 2 - len(part)), (0, 0)])
                known[name] = known[f"{name}_loaded"] + known[other]

            steps.append(load)
            values.append(name)
            if rng.random() < 0.5:
                continue
            tensor = rng.choice("xyz")
        text.store(value := rng.choice(values[-2:]), tensor, at, (2, WIDTH))

        def store(tensors, known, value=value, window=window, tensor=tensor):
            part = window(tensors, known, tensor)
            part[...] = known[value][: len(part)]

        steps.append(store)
    return steps


def draw_loop(rng, text, counter, counters, values):
    trips = rng.randint(2, 3)
    text.add(f"scf.for %{counter} = %c0 to %c{trips} step %c1 {{")
    body = draw_block(rng, text, [*counters, counter], values)
    text.add("}")

    def loop(tensors, known):
        for known[counter] in range(trips):
            for step in body:
                step(tensors, known)

    return loop


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_accesses_keep_their_order(seed, tmp_path):
    rng, shape, steps = random.Random(seed), (ROWS, WIDTH * PROGRAMS), []
    text = Text("x y z", grid=(PROGRAMS,)).add("%id = ktdp.get_compute_tile_id : index")
    text.view("x", shape).view("y", shape).view("z", shape)
    while "ktdp.store" not in str(text):
        steps += draw_block(rng, text, [], [])
    (path := tmp_path / "kernel.mlir").write_text(str(text))
    arrays = dict(zip("xyz", np.random.default_rng(seed).integers(-9, 9, (3, *shape)).astype(np.float32), strict=True))
    expected = {name: array.copy() for name, array in arrays.items()}
    for program in range(PROGRAMS):
        known = {"id": program}
        for step in steps:
            step(expected, known)
    mf.compile(path, **arrays, target="examples/spyre/device.mlir", tune=False)(**arrays)
    np.testing.assert_equal(arrays, expected)
