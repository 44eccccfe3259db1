"""Attention over paged caches, from vLLM and SGLang. Tokens come first in every tensor, then heads."""

from collections.abc import Iterator
from functools import partial

import torch
from kernel_cases import Case, normal

from production.loader import load
from production.serving import int32, starts_of, unwritten, vllm

HEADS, KV_HEADS, WIDTH, PAGE = 4, 2, 24, 16
SCALE = WIDTH**-0.5


def attend(q, k, v, window=None):
    """Causal attention for one sequence, whose last tokens are the queries."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    is_seen = (age >= 0) & (age < (window or len(k)))
    scores = torch.einsum("qhd,khd->hqk", q, k) * SCALE
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~is_seen, -torch.inf).softmax(-1), v)


def slots_of(pages, length):
    return (pages[:, None] * PAGE + torch.arange(PAGE)).flatten()[:length]


def paged_reference(q, k_cache, v_cache, table, lengths, query_lengths, window=None):
    results = []
    for queries, pages, length in zip(q.split(query_lengths.tolist()), table, lengths, strict=True):
        k, v = (cache.flatten(0, 1)[slots_of(pages, length)] for cache in (k_cache, v_cache))
        results.append(attend(queries, k, v, window))
    return torch.cat(results)


def paged_inputs(query_lengths, kv_heads=KV_HEADS):
    caches = (normal(11, PAGE, kv_heads, WIDTH) for _ in "kv")
    table = torch.randperm(11)[:9].reshape(3, 3).int()
    return normal(int(query_lengths.sum()), HEADS, WIDTH), *caches, table, int32(37, 5, 45), query_lengths


def decode(q, k_cache, v_cache, table, lengths, _):
    splits = 2
    out, lse = unwritten(*q.shape), unwritten(len(q), HEADS)
    partials = torch.zeros(len(q), HEADS, splits, WIDTH + 1)
    module = vllm("v1.attention.ops.triton_decode_attention")
    module.decode_attention_fwd(q, k_cache, v_cache, out, lse, table, lengths, partials, splits, SCALE, PAGE)
    return out


def unified(q, k_cache, v_cache, table, lengths, query_lengths, window=None, **options):
    out = unwritten(*q.shape)
    vllm("v1.attention.ops.triton_unified_attention").unified_attention(
        q, k_cache, v_cache, out, starts_of(query_lengths), int(query_lengths.max()), lengths, int(lengths.max()),
        SCALE, causal=True, window_size=(window - 1, 0) if window else (-1, -1), block_table=table, softcap=0,
        q_descale=None, k_descale=None, v_descale=None, **options,
    )  # fmt: skip
    return out


def unified_split(q, *rest):
    """Decoding, with the keys split into segments that a second kernel merges."""
    segments, padded_width = 4, 32
    return unified(
        q,
        *rest,
        seq_threshold_3D=8,
        num_par_softmax_segments=segments,
        softmax_segm_output=torch.zeros(len(q), HEADS, segments, padded_width),
        softmax_segm_max=torch.zeros(len(q), HEADS, segments),
        softmax_segm_expsum=torch.zeros(len(q), HEADS, segments),
    )


def cached_and_new(k_cache, v_cache, table, lengths, query_lengths):
    """The slots of each sequence's prefix, and the keys and values of the tokens that follow it."""
    sequences = [slots_of(pages, length) for pages, length in zip(table, lengths, strict=True)]
    prefixes = [slots[:-count] for slots, count in zip(sequences, query_lengths, strict=True)]
    new = torch.cat([slots[-count:] for slots, count in zip(sequences, query_lengths, strict=True)])
    return prefixes, k_cache.flatten(0, 1)[new], v_cache.flatten(0, 1)[new]


def prefix_prefill(q, k_cache, v_cache, table, lengths, query_lengths):
    _, k, v = cached_and_new(k_cache, v_cache, table, lengths, query_lengths)
    packed_keys = k_cache.unflatten(-1, (-1, 8)).permute(0, 2, 3, 1, 4).contiguous()
    packed_values = v_cache.permute(0, 2, 3, 1).contiguous()
    out, one = unwritten(*q.shape), torch.ones(1)
    vllm("v1.attention.ops.prefix_prefill").context_attention_fwd(
        q, k, v, out, "auto", packed_keys, packed_values, table, starts_of(query_lengths), lengths,
        int(lengths.max()), int(query_lengths.max()), k_scale=one, v_scale=one,
    )  # fmt: skip
    return out


def extend(q, k_cache, v_cache, table, lengths, query_lengths):
    prefixes, k, v = cached_and_new(k_cache, v_cache, table, lengths, query_lengths)
    out = unwritten(*q.shape)
    module = load("sglang.kernels.ops.attention.extend_attention", ["sglang.kernels.ops.attention.*"], {})
    module.extend_attention_fwd(
        q, k, v, out, k_cache.flatten(0, 1), v_cache.flatten(0, 1), starts_of(query_lengths),
        starts_of(lengths - query_lengths), torch.cat(prefixes), custom_mask=None, is_causal=True, mask_indptr=None,
        max_len_extend=int(query_lengths.max()), k_scale=1.0, v_scale=1.0,
    )  # fmt: skip
    return out


def prefill(q, k, v, lengths):
    out = unwritten(*q.shape)
    module = vllm("v1.attention.ops.triton_prefill_attention")
    module.context_attention_fwd(q, k, v, out, starts_of(lengths)[:-1], lengths, int(lengths.max()))
    return out


def prefill_reference(q, k, v, lengths):
    sequences = zip(*(each.split(lengths.tolist()) for each in (q, k, v)), strict=True)
    return torch.cat([attend(*sequence) for sequence in sequences])


def merge(prefix, prefix_lse, suffix, suffix_lse):
    out, lse = unwritten(*prefix.shape), unwritten(*prefix_lse.shape)
    module = vllm("v1.attention.ops.triton_merge_attn_states")
    module.merge_attn_states(out, prefix, prefix_lse, suffix, suffix_lse, lse)
    return out, lse


def merge_reference(prefix, prefix_lse, suffix, suffix_lse):
    share = (prefix_lse - suffix_lse).sigmoid().T[..., None]
    return suffix.lerp(prefix, share), prefix_lse.logaddexp(suffix_lse)


def write_cache(k, v, k_cache, v_cache, slots):
    one = torch.ones(1)
    module = vllm("v1.attention.ops.triton_reshape_and_cache_flash")
    module.triton_reshape_and_cache_flash(k, v, k_cache, v_cache, slots, "auto", one, one)
    return k_cache, v_cache


def write_cache_reference(k, v, k_cache, v_cache, slots):
    is_token = slots >= 0
    for new, cache in ((k, k_cache), (v, v_cache)):
        cache.flatten(0, 1)[slots[is_token]] = new[is_token]
    return k_cache, v_cache


def cases() -> Iterator[Case]:
    decoding, mixed = int32(1, 1, 1), int32(19, 1, 7)
    yield Case("vllm decode_attention", decode, paged_reference, paged_inputs(decoding, kv_heads=HEADS))
    yield Case("vllm decode_attention_grouped", decode, paged_reference, paged_inputs(decoding))
    yield Case("vllm unified_attention", unified, paged_reference, paged_inputs(mixed))
    windowed = (partial(each, window=13) for each in (unified, paged_reference))
    yield Case("vllm unified_attention_window", *windowed, paged_inputs(mixed))
    yield Case("vllm unified_attention_split", unified_split, paged_reference, paged_inputs(decoding))
    yield Case("vllm prefix_prefill", prefix_prefill, paged_reference, paged_inputs(mixed))
    yield Case("sglang extend_attention", extend, paged_reference, paged_inputs(mixed))

    q, k, v = (normal(53, heads, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS))
    yield Case("vllm prefill_attention", prefill, prefill_reference, (q, k, v, int32(37, 5, 11)))
    states = normal(13, HEADS, WIDTH), normal(HEADS, 13), normal(13, HEADS, WIDTH), normal(HEADS, 13)
    yield Case("vllm merge_attn_states", merge, merge_reference, states)

    caches = (normal(5, PAGE, KV_HEADS, WIDTH) for _ in "kv")
    slots = torch.randperm(5 * PAGE)[:53]
    slots[7] = -1  # a padding token
    yield Case("vllm reshape_and_cache", write_cache, write_cache_reference, (k, v, *caches, slots))
