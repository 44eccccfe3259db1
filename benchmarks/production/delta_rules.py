"""Flash Linear Attention's delta rules, whole and stage by stage. Axes are batch, time, head and width."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from kernel_cases import TOLERANCE, Case, imported, normal

CHUNK = 64
HALF_TOLERANCE = 8 * 2**-11
"""Eight values on the way to an output are rounded to f16, each by 2**-11: three that make the solved system,
the state, the new values, the scores, their product, and the output."""


def fla(name: str, module: str, reference: Callable, inputs: dict, tolerance: float = TOLERANCE, **options) -> Case:
    """Both sides take the inputs by name. A second word of the name tells cases of one function apart."""

    def theirs(*values):
        return imported(f"fla.ops.{module}:{name.split()[0]}")(**dict(zip(inputs, values, strict=True)), **options)

    def ours(*values):
        return reference(**dict(zip(inputs, values, strict=True)))

    return Case(f"fla {name}", theirs, ours, tuple(inputs.values()), tolerance=tolerance)


def recurrence(q, k, v, beta, initial_state, g=None):
    """Token by token. The log of the decay, `g`, is for each head or for each channel of its keys."""
    state, outputs = initial_state, []
    for t in range(q.shape[1]):
        if g is not None:
            state = state * g[:, t].exp().reshape(*state.shape[:2], -1, 1)
        surprise = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], surprise)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5, state


def packed_recurrence(initial_state, cu_seqlens, **tokens):
    results = []
    for state, start, end in zip(initial_state, cu_seqlens, cu_seqlens[1:], strict=False):
        sequence = {name: each[:, start:end] for name, each in tokens.items()}
        results.append(recurrence(initial_state=state[None], **sequence))
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, 1), torch.cat(states)


def chunks(*tensors):
    """For each chunk, its part of each tensor, with heads before time."""
    return zip(*(each.transpose(1, 2).split(CHUNK, 2) for each in tensors), strict=True)


def joined(parts):
    return torch.cat(parts, 2).transpose(1, 2).contiguous()


def joined_squares(squares):
    return joined([F.pad(each, (0, CHUNK - each.shape[-1])) for each in squares])


def key_products(k, beta):
    return joined_squares([(rates[..., None] * keys @ keys.mT).tril(-1) for keys, rates in chunks(k, beta)])


def inverses(A):
    squares = [rows[..., : rows.shape[2]] for (rows,) in chunks(A)]
    return joined_squares([(torch.eye(each.shape[2]) + each).inverse() for each in squares])


def solved(k, v, beta, A):
    def applied(x):
        return joined([rows[..., : rows.shape[2]] @ part for rows, part in chunks(A, x * beta[..., None])])

    return applied(k), applied(v)


def chunk_states(k, w, u, initial_state):
    state, states, new_values = initial_state, [], []
    for keys, weights, values in chunks(k, w, u):
        states.append(state)
        new_values.append(values - weights @ state)
        state = state + keys.mT @ new_values[-1]
    return torch.stack(states, 1), joined(new_values), state


def chunk_outputs(q, k, v, h):
    parts = zip(chunks(q, k, v), h.unbind(1), strict=True)
    outputs = [queries @ state + (queries @ keys.mT).tril() @ values for (queries, keys, values), state in parts]
    return joined(outputs) * q.shape[-1] ** -0.5


def cases() -> Iterator[Case]:
    q, k, v = normal(1, 75, 2, 20), F.normalize(normal(1, 75, 2, 20), dim=-1), normal(1, 75, 2, 24)
    beta, state = torch.rand(1, 75, 2), normal(1, 2, 20, 24)
    plain = {"q": q, "k": k, "v": v, "beta": beta, "initial_state": state}
    halves = plain | {"q": q.half(), "k": k.half(), "v": v.half()}  # `chunk_delta_rule` refuses f32
    gated = plain | {"g": -torch.rand(1, 75, 2) / 8}
    gated_by_channel = plain | {"g": -torch.rand(1, 75, 2, 20) / 8}
    packed = gated | {"initial_state": normal(2, 2, 20, 24), "cu_seqlens": torch.tensor([0, 6, 75])}
    final = {"output_final_state": True}
    yield fla("fused_recurrent_delta_rule", "delta_rule", recurrence, plain, **final)
    yield fla("chunk_delta_rule", "delta_rule", recurrence, halves, HALF_TOLERANCE, **final)
    yield fla("fused_recurrent_gated_delta_rule", "gated_delta_rule", recurrence, gated, **final)
    yield fla("chunk_gated_delta_rule", "gated_delta_rule", recurrence, gated, **final)
    yield fla("chunk_gated_delta_rule packed", "gated_delta_rule", packed_recurrence, packed, **final)
    yield fla("fused_recurrent_kda", "kda", recurrence, gated_by_channel, **final)

    # Each stage starts from the reference's result for the stage before.
    products = key_products(k, beta)
    system = {"k": k, "v": v, "beta": beta, "A": inverses(products)}
    w, u = solved(**system)
    updates = {"k": k, "w": w, "u": u, "initial_state": state}
    states, new_values, _ = chunk_states(**updates)
    yield fla("chunk_scaled_dot_kkt_fwd", "common.chunk_scaled_dot_kkt", key_products, {"k": k, "beta": beta})
    yield fla("solve_tril", "utils.solve_tril", inverses, {"A": products})
    yield fla("recompute_w_u_fwd", "delta_rule.wy_fast", solved, system, cu_seqlens=None)
    yield fla("chunk_gated_delta_rule_fwd_h", "common.chunk_delta_h", chunk_states, updates, **final)
    yield fla("chunk_fwd_o", "common.chunk_o", chunk_outputs, {"q": q, "k": k, "v": new_values, "h": states})
