"""Emitted Triton against cuBLAS and PyTorch, side by side on one GPU.

    python benchmarks/gpu.py [WORD ...]                 only the cases whose names hold one of the words
    TRITON_INTERPRET=1 python benchmarks/gpu.py         without a GPU: small shapes, values only

Each case is planned for `h100`, emitted, and compared with PyTorch in f32. Then its configurations and PyTorch are
timed by `triton.testing.do_bench`, which clears L2 and here takes the median. Exits with 1 if any values are wrong.
"""

import runpy
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.testing
from torch.nn import functional

import meshfold as mf


class Case(NamedTuple):
    kernel: str
    shapes: list[tuple[int, ...]]
    rival: Callable
    arguments: dict
    exp: str = "accurate"

    def __str__(self):
        return " ".join([self.kernel, *("x".join(map(str, shape)) for shape in self.shapes[:2]), *self.arguments])


def cases(is_small):
    products = [(n, n, n) for n in (1024, 2048, 4096, 8192)] + [
        (16, 4096, 4096),
        (8192, 1024, 4096),
        (3000, 5000, 1000),
    ]
    for m, n, k in [(70, 50, 100)] if is_small else products:
        yield Case("matmul", [(m, k), (k, n)], torch.matmul, {})
    m, n, k = (70, 50, 100) if is_small else (4096, 4096, 1024)
    fused = lambda a, b, bias: functional.gelu(torch.addmm(bias, a, b))  # noqa: E731
    yield Case("matmul", [(m, k), (k, n), (n,)], fused, {"activation": "gelu"})
    # PyTorch's fused attention uses the hardware's approximate exponential too.
    attend = functional.scaled_dot_product_attention
    for shape in [(1, 2, 70, 32)] if is_small else [(4, 16, 2048, 64), (4, 16, 2048, 128), (1, 16, 8192, 128)]:
        yield Case("attention", [shape] * 3, attend, {}, "fast")
        yield Case("attention", [shape] * 3, partial(attend, is_causal=True), {"causal": True}, "fast")
    q, cache = ((1, 4, 1, 32), (1, 2, 300, 32)) if is_small else ((4, 32, 1, 128), (4, 8, 8192, 128))
    yield Case("decode", [q, cache, cache], partial(attend, enable_gqa=True), {}, "fast")
    rows = (9, 100) if is_small else (8192, 4096)
    yield Case("softmax", [rows], partial(torch.softmax, dim=-1), {})
    yield Case("rms_norm", [rows, rows[1:]], lambda x, weight: functional.rms_norm(x, rows[1:], weight, 1e-6), {})
    yield Case("layer_norm", [rows, rows[1:], rows[1:]], lambda x, *own: functional.layer_norm(x, rows[1:], *own), {})


def relative_error(result, exact):
    return float((result.float() - exact).norm() / exact.norm())


def compare(case, device, folder):
    """Prints a row, and returns whether the values were right."""
    tensors = [torch.randn(shape, device=device).bfloat16() for shape in case.shapes]
    declared = [mf.Tensor(shape, "bf16") for shape in case.shapes]
    compiled = mf.compile(case.kernel, *declared, **case.arguments, target="h100", exp=case.exp)
    compiled.emit("triton", folder)
    op = runpy.run_path(f"{folder}/op.py")
    exact, errors = case.rival(*(tensor.float() for tensor in tensors)), []
    (configs,) = op["LAUNCHES"]
    for _ in range(len(configs)):
        errors.append(relative_error(op["ENTRY"](*tensors), exact))
        configs.append(configs.pop(0))
    # At most two roundings to bf16 lie on any path: attention's weights, and the result.
    is_right = all(error <= 2 * 2.0**-8 for error in errors)
    row = f"{case!s:<52}{max(errors):>9.1e}{'' if is_right else ' WRONG':<6}{compiled.timing.seconds * 1e6:>10.1f}"
    if device == "cuda":
        time = partial(triton.testing.do_bench, return_mode="median")
        planned = time(lambda: op["ENTRY"](*tensors))
        op["tune"](*tensors)
        tuned, theirs = time(lambda: op["ENTRY"](*tensors)), time(lambda: case.rival(*tensors))
        row += f"{planned * 1e3:>9.1f}{tuned * 1e3:>9.1f}{theirs * 1e3:>9.1f}{theirs / tuned:>8.2f}"
    print(row, flush=True)
    return is_right


def main(words):
    is_interpreted = triton.knobs.runtime.interpret
    if not (is_interpreted or torch.cuda.is_available()):
        sys.exit("There is no GPU. TRITON_INTERPRET=1 checks values without one.")
    torch.manual_seed(0)
    print("Triton's interpreter" if is_interpreted else torch.cuda.get_device_name(), "in bf16; times in microseconds")
    measured = "" if is_interpreted else f"{'planned':>9}{'tuned':>9}{'PyTorch':>9}{'speed':>8}"
    print(f"{'':<52}{'error':>9}{'simulated':>16}{measured}")
    verdicts = []
    for case in cases(is_interpreted):
        if not words or any(word in str(case) for word in words):
            with tempfile.TemporaryDirectory() as folder:
                verdicts.append(compare(case, "cpu" if is_interpreted else "cuda", folder))
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
