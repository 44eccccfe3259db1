"""Runs other people's Triton kernels, as installed, on simulated Wormhole cores, and compares with PyTorch.

    python benchmarks/conformance.py [NAME ...]

Needs the `conformance` extra. Exits 1 if any kernel gives wrong values; a refusal is listed with its reason.
The last column says whether every launch of a case can be written as Metalium.
"""

import runpy
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from kernel_cases import Case, imported, normal, outcomes, print_table, selected


def liger(module: str, function: str, reference: Callable, *inputs: object, backward: bool = True) -> Case:
    path = f"liger_kernel.ops.{module}:Liger{function}Function"
    return Case(
        f"liger {module.rpartition('.')[2]}", lambda *args: imported(path).apply(*args), reference, inputs, backward
    )


def rms(x, w, eps):
    return F.rms_norm(x, x.shape[-1:], w, eps)


def rope(q, k, cos, sin):
    return tuple(x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin for x in (q, k))


def jsd(log_q, log_p):
    log_m = ((log_q.exp() + log_p.exp()) / 2).log()
    return sum(F.kl_div(log_m, side, reduction="batchmean", log_target=True) for side in (log_q, log_p)) / 2


def sparsemax(x, dim):
    ordered = x.sort(dim, descending=True).values
    thresholds = (ordered.cumsum(dim) - 1) / torch.arange(1, x.shape[dim] + 1)
    return (x - thresholds.max(dim, keepdim=True).values).clamp(min=0)


def poly_norm(x, w, b):
    return sum(w[3 - power] * rms(x**power, None, 1e-6) for power in (3, 2, 1)) + b


def liger_cases() -> Iterator[Case]:
    x, y, w, b = normal(3, 13, 100), normal(3, 13, 100), normal(100), normal(100)
    p, q, angles = normal(21, 77).softmax(-1), normal(21, 77).softmax(-1), normal(1, 9, 12).repeat(1, 1, 2)
    labels = torch.randint(0, 77, (21,)).index_fill(0, torch.tensor([4]), -100)
    yield liger("rms_norm", "RMSNorm", rms, x, w, 1e-6)
    yield liger("layer_norm", "LayerNorm", lambda x, w, b, eps: F.layer_norm(x, (100,), w, b, eps), x, w, b, 1e-5)
    yield liger("fused_add_rms_norm", "FusedAddRMSNorm", lambda x, r, *rest: (rms(x + r, *rest), x + r), x, y, w, 1e-6)
    yield liger("poly_norm", "PolyNorm", poly_norm, x, normal(3), normal(1)[0])
    yield liger(
        "group_norm", "GroupNorm", lambda x, w, b, _, groups, eps: F.group_norm(x, groups, w, b, eps),
        normal(2, 6, 37), normal(6), normal(6), 6, 3, 1e-5,
    )  # fmt: skip
    yield liger("dyt", "DyT", lambda x, a, w, b: w * torch.tanh(a * x) + b, x, normal(1), w, b, backward=False)
    yield liger("swiglu", "SiLUMul", lambda a, b: F.silu(a) * b, x, y)
    yield liger("geglu", "GELUMul", lambda a, b: F.gelu(a, approximate="tanh") * b, x, y)
    yield liger("relu_squared", "ReLUSquared", lambda x: x.relu() ** 2, x)
    yield liger("softmax", "Softmax", lambda x: x.softmax(-1), x)
    yield liger("sparsemax", "Sparsemax", sparsemax, x, -1)
    yield liger("rope", "Rope", rope, normal(2, 3, 9, 24), normal(2, 1, 9, 24), angles.cos(), angles.sin())
    yield liger("experimental.embedding", "Embedding", lambda table, ids: table[ids], normal(50, 70), labels.abs() % 50)
    yield liger("cross_entropy", "CrossEntropy", lambda x, y, _: F.cross_entropy(x, y), normal(21, 77), labels, None)
    yield liger("kl_div", "KLDivLoss", partial(F.kl_div, reduction="batchmean"), q.log(), p)
    yield liger("jsd", "JSD", jsd, q.log(), p.log(), backward=False)
    yield liger("tvd", "TVDLoss", lambda p, q: (p - q).abs().sum() / 2 / len(p), p, q, backward=False)


def fla(path: str, reference: Callable, *inputs: object, **keywords: object) -> Case:
    return Case(
        f"fla {path.rpartition(':')[2]}", lambda *args: imported(f"fla.{path}")(*args, **keywords), reference, inputs
    )


def gated_attention(q, k, v, g):
    decay = (g.cumsum(1)[:, :, None] - g.cumsum(1)[:, None]).permute(0, 3, 1, 2).exp().tril()
    return torch.einsum("bmhd,bnhd,bhmn,bnhe->bmhe", q, k, decay, v) * q.shape[-1] ** -0.5


def fla_cases() -> Iterator[Case]:
    x, g, p = normal(2, 75, 3, 20), -normal(2, 75, 3).abs() / 8, normal(21, 77).softmax(-1)
    chunks = partial(torch.split, split_size_or_sections=16, dim=1)
    yield fla("ops.utils.cumsum:chunk_local_cumsum", lambda g, _: torch.cat([c.cumsum(1) for c in chunks(g)], 1), g, 16)
    yield fla("ops.utils.cumsum:chunk_global_cumsum", lambda x: x.cumsum(1), x)
    yield fla("ops.utils.logsumexp:logsumexp_fwd", lambda x: x.logsumexp(-1), x)
    yield fla("ops.utils.softmax:softmax_fwd", lambda x: x.softmax(-1), x)
    yield fla("ops.utils.softmax:softmax_bwd", lambda p, d: p * (d - (p * d).sum(-1, keepdim=True)), p, normal(21, 77))
    yield fla("ops.utils.pooling:mean_pooling", lambda x, _: torch.stack([c.mean(1) for c in chunks(x)], 1), x, 16)
    yield fla("modules.norm.l2norm:l2norm", lambda x: x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt(), x)
    for path in ("fused_recurrent:fused_recurrent_simple_gla", "chunk:chunk_simple_gla"):
        yield fla(f"ops.simple_gla.{path}", gated_attention, x, normal(2, 75, 3, 20), normal(2, 75, 3, 24), g)


def helion_cases() -> Iterator[Case]:
    def generated(name: str, *args: torch.Tensor) -> torch.Tensor:
        bound = imported(f"helion_kernels:{name}").bind(args)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "generated.py")).write_text(bound.to_triton_code(bound.config_spec.default_config()))
            launcher = lambda kernel, grid, *args, **options: kernel[grid](*args)  # noqa: E731
            return runpy.run_path(str(path))[name](*args, _launcher=launcher)

    for name, reference, *inputs in (
        ("matmul", lambda a, b: (a @ b).relu(), normal(100, 70), normal(70, 50)),
        ("softmax", lambda x: x.softmax(-1), normal(45, 333)),
        ("column_sums", lambda x, y: (x * y).sum(0), normal(75, 130), normal(75, 130)),
    ):
        yield Case(f"helion {name}", partial(generated, name), reference, tuple(inputs))


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.autograd.set_multithreading_enabled(False)
    cases = (*liger_cases(), *fla_cases(), *helion_cases())
    counts = print_table(selected(cases, sys.argv[1:]), outcomes)
    sys.exit(bool(counts["WRONG"]))


if __name__ == "__main__":
    main()
