"""Functions that emitted kernels call. A kernel's file gets those that it needs, each after those that it calls."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def place(wave, rank, BLOCKS: tl.constexpr, SPREAD: tl.constexpr):
    """A program's block along one axis. SPREAD adjacent blocks run at a time, and share their loads through L2."""
    WAVES: tl.constexpr = BLOCKS // SPREAD
    tl.static_assert(BLOCKS % SPREAD == 0, "SPREAD must divide the number of blocks")
    return wave % WAVES * SPREAD + rank % SPREAD, wave // WAVES, rank // SPREAD


@triton.jit
def truth(test):
    """A comparison of scalars. The interpreter would broadcast it in the type of its operands."""
    return tl.where(test, True, False) if INTERPRETED else test


@triton.jit
def floor_div(a, b):
    """Triton's own division rounds towards zero."""
    return tl.where(b == 0, 0, a // b - tl.where((a % b != 0) & ((a < 0) != (b < 0)), 1, 0))


@triton.jit
def floor_mod(a, b):
    return tl.where(b == 0, 0, a - floor_div(a, b) * b)


@triton.jit
def lookup(table, offset, SIZE: tl.constexpr):
    """Past the table, an index that is outside every tensor. Lanes that are masked later may look there."""
    inside = (offset >= 0) & (offset < SIZE)
    return tl.where(inside, tl.load(table + offset, mask=inside).to(tl.int64), 1 << 40)


@triton.jit
def require(holds, MESSAGE: tl.constexpr):
    if INTERPRETED:  # It ignores device_assert.
        assert holds.handle.data.all(), MESSAGE
    else:
        tl.device_assert(holds, MESSAGE)


@triton.jit
def dot(a, b, total=None):
    """At full precision: f32 is not cut to tf32, and fp8's sums move to f32 after each instruction."""
    if INTERPRETED and a.dtype == tl.bfloat16:  # The interpreter would multiply their bits.
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    if a.dtype == tl.int8:
        return tl.dot(a, b, total, out_dtype=tl.int32)
    return tl.dot(a, b, total, input_precision="ieee", max_num_imprecise_acc=32 if a.dtype.is_fp8() else 0)


@triton.jit
def rounded(x, DROPPED: tl.constexpr):
    """`x` without its last bits, to nearest even. The interpreter's conversions cannot be left to do that."""
    bits = x.to(tl.uint32, bitcast=True)
    bits = (bits + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)) >> DROPPED << DROPPED
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def to_bf16(x):
    if INTERPRETED:
        x = rounded(x, 16)
    return x.to(tl.bfloat16)


@triton.jit
def to_fp8(x):
    if INTERPRETED:  # Near 24576, an f32 has the last place of a subnormal fp8.
        x = tl.where(tl.abs(x) < 2.0**-6, x + 24576.0 - 24576.0, rounded(tl.clamp(x, -448.0, 448.0), 20))
    return x.to(tl.float8e4nv)


@triton.jit
def exp(x):
    """`tl.exp` is the hardware's approximation, which `--exp fast` chooses. The interpreter has no libdevice."""
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)


@triton.jit
def sigmoid(x):
    return 1 / (1 + exp(-x))


@triton.jit
def tanh(x):
    if INTERPRETED:
        return tl.where(tl.abs(x) < 1e-4, x, (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(tl.float32))
    return libdevice.tanh(x)


@triton.jit
def power(x, y):
    if INTERPRETED:
        x, y = tl.broadcast(x, y)
        size = tl.exp(y * tl.log(tl.abs(x).to(tl.float64))).to(tl.float32)
        sign = tl.where(x >= 0, 1.0, tl.where(y % 1 == 0, 1 - 2 * tl.abs(y % 2), float("nan")))
        return tl.where((y == 0) | (x == 1), 1.0, sign * size)
    return libdevice.pow(x, y)


@triton.jit
def whole_power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    result = base * 0 + 1
    for _ in range(base.dtype.primitive_bitwidth - 1):
        result = tl.where((exponent > 0) & (exponent % 2 == 1), result * base, result)
        base, exponent = base * base, exponent >> 1
    return result


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def reduce_max(x, AXIS: tl.constexpr):
    """`tl.max` would ignore NaN."""
    if INTERPRETED:  # It would call `maximum` for each element.
        return tl.where(tl.sum(tl.where(x == x, 0, 1), AXIS) > 0, float("nan"), tl.max(x, AXIS))
    return tl.reduce(x, AXIS, maximum)


@triton.jit
def reduce_min(x, AXIS: tl.constexpr):
    return -reduce_max(-x, AXIS)
