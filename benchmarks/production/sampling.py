"""vLLM's kernels that turn logits into tokens."""

from collections.abc import Iterator

import torch
from kernel_cases import Case, normal

from production.serving import int32, vllm

SAMPLE = "v1.worker.gpu.sample"


def min_p(logits, requests, least):
    vllm(f"{SAMPLE}.min_p").apply_min_p(logits, requests, least)
    return logits


def min_p_reference(logits, requests, least):
    relative = (logits - logits.amax(-1, keepdim=True)).exp()
    return logits.masked_fill(relative < least[requests, None], -torch.inf)


def logprobs(logits, tokens):
    return vllm(f"{SAMPLE}.logprob").compute_token_logprobs(logits, tokens)


def top_k_top_p(logits, k, p):
    """The host function insists on a GPU. The second kernel's programs wait for each other, so it gets only one."""
    module = vllm("v1.sample.ops.topk_topp_triton")
    workspace = module.buffers(logits.device, *logits.shape)
    levels, filtering = module.kernel_args(logits, k, p, True, True, workspace, sms=1)
    module._levels_kernel[len(logits), levels["splits"]](**levels)
    module._filter_kernel[(1,)](**filtering)
    return logits


def top_k_top_p_reference(logits, k, p):
    ordered, tokens = logits.sort(descending=True)
    ordered[torch.arange(logits.shape[1]) >= k[:, None]] = -torch.inf
    chances = ordered.softmax(-1)
    mass_before = chances.cumsum(-1) - chances
    ordered[mass_before >= p[:, None]] = -torch.inf
    return logits.scatter(1, tokens, ordered)


def gumbel(logits, temperatures):
    rows = torch.arange(len(logits))
    module = vllm(f"{SAMPLE}.gumbel")
    return module.gumbel_sample(
        logits, rows.int(), temperatures, seed=rows + 7, pos=rows, apply_temperature=True, is_drafting=False
    )


def cases() -> Iterator[Case]:
    logits = 3 * normal(3, 1500)
    yield Case("vllm min_p", min_p, min_p_reference, (logits, int32(2, 0, 1), torch.tensor([0.1, 0.0, 0.02])))
    tokens = torch.randint(1500, (3, 5))
    yield Case("vllm token_logprobs", logprobs, lambda x, ids: x.log_softmax(-1).gather(1, ids), (logits, tokens))
    limits = int32(50, 7, 200), torch.tensor([0.9, 0.95, 0.8])
    yield Case("vllm top_k_top_p", top_k_top_p, top_k_top_p_reference, (logits, *limits))

    # Gumbel noise from 32 bits spans less than 30, so it cannot overturn a lead of 64 temperatures.
    best, second = logits.topk(2).values.T
    temperatures = (best - second) / 64
    temperatures[0] = 0  # greedy
    yield Case("vllm gumbel_sample", gumbel, lambda x, _: x.argmax(-1), (logits, temperatures))
