"""vLLM's rotary embedding, activation and Mamba kernels."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from kernel_cases import Case, normal

from production.serving import int32, unwritten, vllm

LAYERS = "model_executor.layers"
HEAD = 24
SECTIONS = [6, 3, 3]
"""How many of a head's frequencies turn with time, with height and with width."""
LIMIT = 1.5


def mrope(q, k, cos, sin):
    module = vllm(f"{LAYERS}.rotary_embedding.mrope")
    return module.triton_mrope(q, k, cos, sin, SECTIONS, HEAD, HEAD, mrope_interleaved=False, is_neox_style=True)


def mrope_reference(q, k, cos, sin):
    sections = torch.complex(cos, sin).split(SECTIONS, -1)
    turn = torch.cat([section[axis] for axis, section in enumerate(sections)], -1)

    def rotated(x):
        turned = torch.complex(*x.unflatten(1, (-1, HEAD)).chunk(2, -1)) * turn[:, None]
        return torch.cat([turned.real, turned.imag], -1)

    return rotated(q), rotated(k)


def swiglu(x):
    out = unwritten(len(x), x.shape[1] // 2)
    vllm(f"{LAYERS}.activation").swiglustep_and_mul_triton(out, x, LIMIT)
    return out


def swiglu_reference(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate).clamp(max=LIMIT) * up.clamp(-LIMIT, LIMIT)


def gated_norm(x, weight, gate):
    module = vllm(f"{LAYERS}.mamba.ops.layernorm_gated")
    return module.rms_norm_gated(x, weight, None, gate, norm_before_gate=False)


def gated_norm_reference(x, weight, gate):
    return F.rms_norm(x * F.silu(gate), weight.shape, weight, 1e-6)


def conv_update(x, states, weight, bias, slots):
    module = vllm(f"{LAYERS}.mamba.ops.causal_conv1d")
    return module.causal_conv1d_update(x, states, weight, bias, "silu", slots), states


def conv_update_reference(x, states, weight, bias, slots):
    window = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = window[..., 1:]
    return F.silu((window * weight).sum(-1) + bias), states


def state_update(states, x, dt, a, b, c, skip, dt_bias, slots):
    out = unwritten(*x.shape)
    module = vllm(f"{LAYERS}.mamba.ops.mamba_ssm")
    module.selective_state_update(
        states, x, dt, a, b, c, skip, dt_bias, dt_softplus=True, state_batch_indices=slots, out=out
    )
    return out, states


def state_update_reference(states, x, dt, a, b, c, skip, dt_bias, slots):
    step = F.softplus(dt + dt_bias)[..., None]
    states[slots] = states[slots] * (step * a).exp() + step * x[..., None] * b[:, :, None]
    return (states[slots] * c[:, :, None]).sum(-1) + skip * x, states


def chunk_scan(x, dt, a, b, c, skip):
    """Two packed sequences, of 37 and 11 tokens, in chunks of at most 16."""
    out = unwritten(*x.shape)
    states = vllm(f"{LAYERS}.mamba.ops.ssd_combined").mamba_chunk_scan_combined_varlen(
        x, dt, a, b, c, chunk_size=16, cu_seqlens=int32(0, 37, 48), cu_chunk_seqlens=int32(0, 16, 32, 37, 48),
        last_chunk_indices=int32(2, 3), seq_idx=int32(0, 0, 0, 1), out=out, D=skip, dt_softplus=True,
    )  # fmt: skip
    return out, states


def chunk_scan_reference(x, dt, a, b, c, skip):
    steps = F.softplus(dt)[..., None, None]
    outputs, last_states = [], []
    for sequence in (range(37), range(37, 48)):
        state = 0
        for t in sequence:
            state = state * (steps[t] * a[:, None, None]).exp() + steps[t] * x[t, :, :, None] * b[t]
            outputs.append((state * c[t]).sum(-1) + skip[:, None] * x[t])
        last_states.append(state)
    return torch.stack(outputs), torch.stack(last_states)


def cases() -> Iterator[Case]:
    angles = normal(3, 13, HEAD // 2)
    yield Case(
        "vllm mrope", mrope, mrope_reference, (normal(13, 3 * HEAD), normal(13, HEAD), angles.cos(), angles.sin())
    )
    yield Case("vllm swiglustep_and_mul", swiglu, swiglu_reference, (2 * normal(5, 2200),))
    yield Case("vllm rms_norm_gated", gated_norm, gated_norm_reference, (normal(13, 100), normal(100), normal(13, 100)))

    slots = int32(4, 1, 3)  # of the cache of states, where 0 means none
    convolved = normal(3, 300), normal(6, 300, 3), normal(300, 4), normal(300), slots
    yield Case("vllm causal_conv1d_update", conv_update, conv_update_reference, convolved)

    states, x, dt, a = normal(6, 2, 20, 12), normal(3, 2, 20), normal(3, 2, 20), -torch.rand(2, 20, 12)
    stepped = states, x, dt, a, normal(3, 1, 12), normal(3, 1, 12), normal(2, 20), normal(2, 20), slots
    yield Case("vllm selective_state_update", state_update, state_update_reference, stepped)

    scanned = normal(48, 2, 20), normal(48, 2), -torch.rand(2), normal(48, 1, 12), normal(48, 1, 12), normal(2)
    yield Case("vllm mamba_chunk_scan", chunk_scan, chunk_scan_reference, scanned)
