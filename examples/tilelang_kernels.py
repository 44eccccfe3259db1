"""Four TileLang kernels, as they would be written for a GPU, and host functions that call them.

meshfold run examples/tilelang_kernels.py:matmul -t wormhole -i a=512x256:bf16 -i b=256x512:bf16
"""

import tilelang
import tilelang.language as T


def type_of(tensor):
    return str(tensor.dtype).removeprefix("torch.")


@tilelang.jit(out_idx=[-1])
def matmul_kernel(M, N, K, dtype, block_m=128, block_n=128, block_k=32):
    @T.prim_func
    def matmul(a: T.Tensor((M, K), dtype), b: T.Tensor((K, N), dtype), c: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=128) as (n, m):
            left = T.alloc_shared((block_m, block_k), dtype)
            right = T.alloc_shared((block_k, block_n), dtype)
            total = T.alloc_fragment((block_m, block_n), "float32")
            T.use_swizzle(panel_size=10)
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_k), num_stages=3):
                T.copy(a[m * block_m, k * block_k], left)
                T.copy(b[k * block_k, n * block_n], right)
                T.gemm(left, right, total)
            T.copy(total, c[m * block_m, n * block_n])

    return matmul


def matmul(a, b):
    return matmul_kernel(a.shape[0], b.shape[1], a.shape[1], type_of(a))(a, b)


@tilelang.jit(out_idx=[-1])
def dequantising_kernel(M, N, K, group, dtype, block_m=64, block_n=64, block_k=64):
    """Each byte of `codes` has two weights of 4 bits, and each `group` of a row's weights has a scale."""

    @T.prim_func
    def dequantising_matmul(
        a: T.Tensor((M, K), dtype),
        codes: T.Tensor((N, K // 2), "uint8"),
        scales: T.Tensor((N, K // group), dtype),
        c: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=128) as (n, m):
            left = T.alloc_shared((block_m, block_k), dtype)
            packed = T.alloc_shared((block_n, block_k // 2), "uint8")
            weights = T.alloc_fragment((block_n, block_k), dtype)
            total = T.alloc_fragment((block_m, block_n), "float32")
            T.clear(total)
            for k in T.Pipelined(K // block_k, num_stages=2):
                T.copy(a[m * block_m, k * block_k], left)
                T.copy(codes[n * block_n, k * block_k // 2], packed)
                for i, j in T.Parallel(block_n, block_k):
                    code = (packed[i, j // 2] >> (j % 2 * 4)) & 15
                    scale = scales[n * block_n + i, (k * block_k + j) // group]
                    weights[i, j] = (T.cast(code, dtype) - 8) * scale
                T.gemm(left, weights, total, transpose_B=True)
            T.copy(total, c[m * block_m, n * block_n])

    return dequantising_matmul


def dequantising_matmul(a, codes, scales):
    (M, K), N = a.shape, codes.shape[0]
    return dequantising_kernel(M, N, K, K // scales.shape[1], type_of(a))(a, codes, scales)


@tilelang.jit(out_idx=[3, 4])
def attention_kernel(batch, heads, length, dim, causal, dtype, block_m=64, block_n=64):
    shape, scale = (batch, heads, length, dim), dim**-0.5 * 1.44269504

    @T.prim_func
    def attention(
        q: T.Tensor(shape, dtype),
        k: T.Tensor(shape, dtype),
        v: T.Tensor(shape, dtype),
        out: T.Tensor(shape, dtype),
        lse: T.Tensor(shape[:3], "float32"),
    ):
        with T.Kernel(T.ceildiv(length, block_m), heads, batch, threads=128) as (m, h, b):
            queries = T.alloc_shared((block_m, dim), dtype)
            keys = T.alloc_shared((block_n, dim), dtype)
            values = T.alloc_shared((block_n, dim), dtype)
            scores = T.alloc_fragment((block_m, block_n), "float32")
            weights = T.alloc_fragment((block_m, block_n), dtype)
            mixed = T.alloc_fragment((block_m, dim), "float32")
            top = T.alloc_fragment((block_m,), "float32")
            earlier = T.alloc_fragment((block_m,), "float32")
            fade = T.alloc_fragment((block_m,), "float32")
            part = T.alloc_fragment((block_m,), "float32")
            total = T.alloc_fragment((block_m,), "float32")

            T.copy(q[b, h, m * block_m : (m + 1) * block_m, :], queries)
            T.fill(mixed, 0)
            T.fill(total, 0)
            T.fill(top, -T.infinity("float32"))
            steps = T.ceildiv((m + 1) * block_m, block_n) if causal else T.ceildiv(length, block_n)
            for n in T.Pipelined(steps, num_stages=2):
                T.copy(k[b, h, n * block_n : (n + 1) * block_n, :], keys)
                for i, j in T.Parallel(block_m, block_n):
                    last = m * block_m + i if causal else length - 1
                    scores[i, j] = T.if_then_else(n * block_n + j <= last, 0, -T.infinity("float32"))
                T.gemm(queries, keys, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                T.copy(top, earlier)
                T.reduce_max(scores, top, dim=1, clear=False)
                for i in T.Parallel(block_m):
                    fade[i] = T.exp2(earlier[i] * scale - top[i] * scale)
                for i, j in T.Parallel(block_m, block_n):
                    scores[i, j] = T.exp2(scores[i, j] * scale - top[i] * scale)
                T.reduce_sum(scores, part, dim=1)
                for i in T.Parallel(block_m):
                    total[i] = total[i] * fade[i] + part[i]
                for i, j in T.Parallel(block_m, dim):
                    mixed[i, j] *= fade[i]
                T.copy(scores, weights)
                T.copy(v[b, h, n * block_n : (n + 1) * block_n, :], values)
                T.gemm(weights, values, mixed, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(block_m, dim):
                mixed[i, j] /= total[i]
            T.copy(mixed, out[b, h, m * block_m : (m + 1) * block_m, :])
            for i in T.Parallel(block_m):
                total[i] = T.log2(total[i]) + top[i] * scale
            T.copy(total, lse[b, h, m * block_m : (m + 1) * block_m])

    return attention


def attention(q, k, v, causal=False):
    """The result, and each row's log-sum-exp in base 2."""
    return attention_kernel(*q.shape, causal, type_of(q))(q, k, v)


@tilelang.jit(out_idx=[-1])
def rms_norm_kernel(M, N, eps, dtype, block_m=4):
    @T.prim_func
    def rms_norm(x: T.Tensor((M, N), dtype), gain: T.Tensor((N,), dtype), y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, block_m), threads=128) as m:
            rows = T.alloc_fragment((block_m, N), "float32")
            squares = T.alloc_fragment((block_m, N), "float32")
            total = T.alloc_fragment((block_m,), "float32")
            T.copy(x[m * block_m : (m + 1) * block_m, :], rows)
            for i, j in T.Parallel(block_m, N):
                squares[i, j] = rows[i, j] * rows[i, j]
            T.reduce_sum(squares, total, dim=1)
            for i, j in T.Parallel(block_m, N):
                y[m * block_m + i, j] = rows[i, j] * T.rsqrt(total[i] / N + eps) * gain[j]

    return rms_norm


def rms_norm(x, gain, eps=1e-6):
    return rms_norm_kernel(*x.shape, eps, type_of(x))(x, gain)
