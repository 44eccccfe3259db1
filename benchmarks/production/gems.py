"""FlagGems, which writes PyTorch's operators in Triton."""

import os
from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np
import torch
import torch.nn.functional as F
import triton
from kernel_cases import Case, normal
from triton.runtime.interpreter import InterpretedFunction

from production.loader import load
from production.philox import philox, uniform

NEEDED = ("flag_gems.ops.*", "flag_gems.runtime*", "flag_gems.utils*")
SEED, OFFSET = 0x1234_5678_9ABC, 40


def autotune(configs, key, prune_configs_by=None, **_):
    return triton.autotune(configs, key, prune_configs_by)


GIVEN = {
    "flag_gems": {"device": "cpu", "vendor_name": "nvidia"},
    # These two keep GPU binaries and their timings. Without them, every launch goes through Triton.
    "flag_gems.utils.libentry": {"libentry": lambda: lambda kernel: kernel, "libtuner": autotune},
}


def operators(file: str) -> ModuleType:
    os.environ["GEMS_VENDOR"] = "nvidia"  # whose block sizes to use
    # The generator of pointwise kernels can do without block pointers, which Triton 3.9 no longer has.
    load("flag_gems.utils.codegen_config_utils", NEEDED, GIVEN).get_codegen_config().prefer_block_pointer = False
    if triton.knobs.runtime.interpret:  # whose functions the generator of pointwise kernels would turn away
        load("flag_gems.utils.pointwise_dynamic", NEEDED, GIVEN).JITFunction = InterpretedFunction
    return load(f"flag_gems.ops.{file}", NEEDED, GIVEN)


def gems(function: str, reference: Callable, *inputs: object, file: str = "") -> Case:
    def theirs(*args):
        return getattr(operators(file or function), function)(*args)

    return Case(f"gems {function}", theirs, reference, inputs)


def dropout(x, chance):
    module = operators("dropout")
    module.philox_backend_seed_offset = lambda increment: (SEED, OFFSET)  # in place of the GPU's generator
    return module.dropout(x, chance)


def dropout_reference(x, chance):
    """A program draws four words for each of its 1024 counters, and spends them on four blocks in turn."""
    block = 1024
    programs = triton.cdiv(x.numel(), 4 * block)
    words = philox(SEED, OFFSET + np.arange(programs * block))
    draws = uniform(words).reshape(4, programs, block).swapaxes(0, 1).ravel()
    is_kept = torch.from_numpy(draws[: x.numel()] > chance).reshape(x.shape)
    return x * is_kept / (1 - chance), is_kept


def group_norm(x, weight, bias, batch, channels, area, groups):
    return F.group_norm(x, groups, weight, bias)


def cases() -> Iterator[Case]:
    x, y, weight, bias = normal(13, 100), normal(13, 100), normal(100), normal(100)
    yield gems("add", torch.add, normal(3, 13, 100), normal(13, 1))
    yield gems("gelu", F.gelu, x)
    yield gems("where_inner", torch.where, x > 0, x, y, file="where")  # its host function insists on a GPU

    yield gems("sum", torch.sum, normal(37, 333))
    yield gems("sum_dim", torch.sum, normal(3, 37, 21), [1], file="sum")
    yield gems("var_mean", torch.var_mean, x, [1])
    yield gems("argmax", torch.argmax, x, 1)
    yield gems("cumsum", torch.cumsum, x, 1)
    yield gems("softmax", torch.softmax, x, 1)

    yield gems("layer_norm", F.layer_norm, x, [100], weight, bias, file="layernorm")
    yield gems("rms_norm", F.rms_norm, x, [100], weight, 1e-5)
    yield gems("group_norm", group_norm, normal(2, 6, 37), normal(6), normal(6), 2, 6, 37, 3, file="groupnorm")

    yield gems("mm", torch.mm, normal(100, 70), normal(70, 50))
    yield gems("bmm", torch.bmm, normal(3, 37, 70), normal(3, 70, 50))

    yield gems("sort", torch.sort, normal(3, 50))
    yield gems("topk", torch.topk, normal(3, 100), 5)
    yield gems("flip", torch.flip, x, [1])
    yield Case("gems dropout", dropout, dropout_reference, (normal(13, 333), 0.3))

    rows = torch.randint(13, (21,))  # with repeats
    yield gems("embedding", lambda table, ids: table[ids], x, rows.reshape(3, 7))
    yield gems("index_select", torch.index_select, x, 0, rows)
    yield gems("gather", torch.gather, x, 1, torch.randint(100, (13, 7)))
    yield gems("index_add", torch.index_add, x, 0, rows, normal(21, 100))
