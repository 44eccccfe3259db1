"""Runs `kernel` of each Python file named on standard input in Triton's interpreter, on the arrays beside it."""

import os
import runpy
import sys

os.environ["TRITON_INTERPRET"] = "1"  # Before Triton is imported, so this needs a process of its own.

import numpy as np
import torch

for line in sys.stdin:
    path, *grid = line.split()
    arrays = dict(np.load(f"{path}.npz"))
    runpy.run_path(path)["kernel"][tuple(map(int, grid))](*map(torch.from_numpy, arrays.values()))
    np.savez(f"{path}.npz", **arrays)
    print("done", flush=True)
