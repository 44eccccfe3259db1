"""vLLM's matmuls: experts, adapters and quantised weights, with the quantisers that feed them.

Products of int8, fp8 or f16 values are exact in f32, so a kernel that sums them in f32 keeps the usual tolerance.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
import triton.language as tl
from kernel_cases import Case, normal

from production.serving import FP8, FP8_MAX, int32, starts_of, unwritten, vllm

QUANTISATION = "model_executor.layers.quantization"
GROUP = 32
"""How many neighbouring values share a scale."""
LORA_SCALE = 0.5


def moe(x, experts, chosen, routing_weights):
    block = 16
    # vLLM sorts the tokens in CUDA: each expert's go in whole blocks, padded with an index past the end.
    tokens = [(chosen.flatten() == expert).nonzero().flatten() for expert in range(len(experts))]
    padded = [F.pad(each, (0, -len(each) % block), value=chosen.numel()) for each in tokens]
    order = torch.cat(padded).int()
    expert_of_block = torch.repeat_interleave(int32(*(len(each) // block for each in padded)))
    out = unwritten(*chosen.shape, experts.shape[1])
    config = {"BLOCK_SIZE_M": block, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 2}
    vllm("model_executor.layers.fused_moe.fused_moe").invoke_fused_moe_triton_kernel(
        x, experts, out, None, None, routing_weights, order, expert_of_block, int32(len(order)),
        mul_routed_weight=True, top_k=chosen.shape[1], config=config, compute_type=tl.float32, use_fp8_w8a8=False,
        use_int8_w8a8=False, use_int8_w8a16=False, use_int4_w4a16=False, per_channel_quant=False,
    )  # fmt: skip
    return out


def moe_reference(x, experts, chosen, routing_weights):
    return torch.einsum("tk,tenk,te->ten", x, experts[chosen], routing_weights)


def scaled_mm(a, b, a_scales, b_scales, bias):
    module = vllm(f"{QUANTISATION}.compressed_tensors.triton_scaled_mm")
    return module.triton_scaled_mm(a, b, a_scales, b_scales, torch.float32, bias)


def scaled_mm_reference(a, b, a_scales, b_scales, bias):
    return (a * a_scales) @ (b * b_scales.T) + bias


def block_mm(a, b, a_scales, b_scales):
    module = vllm(f"{QUANTISATION}.utils.fp8_utils")
    return module.w8a8_triton_block_scaled_mm(a, b, a_scales, b_scales, [GROUP, GROUP], torch.float32)


def block_mm_reference(a, b, a_scales, b_scales):
    group_of_row, group_of_column = (torch.arange(size) // GROUP for size in b.shape)
    return (a * a_scales[:, group_of_column]) @ (b * b_scales[group_of_row][:, group_of_column]).T


def awq_packed(nibbles):
    """Eight columns to a word, the even ones in its low half."""
    shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
    return (nibbles.unflatten(1, (-1, 8)) << shifts).sum(-1).int()


def awq(x, weights, scales, zeros):
    module = vllm(f"{QUANTISATION}.awq_triton")
    return module.awq_gemm_triton(x, awq_packed(weights), scales, awq_packed(zeros), split_k_iters=2)


def awq_reference(x, weights, scales, zeros):
    group = torch.arange(len(weights)) // GROUP
    return x @ ((weights - zeros[group]) * scales[group])


def quantise_int8(x):
    return vllm(f"{QUANTISATION}.utils.int8_utils").per_token_quant_int8(x)


def quantise_int8_reference(x):
    scales = x.abs().amax(-1, keepdim=True) / 127
    return (x / scales).round(), scales


def quantise_fp8(x):
    return vllm(f"{QUANTISATION}.utils.fp8_utils").per_token_group_quant_fp8(x, GROUP, use_ue8m0=False)


def quantise_fp8_reference(x):
    groups = x.unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True) / FP8_MAX
    return (groups / scales).to(FP8), scales


def lora_routing(adapters):
    """The arguments that tell both LoRA kernels which tokens go through which adapter."""
    ids, counts = adapters.unique(return_counts=True)
    order = adapters.argsort(stable=True).int()
    return adapters, order, counts.int(), starts_of(counts), ids, torch.tensor([False]), int32(len(ids))


def through_adapters(x, weights, adapters):
    has_adapter = adapters[:, None] >= 0
    return torch.einsum("tk,tnk->tn", x, weights[adapters]) * has_adapter


def shrink(x, weights, adapters):
    out = unwritten(1, len(x), weights.shape[1])
    vllm("lora.ops.triton_ops.lora_shrink_op")._lora_shrink(x, [weights], out, *lora_routing(adapters), LORA_SCALE)
    return out


def shrink_reference(x, weights, adapters):
    return LORA_SCALE * through_adapters(x, weights, adapters)


def expand(x, weights, adapters, base):
    module = vllm("lora.ops.triton_ops.lora_expand_op")
    module._lora_expand(x[None], [weights], base, *lora_routing(adapters), add_inputs=True)
    return base


def expand_reference(x, weights, adapters, base):
    return base + through_adapters(x, weights, adapters)


def persistent(a, b, bias):
    return vllm("model_executor.determinism.batch_invariant").matmul_persistent(a, b, bias)


def cases() -> Iterator[Case]:
    routing_weights, chosen = normal(37, 4).softmax(-1).topk(2)
    yield Case("vllm fused_moe", moe, moe_reference, (normal(37, 70), normal(4, 50, 70), chosen, routing_weights))
    operands = normal(260, 70), normal(70, 150), normal(150)
    yield Case("vllm matmul_persistent", persistent, lambda a, b, bias: a @ b + bias, operands)

    shapes = (37, 300), (300, 70)
    scaling = torch.rand(37, 1) / 16, torch.rand(70, 1) / 16, normal(70)
    int8 = (torch.randint(-127, 128, shape, dtype=torch.int8) for shape in shapes)
    yield Case("vllm scaled_mm_int8", scaled_mm, scaled_mm_reference, (*int8, *scaling))
    fp8 = ((16 * normal(*shape)).to(FP8) for shape in shapes)
    yield Case("vllm scaled_mm_fp8", scaled_mm, scaled_mm_reference, (*fp8, *scaling))
    blocks = normal(37, 80).to(FP8), normal(70, 80).to(FP8), torch.rand(37, 3), torch.rand(3, 3)
    yield Case("vllm block_scaled_mm_fp8", block_mm, block_mm_reference, blocks)
    nibbles = normal(37, 96), torch.randint(16, (96, 72)), torch.rand(3, 72), torch.randint(16, (3, 72))
    yield Case("vllm awq_gemm", awq, awq_reference, nibbles)

    yield Case("vllm per_token_quant_int8", quantise_int8, quantise_int8_reference, (normal(13, 100),))
    yield Case("vllm per_token_group_quant_fp8", quantise_fp8, quantise_fp8_reference, (normal(13, 96),))

    adapters = torch.randint(-1, 3, (37,), dtype=torch.int32)  # -1 is no adapter
    shrunk = normal(37, 300).half(), normal(3, 8, 300).half(), adapters
    yield Case("vllm lora_shrink", shrink, shrink_reference, shrunk)
    # The kernel may round its sum to the weights' f16, by 2**-11; as much again is left for the f32 sums.
    expanded = normal(37, 8).half(), normal(3, 150, 8).half(), adapters, normal(37, 150)
    yield Case("vllm lora_expand", expand, expand_reference, expanded, tolerance=2**-10)
