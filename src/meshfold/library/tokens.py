"""A transformer's work on each token alone."""

from meshfold.frontends import dsl as mf
from meshfold.frontends.dsl.values import TensorRef
from meshfold.library.common import as_rows, require_floats, require_integers, result_type


@mf.kernel
def swiglu(gate: TensorRef, up: TensorRef, out_dtype: object = None) -> TensorRef:
    """`silu(gate) * up`."""
    mf.require(gate.shape == up.shape, f"gate is {gate} and up is {up}. Give them one shape.")
    gates, ups = as_rows(gate), as_rows(up)
    y = mf.empty(gates.shape, result_type(gate, out_dtype), "y")
    for m, n in mf.grid(m=gates.shape[0], n=gates.shape[1]):
        y[m, n] = gates[m, n] * mf.sigmoid(gates[m, n]) * ups[m, n]
    return y.reshape(gate.shape)


@mf.kernel
def rope(x: TensorRef, cos: TensorRef, sin: TensorRef, out_dtype: object = None) -> TensorRef:
    """Turns each pair (i, i + dim / 2) of `x`, which ends in length x dim, by an angle given as length x dim / 2."""
    require_floats(x, cos, sin)
    mf.require(x.ndim >= 2 and x.shape[-1] % 2 == 0, f"x is {x}, but it must end in a length and an even dim.")
    L, half = x.shape[-2], x.shape[-1] // 2
    mf.require(cos.shape == sin.shape == (L, half), f"cos is {cos} and sin is {sin}. Pass {L}x{half} of each.")
    heads = x.reshape(-1, L, 2 * half)
    y = mf.empty(heads.shape, result_type(x, out_dtype), "y")
    for h, m, d in mf.grid(head=heads.shape[0], m=L, d=half):
        first, second = heads[h, m, d], heads[h, m, d + half]
        y[h, m, d] = first * cos[m, d] - second * sin[m, d]
        y[h, m, d + half] = second * cos[m, d] + first * sin[m, d]
    return y.reshape(x.shape)


@mf.kernel
def embedding(ids: TensorRef, table: TensorRef, out_dtype: object = None) -> TensorRef:
    """The row of `table` for each of `ids`."""
    require_integers(ids)
    mf.require(table.ndim == 2, f"table is {table}, but it must be rows x dim.")
    tokens = ids.reshape(-1)
    y = mf.empty((tokens.shape[0], table.shape[1]), out_dtype or table.dtype, "y")
    for m, d in mf.grid(m=tokens.shape[0], d=table.shape[1]):
        y[m, d] = table[tokens[m], d]
    return y.reshape(*ids.shape, table.shape[1])
