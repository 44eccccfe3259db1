"""Philox 4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011)."""

import numpy as np

MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
WORD = 2**32


def philox(seed: int, counters: np.ndarray) -> np.ndarray:
    """Four rows of words. Each column is for a counter whose other three words are zero."""
    first = counters.astype(np.uint64)
    second = third = fourth = np.zeros_like(first)
    keys = seed % WORD, seed // WORD
    for _ in range(10):
        first_high, first_low = np.divmod(first * MULTIPLIERS[0], WORD)
        third_high, third_low = np.divmod(third * MULTIPLIERS[1], WORD)
        first, third = third_high ^ second ^ keys[0], first_high ^ fourth ^ keys[1]
        second, fourth = third_low, first_low
        keys = [(key + step) % WORD for key, step in zip(keys, KEY_STEPS, strict=True)]
    return np.stack([first, second, third, fourth]).astype(np.uint32)


def uniform(words: np.ndarray) -> np.ndarray:
    """In [0, 1), as Triton does it: words are signed, and the negative ones are mirrored."""
    signed = words.view(np.int32)
    return np.maximum(signed, ~signed) / 2**31
