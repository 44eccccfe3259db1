// Arithmetic as meshfold defines it. Floats are computed in `float`, and integers and truth values in `int64_t`.
#ifndef MESHFOLD_NUMBERS_H
#define MESHFOLD_NUMBERS_H

#include <stdbool.h>
#include <stdint.h>

// Freestanding C has no <math.h>. Link a maths library, or define those that the kernel calls.
float ceilf(float), cosf(float), erff(float), exp2f(float), expf(float), floorf(float), fmodf(float, float);
float log2f(float), logf(float), powf(float, float), sinf(float), sqrtf(float), tanhf(float);

// ---- Indices ----

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a < b ? b : a; }
static inline int64_t floor_div(int64_t a, int64_t b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
static inline int64_t floor_mod(int64_t a, int64_t b) { return b ? a - floor_div(a, b) * b : 0; }

// ---- Integers, which wrap ----

static inline int64_t mf_add(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }
static inline int64_t mf_sub(int64_t a, int64_t b) { return (int64_t)((uint64_t)a - (uint64_t)b); }
static inline int64_t mf_mul(int64_t a, int64_t b) { return (int64_t)((uint64_t)a * (uint64_t)b); }
static inline int64_t mf_magnitude(int64_t a) { return a < 0 ? mf_sub(0, a) : a; }
static inline int64_t mf_quotient(int64_t a, int64_t b) { return b == -1 ? mf_sub(0, a) : b ? a / b : 0; }
static inline int64_t mf_remainder(int64_t a, int64_t b) { return b == -1 || !b ? 0 : a % b; }

static inline int64_t mf_power(int64_t base, int64_t exponent) {
    int64_t power = 1;
    for (; exponent > 0; exponent >>= 1, base = mf_mul(base, base)) power = exponent & 1 ? mf_mul(power, base) : power;
    return power;
}

// Rounds towards zero. NaN gives 0.
static inline int64_t mf_truncate(float x) {
    return x >= 0x1p63f ? INT64_MAX : x >= -0x1p63f ? (int64_t)x : x < 0 ? INT64_MIN : 0;
}

// ---- Floats ----

typedef union { float value; uint32_t bits; } mf_word;

static inline uint32_t mf_bits(float value) { return (mf_word){.value = value}.bits; }
static inline float mf_float(uint32_t bits) { return (mf_word){.bits = bits}.value; }

#define MF_INFINITY mf_float(0x7f800000)
#define MF_NAN mf_float(0x7fc00000)

static inline float mf_abs(float x) { return mf_float(mf_bits(x) & 0x7fffffff); }
static inline bool mf_is_nan(float x) { return (mf_bits(x) & 0x7fffffff) > 0x7f800000; }
static inline float mf_sigmoid(float x) { return 1 / (1 + expf(-x)); }
// The first two pass NaN on, and the others ignore it.
static inline float mf_max(float a, float b) { return a > b || mf_is_nan(a) ? a : b; }
static inline float mf_min(float a, float b) { return a < b || mf_is_nan(a) ? a : b; }
static inline float mf_fmax(float a, float b) { return a > b || mf_is_nan(b) ? a : b; }
static inline float mf_fmin(float a, float b) { return a < b || mf_is_nan(b) ? a : b; }

// ---- Narrow floats, held as their bits. They round to nearest, ties to even. ----

typedef uint16_t mf_f16, mf_bf16;
typedef uint8_t mf_fp8;  // e4m3, which has no infinity: what is too large becomes NaN

static inline uint32_t mf_shift_rounding(uint32_t bits, uint32_t shift) {
    return (bits + (UINT32_C(1) << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

// The code of |x| in a type with so many bits of fraction, and at most `overflow`.
static inline uint32_t mf_narrow(float x, uint32_t fraction, uint32_t bias, uint32_t overflow) {
    const uint32_t bits = mf_bits(mf_abs(x));
    if (bits < (128 - bias) << 23) {
        // The last place of `anchor` is one subnormal step, so the addition does the rounding.
        const uint32_t anchor = (151 - bias - fraction) << 23;
        return mf_bits(mf_float(bits) + mf_float(anchor)) - anchor;
    }
    const uint32_t code = mf_shift_rounding(bits - ((127 - bias) << 23), 23 - fraction);
    return code < overflow ? code : overflow;
}

static inline float mf_widen(uint32_t code, uint32_t fraction, uint32_t bias) {
    if (code >> fraction) return mf_float((code << (23 - fraction)) + ((127 - bias) << 23));
    return (float)code * mf_float((128 - bias - fraction) << 23);
}

static inline mf_bf16 mf_to_bf16(float x) {
    return (mf_bf16)(mf_is_nan(x) ? 0x7fc0 : mf_shift_rounding(mf_bits(x), 16));
}

static inline mf_f16 mf_to_f16(float x) {
    return (mf_f16)(mf_is_nan(x) ? 0x7e00 : mf_bits(x) >> 31 << 15 | mf_narrow(x, 10, 15, 0x7c00));
}

static inline mf_fp8 mf_to_fp8(float x) { return (mf_fp8)(mf_bits(x) >> 31 << 7 | mf_narrow(x, 3, 7, 0x7f)); }

static inline float mf_from_bf16(mf_bf16 x) { return mf_float((uint32_t)x << 16); }

static inline float mf_from_f16(mf_f16 x) {
    const uint32_t code = x & 0x7fffu;
    const float size = code < 0x7c00 ? mf_widen(code, 10, 15) : code == 0x7c00 ? MF_INFINITY : MF_NAN;
    return x >> 15 ? -size : size;
}

static inline float mf_from_fp8(mf_fp8 x) {
    const uint32_t code = x & 0x7fu;
    const float size = code < 0x7f ? mf_widen(code, 3, 7) : MF_NAN;
    return x >> 7 ? -size : size;
}

static inline float mf_round_bf16(float x) { return mf_from_bf16(mf_to_bf16(x)); }
static inline float mf_round_f16(float x) { return mf_from_f16(mf_to_f16(x)); }
static inline float mf_round_fp8(float x) { return mf_from_fp8(mf_to_fp8(x)); }

#endif
