"""What the files of vLLM need from the rest of it, and what their cases share."""

from types import ModuleType

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from production.loader import PROCESSORS, Absent, load

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max

NEEDED = (
    "vllm.envs",
    "vllm.utils.math_utils",
    "vllm.lora.ops.triton_ops.*utils",
    "vllm.model_executor.determinism.batch_invariant_configs",
    "vllm.model_executor.layers.mamba.ops.*",
    "vllm.model_executor.warmup.jit_warmup*",
    "vllm.v1.attention.ops.triton_attention_helpers",
    "vllm.v1.kv_cache_interface",
    "vllm.v1.kv_cache_layout",
    "vllm.v1.worker.gpu.spec_decode.draft_logits",
)
GIVEN = {
    "vllm.config.cache": {"get_kv_cache_dtype_handler": lambda dtype: None},
    "vllm.triton_utils": {
        "triton": triton,
        "tl": tl,
        "tldevice": libdevice,
        "HAS_TRITON": True,
        "use_tensor_descriptor": lambda *_: False,
    },
    # A platform that is no vendor's gets the portable Triton path of each host function.
    "vllm.platforms": {"current_platform": Absent(fp8_dtype=lambda: FP8)},
    "vllm.model_executor.layers.fused_moe.utils": {"resolve_moe_use_td": lambda: False},
    "vllm.model_executor.layers.quantization.utils.quant_utils": {"get_fp8_min_max": lambda: (-FP8_MAX, FP8_MAX)},
    "vllm.utils.platform_utils": {
        "num_compute_units": lambda *_: PROCESSORS,
        "get_device_name_as_file_name": lambda *_: "none",
    },
    "vllm.v1.attention.backends.utils": {"NULL_BLOCK_ID": 0, "PAD_SLOT_ID": -1},
}


def vllm(module: str) -> ModuleType:
    return load(f"vllm.{module}", NEEDED, GIVEN)


def int32(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def starts_of(lengths: torch.Tensor) -> torch.Tensor:
    """Where each of some packed sequences starts, and where the last ends."""
    return torch.cat([int32(0), lengths.cumsum(0).int()])


def unwritten(*shape: int) -> torch.Tensor:
    """An output that shows any element that the kernel leaves out."""
    return torch.full(shape, torch.nan)
