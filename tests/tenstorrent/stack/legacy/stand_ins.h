// Our own vector-unit code, for functions of the current release that the legacy one lacks or computes so
// coarsely (exp is out by up to 9%, tanh by 19%) that mistakes would hide.
#pragma once

#ifdef TRISC_MATH
namespace stand_in {
using namespace sfpi;

// Good to 0.1% within 25 of 0.
sfpi_inline vFloat exp(vFloat x) {
    v_if(x < -80.0f) { x = -80.0f; }
    v_endif;
    x = x * (1.0f / 64);
    vFloat power = ((((x * (1.0f / 120) + 1.0f / 24) * x + 1.0f / 6) * x + 0.5f) * x + 1.0f) * x + 1.0f;
    for (int doubling = 0; doubling < 6; ++doubling) power = power * power;
    v_if(x <= -1.25f) { power = 0.0f; }
    v_endif;
    return power;
}

// Of a positive number, by Newton's method.
sfpi_inline vFloat recip(vFloat x) {
    vFloat guess = reinterpret<vFloat>(vInt(0x7ef311c7) - reinterpret<vInt>(x));
    for (int step = 0; step < 3; ++step) guess = guess * (2.0f - x * guess);
    return guess;
}

sfpi_inline vFloat sigmoid(vFloat x) { return recip(exp(-x) + 1.0f); }

sfpi_inline vFloat tanh(vFloat x) {
    vFloat result = sigmoid(x + x) * 2.0f - 1.0f;
    v_if(sfpi::abs(x) < 0.03f) { result = x; }
    v_endif;
    return result;
}

// Of a positive number: its exponent, and a series for the rest.
sfpi_inline vFloat log(vFloat x) {
    vInt biased = exexp_nodebias(x * 1.5f);
    x = x * setexp(vFloat(1.0f), vInt(254) - biased);
    x = (x - 1.0f) * recip(x + 1.0f);
    vFloat series = x * ((x * x * 0.4f + 2.0f / 3) * x * x + 2.0f);
    return series + (int32_to_float(biased, 0) - 127.0f) * 0.69314718f;
}
}  // namespace stand_in

// The result's register is never above an operand's.
#define LANES(tile) vFloat(dst_reg[((tile) - out) * 32])
#define SET_LANES(value)                         \
    _llk_math_eltwise_unary_sfpu_params_<false>( \
        [=] {                                    \
            using namespace sfpi;                \
            for (int row = 0; row < 8; ++row) {  \
                vFloat result = value;           \
                dst_reg[0] = result;             \
                dst_reg++;                       \
            }                                    \
        },                                       \
        out,                                     \
        (int)VectorMode::RC)
#define EITHER(condition, chosen, otherwise)                    \
    ({                                                          \
        vFloat either = otherwise;                              \
        v_if(condition) { either = chosen; }                    \
        v_endif;                                                \
        either;                                                 \
    })
#else
#define SET_LANES(...)
#endif

#define FUNCTION(name, value)                                \
    template <bool fast = false>                             \
    ALWI void name##_standing_in(uint32_t out, uint32_t scale = 0) { SET_LANES(value); }
FUNCTION(exp, stand_in::exp(LANES(out)))
FUNCTION(exp2, stand_in::exp(LANES(out) * 0.69314718f))
FUNCTION(sigmoid, stand_in::sigmoid(LANES(out)))
FUNCTION(tanh, stand_in::tanh(LANES(out)))
FUNCTION(log, stand_in::log(LANES(out)))
FUNCTION(log_with_base, stand_in::log(LANES(out)) * reinterpret<vFloat>(vUInt(scale)))
#define exp_tile exp_standing_in
#define exp2_tile exp2_standing_in
#define sigmoid_tile sigmoid_standing_in
#define tanh_tile tanh_standing_in
#define log_tile log_standing_in
#define log_with_base_tile log_with_base_standing_in

// Of a positive base.
ALWI void power_binary_tile(uint32_t base, uint32_t exponent, uint32_t out) {
    SET_LANES(stand_in::exp(stand_in::log(LANES(base)) * LANES(exponent)));
}

#define COMPARISON(name, sign)                                                  \
    ALWI void name##_binary_tile_init() { abs_tile_init(); }                    \
    ALWI void name##_binary_tile(uint32_t left, uint32_t right, uint32_t out) { \
        SET_LANES(EITHER(LANES(left) sign LANES(right), 1.0f, 0.0f));        \
    }
COMPARISON(lt, <)
COMPARISON(le, <=)
COMPARISON(eq, ==)
COMPARISON(ne, !=)

// The legacy release selects only between registers 1 and 2.
ALWI void where_tile_init() { abs_tile_init(); }
template <DataFormat>
ALWI void where_tile(uint32_t condition, uint32_t chosen, uint32_t otherwise, uint32_t out) {
    SET_LANES(EITHER(LANES(condition) != 0.0f, LANES(chosen), LANES(otherwise)));
}
