"""The matmul that the first lesson follows through the compiler."""

import meshfold as mf


@mf.kernel
def product(a, b):
    (M, K), (_, N) = a.shape, b.shape
    mf.require(b.shape[0] == K, "b must have a row for each column of a")
    c = mf.empty((M, N), a.dtype)
    for m, n in mf.grid(m=M, n=N):
        total = mf.zeros((m, n))
        for k in mf.loop(k=K):
            total += a[m, k] @ b[k, n]
        c[m, n] = total
    return c
