"""Seeded damage to MLIR text, for testing that a reader refuses it cleanly."""

import random
import re

PIECES = re.compile(r'"[^"\n]*"|[%#!@^]?[\w.$]+|\s+|.')
STRAYS = [
    '"',
    "{",
    "}",
    "(",
    "<",
    ">",
    "[",
    "?",
    "-",
    "0",
    "-1",
    "0x",
    "1.5",
    "9" * 19,
    "9" * 5000,
    "é",
    "\0",
    "{}",
    "[]",
]


def mutants(text, count, seed=0):
    """`count` copies of `text` without its comments, each with a token or a few dropped, doubled or replaced."""
    rng = random.Random(seed)
    pieces = PIECES.findall(re.sub(r"//.*", "", text))
    solid = [at for at, piece in enumerate(pieces) if not piece.isspace()]
    for _ in range(count):
        changed = list(pieces)
        for at in rng.sample(solid, rng.choice([1, 1, 1, 2, 4])):
            alike = [other for other in solid if pieces[other][0] == pieces[at][0]]
            choices = ["", pieces[at] * 2, pieces[rng.choice(solid)], pieces[rng.choice(alike)], rng.choice(STRAYS)]
            changed[at] = rng.choice(choices)
        yield "".join(changed[: rng.choice(solid)] if rng.random() < 0.05 else changed)
