"""Mamba-2's chunk scan (Dao and Gu, "Transformers are SSMs", 2024)."""

from meshfold.frontends import dsl as mf
from meshfold.frontends.dsl.values import TensorRef
from meshfold.library.common import require_floats, result_type


@mf.kernel
def chunk_scan(
    cb: TensorRef,
    x: TensorRef,
    dt: TensorRef,
    da: TensorRef,
    c: TensorRef,
    states: TensorRef,
    skip: TensorRef | None = None,
    out_dtype: object = None,
) -> TensorRef:
    """Each token's output: from the state before its chunk, from the tokens of its chunk up to it, and from itself.

    `cb` is batch x chunks x groups x chunk x chunk; `x` is batch x length x heads x dim; `dt`, and `da`, its decay's
    running sum in each chunk, are batch x heads x chunks x chunk; `c` is batch x length x groups x state;
    `states` is batch x chunks x heads x dim x state; `skip` has a value for each head.
    """
    require_floats(cb, x, dt, da, c, states)
    mf.require(cb.ndim == states.ndim == 5, f"cb is {cb} and states is {states}, but each needs 5 dimensions.")
    (B, C, G, L, _), (*_, H, P, N) = cb.shape, states.shape
    shapes = [(cb, (B, C, G, L, L)), (x, (B, C * L, H, P)), (dt, (B, H, C, L)), (da, (B, H, C, L))]
    for tensor, shape in (*shapes, (c, (B, C * L, G, N)), (states, (B, C, H, P, N)), (skip, (H,))):
        if tensor is not None:
            mf.require(tensor.shape == shape, f"{tensor.name} is {tensor}, but cb and states call for {shape}.")
    mf.require(H % G == 0, f"there are {H} heads and {G} groups. The heads must be a multiple of the groups.")

    tokens, readouts = x.reshape(B, C, L, H * P), c.reshape(B, C, L, G * N)
    steps, decays = dt.reshape(B, H, C, 1, L), da.reshape(B, H, C, 1, L)
    y = mf.empty(tokens.shape, result_type(x, out_dtype), "y")
    p, n = mf.axis(p=P, n=N)
    for b, z, g, member, m in mf.grid(batch=B, chunk=C, group=G, head=H // G, m=L):
        h = g * (H // G) + member
        decay = decays[b, h, z, 0, m]
        total = mf.dot(readouts[b, z, m, g * N + n], states[b, z, h, p, n], n) * mf.exp(decay)
        for k in mf.loop(k=L, stop=m + 1):
            weights = cb[b, z, g, m, k] * mf.exp(decay - decays[b, h, z, 0, k]) * steps[b, h, z, 0, k]
            weights = mf.where(k <= m, weights, 0.0)
            total += mf.dot(weights.to(x.dtype) if x.dtype.bits == 16 else weights, tokens[b, z, k, h * P + p], k)
        if skip is not None:
            total += tokens[b, z, m, h * P + p] * skip.reshape(H, 1, 1)[h, 0, 0]
        y[b, z, m, h * P + p] = total
    return y.reshape(x.shape)
