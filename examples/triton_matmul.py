"""C = A @ B, as one would write it for a GPU."""

import numpy as np
import triton
import triton.language as tl


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32, "GROUP": 8}, num_warps=4, num_stages=4),
        triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 64, "GROUP": 8}, num_warps=8, num_stages=3),
        triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "GROUP": 4}, num_warps=2, num_stages=5),
    ],
    key=["M", "N", "K"],
)
@triton.jit
def matmul_kernel(
    a_ptr, b_ptr, c_ptr, M, N, K,
    a_row_stride, a_col_stride, b_row_stride, b_col_stride, c_row_stride, c_col_stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    # Programs go down bands of GROUP block rows, so that neighbours find their operands in the L2 cache.
    pid = tl.program_id(0)
    band_size = GROUP * tl.cdiv(N, BLOCK_N)
    band_top = pid // band_size * GROUP
    band_height = tl.minimum(tl.cdiv(M, BLOCK_M) - band_top, GROUP)
    pid_m = band_top + pid % band_size % band_height
    pid_n = pid % band_size // band_height

    rows = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    # Rows and columns past the edge wrap round, which spares their loads a mask.
    a_ptrs = a_ptr + (rows % M)[:, None] * a_row_stride + depth[None, :] * a_col_stride
    b_ptrs = b_ptr + depth[:, None] * b_row_stride + (cols % N)[None, :] * b_col_stride

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(tl.cdiv(K, BLOCK_K)):
        left = K - k * BLOCK_K
        a = tl.load(a_ptrs, mask=depth[None, :] < left, other=0.0)
        b = tl.load(b_ptrs, mask=depth[:, None] < left, other=0.0)
        total = tl.dot(a, b, total)
        a_ptrs += BLOCK_K * a_col_stride
        b_ptrs += BLOCK_K * b_row_stride

    c_ptrs = c_ptr + rows[:, None] * c_row_stride + cols[None, :] * c_col_stride
    tl.store(c_ptrs, total.to(c_ptr.dtype.element_ty), mask=(rows[:, None] < M) & (cols[None, :] < N))


def matmul(a, b):
    (M, K), (depth, N) = a.shape, b.shape
    if depth != K:
        raise ValueError(f"a has {K} columns, but b has {depth} rows; make them equal")
    c = np.empty((M, N), a.dtype)
    strides = [stride // x.itemsize for x in (a, b, c) for stride in x.strides]

    def grid(meta):
        return (triton.cdiv(M, meta["BLOCK_M"]) * triton.cdiv(N, meta["BLOCK_N"]),)

    matmul_kernel[grid](a, b, c, M, N, K, *strides)
    return c
