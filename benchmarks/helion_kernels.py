"""Helion kernels, from which Helion generates the Triton that `conformance.py` runs."""

import helion
import helion.language as hl
import torch


@helion.kernel
def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    c = torch.empty([a.size(0), b.size(1)], dtype=a.dtype, device=a.device)
    for m, n in hl.tile(c.size()):
        total = hl.zeros([m, n], dtype=torch.float32)
        for k in hl.tile(a.size(1)):
            total = torch.addmm(total, a[m, k], b[k, n])
        c[m, n] = total.relu()
    return c


@helion.kernel
def softmax(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        y[rows, :] = torch.softmax(x[rows, :], dim=1)
    return y


@helion.kernel
def column_sums(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    sums = torch.zeros([x.size(1)], dtype=x.dtype, device=x.device)
    for rows, columns in hl.tile(x.size()):
        hl.atomic_add(sums, [columns], (x[rows, columns] * y[rows, columns]).sum(0))
    return sums
