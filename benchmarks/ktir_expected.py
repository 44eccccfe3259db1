"""For each of IBM's public KTIR files: its scalar arguments, and what NumPy says that it writes.

Each function takes the tensors by name, in float64, and changes those that the kernel stores to.
"""

import numpy as np

CASES = {}


def case(*files, **scalars):
    def register(function):
        CASES.update(dict.fromkeys(files, (scalars, function)))
        return function

    return register


def half(x):
    """A result that is stored, and then loaded again."""
    return x.astype(np.float16).astype(np.float64)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def adds(rows, suffix="_start_address"):
    def add(t):
        t[f"C{suffix}"][rows] = t[f"A{suffix}"][rows] + t[f"B{suffix}"][rows]

    return add


case("add-with-control-flow")(adds(slice(3)))
case("ComputeGroupExtraction-basic")(adds(slice(12)))
case("ComputeGroupExtraction-iter_arg_dependencies")(adds(slice(1, 7), "_addr"))
case("ComputeGroupExtraction-nested_loops")(adds(slice(3), "_addr"))
case("ConstructThreeStagePipeline-basic", i=2)(adds(2))
case("ConstructThreeStagePipeline-basic_2", i=2)(adds(np.s_[2:4, :, 1:]))
case("ktir-to-dfir-sanity-check", i=2)(adds([2, 5]))
case("round-trip")(adds(0))


@case("ComputeGroupExtraction-loops")
def _(t):
    adds(slice(3), "_addr")(t)
    t["E_addr"][:3] = 2 * half(t["C_addr"][:3])


@case("ComputeGroupExtraction-imperfectly_nested_loops")
def _(t):
    t["B_addr"][:3] = 2 * t["A_addr"][:3]
    t["C_addr"][:3], t["D_addr"][:3] = t["B_addr"][:3] ** 2, 0


@case("ConstructThreeStagePipeline-arith_math", i=2)
def _(t):
    t["D_start_address"][2] = t["A_start_address"][2] * t["B_start_address"][2] + np.sqrt(t["C_start_address"][2])


@case("ConstructThreeStagePipeline-multiple_compute_ops", i=2)
def _(t):
    t["E_start_address"][2] = sum(t[f"{name}_start_address"][2] for name in "ABD")


@case("distributed-view-copy")
def _(t):
    t["B_addr"][:] = np.concatenate([t["A_HBM_addr"], t["A_LX0_addr"].T[:32], t["A_LX1_addr"]])


@case("distributed-view-copy-dynamic", s0_in=16)
def _(t):
    t["b_ptr"][:] = np.hstack([t["a0_ptr"], t["a1_ptr"]])


@case("distributed-view-copy-rowmerge-dynamic", s0_in=32)
def _(t):
    t["b_ptr"][:] = np.vstack([t["a0_ptr"], t["a1_ptr"]])


@case("ffn_swiglu_4core")
def _(t):
    x, gate = t["x_ptr"], t["x_ptr"] @ t["w_gate_ptr"]
    t["out_ptr"][:] = x + (gate / (1 + np.exp(-gate)) * (x @ t["w_up_ptr"])) @ t["w_down_ptr"]


@case("indexed_add", dim1_start=0)
def _(t):
    t["output_ptr"][:] = t["x_ptr"][t["index_ptr"], :32] + t["y_ptr"]


@case("indirect-access-copy")
def _(t):
    t["Y_addr"][:] = t["X_addr"][t["IDX1_addr"], t["IDX2_addr"]]


@case("layernorm_fwd_ktir", N=8192, eps=1e-5, BLOCK_SIZE=1024)
def _(t):
    t["Mean"][:], t["Rstd"][:] = t["X"].mean(1), 1 / np.sqrt(t["X"].var(1) + half(np.array(1e-5)))
    t["Y"][:] = (t["X"] - t["Mean"][:, None]) * t["Rstd"][:, None] * t["W"] + t["B"]


@case("matmul_fwd_ktir", K=2048, BLOCK_SIZE_M=32, BLOCK_SIZE_N=512, BLOCK_SIZE_K=128)
@case("matmul_small", K=64, BLOCK_SIZE_M=8, BLOCK_SIZE_N=32, BLOCK_SIZE_K=32)
@case("sdpa_pv_ksplit")
def _(t):
    t["c_ptr"][:] = t["a_ptr"] @ t["b_ptr"]


@case("nested_yield")
def _(t):
    t["out"][:] = 2


@case("paged-tensor-copy", X_start_address=(200, 8, 64, 128))
def _(t):
    t["Y_start_address"][:] = t["X_start_address"][t["Idx_start_address"]].swapaxes(2, 3).reshape(4, 2048, 8, 128)


@case("paged_attention", cur_batch_start_index=0, block_table_offset=0, num_tiles=8, context_len=120, scale=0.125)
def _(t):
    pages = t["block_tables_ptr"][0, :8]
    k, v = (t[name][pages].reshape(128, 8, 128).repeat(4, 1) for name in ("key_cache_ptr", "value_cache_ptr"))
    scores = np.einsum("mhd,nhd->hmn", t["query_ptr"], k) * 0.125
    t["output_ptr"][:] = np.einsum("hmn,nhd->mhd", softmax(np.where(np.tri(8, 128, 120), scores, -np.inf)), v)


@case("reduce_generic")
def _(t):
    t["arg0"][:] = t["arg0"].sum()


@case("ring_reduce")
@case("ring_reduce_multi_group")
def _(t):
    t["out_ptr"][:] = t["in_ptr"].reshape(-1, 4, 128).sum(1)


@case("ring_reduce_inner_loop", n_iters=3)
def _(t):
    t["out_ptr"][:] = 3 * t["in_ptr"].sum(0)


@case("rmsnorm_4core_2x2", N=4096, eps=1e-5, BLOCK_SIZE=1024)
def _(t):
    t["Y"][:] = t["X"] / np.sqrt((t["X"] ** 2).mean(1, keepdims=True) + half(np.array(1e-5))) * t["W"]


@case("scalar_broadcast")
def _(t):
    t["out_ptr"][:] = t["in_ptr"]


@case("softmax_fwd_ktir", n_rows=4096)
@case("softmax_small", "softmax_small_explicit", n_rows=64)
@case("softmax_wide")
def _(t):
    t["output_ptr"][:] = softmax(t["input_ptr"])


@case("vector_add_dynamic_ktir", n_elements=256)
@case("vector_add_ktir", BLOCK_SIZE=128)
def _(t):
    t["output_ptr"][:] = t["x_ptr"] + t["y_ptr"]
