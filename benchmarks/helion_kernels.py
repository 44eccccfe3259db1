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


@helion.kernel
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For heads x length x dim. With the result comes each row's log-sum-exp, in base 2."""
    heads, length = q.size(0), q.size(1)
    dim = hl.specialize(q.size(2))
    out, lse = torch.empty_like(q), torch.empty([heads, length], dtype=torch.float32, device=q.device)
    scale = dim**-0.5 * 1.44269504
    for h, m in hl.tile([heads, length]):
        top = hl.full([h, m], float("-inf"), dtype=torch.float32)
        total = torch.full_like(top, 1.0)
        mixed = hl.zeros([h, m, dim], dtype=torch.float32)
        queries = q[h, m, :]
        for n in hl.tile(length):
            scores = torch.bmm(queries, k[h, n, :].transpose(1, 2))
            new_top = torch.maximum(top, torch.amax(scores, -1) * scale)
            weights = torch.exp2(scores * scale - new_top[:, :, None])
            fade = torch.exp2(top - new_top)
            total = total * fade + torch.sum(weights, -1)
            mixed = torch.baddbmm(mixed * fade[:, :, None], weights.to(v.dtype), v[h, n, :])
            top = new_top
        lse[h, m] = top + torch.log2(total)
        out[h, m, :] = (mixed / total[:, :, None]).to(out.dtype)
    return out, lse
