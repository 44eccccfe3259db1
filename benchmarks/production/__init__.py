"""The cases of `production_kernels.py`, a file for each source or topic. All are forward passes."""

from collections.abc import Iterator

import torch
from kernel_cases import Case

from production import attention, delta_rules, gems, inductor, layers, matmuls, sampling


def all_cases() -> Iterator[Case]:
    for source in (attention, matmuls, layers, sampling, delta_rules, gems, inductor):
        torch.manual_seed(0)  # so that a case added to one file leaves the others' inputs alone
        yield from source.cases()
