// sin, cos and pow for any argument. Metalium's own hold only for moderate ones: its sin(1e10) is 8e19.
#pragma once
#include "api/compute/eltwise_binary_sfpu.h"
#include "api/compute/eltwise_unary/rsqrt.h"
#include "api/compute/eltwise_unary/trigonometry.h"

#ifdef TRISC_MATH
namespace ckernel::sfpu {

constexpr int VECTORS_PER_FACE = 8, VECTORS_PER_TILE = 32;

// The whole number nearest to a value from 0 to 2^23, where floats are 1 apart.
sfpi_inline sfpi::vFloat nearest_whole(sfpi::vFloat value) {
    const sfpi::vFloat spacing = 0x1p23f;
    return value + spacing - spacing;
}

// What is left of a positive value, from -1/2 to 1/2, without its nearest whole number.
sfpi_inline sfpi::vFloat fraction_of(sfpi::vFloat value) {
    v_if(value >= 0x1p23f) { value = 0.0f; }
    v_endif;
    return value - nearest_whole(value);
}

// Takes whole turns off each angle of 2^20 or more, after Payne and Hanek. Its first 12 bits are multiplied by
// 1 / (2 pi), 12 bits at a time, so that each product is exact, and only the products' fractions are added.
// Further bits are dropped: no value that is read from L1 has them.
inline void take_off_turns() {
    // 2^64 / (2 pi), as the last pieces would otherwise be too small for a float.
    constexpr float PIECES[] = {
        0x28Bp52f,  0xE60p40f,  0xDB9p28f,  0x391p16f,  0x054p4f,   0xA7Fp-8f,  0x09Dp-20f,
        0x5F4p-32f, 0x7D4p-44f, 0xD37p-56f, 0x703p-68f, 0x6D8p-80f, 0xA56p-92f};
#pragma GCC unroll 0
    for (int vector = 0; vector < VECTORS_PER_FACE; ++vector) {
        const sfpi::vFloat size = sfpi::abs(sfpi::vFloat(sfpi::dst_reg[0]));
        const sfpi::vFloat head = sfpi::as<sfpi::vFloat>(sfpi::as<sfpi::vUInt>(size) >> 12 << 12) * 0x1p-64f;
        sfpi::vFloat turns = 0.0f;
#pragma GCC unroll 13
        for (const float piece : PIECES) turns += fraction_of(head * piece);
        v_if(size >= 0x1p20f && sfpi::exexp(size) < 128) {
            sfpi::vFloat angle = fraction_of(turns + 8.0f) * 6.2831853f;
            v_if(sfpi::vFloat(sfpi::dst_reg[0]) < 0.0f) { angle = -angle; }
            v_endif;
            sfpi::dst_reg[0] = angle;
        }
        v_endif;
        sfpi::dst_reg++;
    }
}

// Metalium's power is given only what it is right for: a positive base, and an exponent that cannot overflow it.
inline void any_power(uint32_t bases, uint32_t exponents, uint32_t results) {
    const uint32_t base_at = bases * VECTORS_PER_TILE, exponent_at = exponents * VECTORS_PER_TILE;
#pragma GCC unroll 0
    for (int vector = 0; vector < VECTORS_PER_FACE; ++vector) {
        sfpi::vFloat bounded = sfpi::dst_reg[exponent_at];
        // From here on, the power of every base but 1 is 0 or infinite.
        v_if(sfpi::abs(bounded) > 0x1p32f) { bounded = sfpi::copysgn(sfpi::vFloat(0x1p32f), bounded); }
        v_endif;
        sfpi::vFloat power = _sfpu_binary_power_<true>(sfpi::abs(sfpi::vFloat(sfpi::dst_reg[base_at])), bounded);

        const sfpi::vFloat base = sfpi::dst_reg[base_at], exponent = sfpi::dst_reg[exponent_at];
        const sfpi::vFloat size = sfpi::abs(exponent);
        v_if(sfpi::exexp(base) == 128) {
            power = std::numeric_limits<float>::infinity();
            v_and(exponent < 0.0f);
            power = 0.0f;
        }
        v_endif;
        v_if(base < 0.0f) {
            // Half of an odd number leaves a half, and half of an even one nothing.
            const sfpi::vFloat left = sfpi::abs(fraction_of(size * 0.5f));
            v_if(left == 0.5f) { power = -power; }
            v_elseif(left != 0.0f && sfpi::exexp(base) < 128 && sfpi::abs(base) != 0.0f) {
                power = std::numeric_limits<float>::quiet_NaN();
            }
            v_endif;
        }
        v_endif;
        v_if(size == 0.0f) { power = 1.0f; }
        v_endif;
        if constexpr (!DST_ACCUM_MODE) power = sfpi::convert<sfpi::vFloat16b>(power, sfpi::RoundMode::Nearest);
        sfpi::dst_reg[results * VECTORS_PER_TILE] = power;
        sfpi::dst_reg++;
    }
}

}  // namespace ckernel::sfpu
#endif

ALWI void any_sin_tile(uint32_t tile) {
    MATH(SFPU_UNARY_CALL_NO_TEMPLATE_ARGS(DST_SYNC_MODE, DST_ACCUM_MODE, take_off_turns, tile, VectorMode::RC));
    sin_tile(tile);
}

ALWI void any_cos_tile(uint32_t tile) {
    MATH(SFPU_UNARY_CALL_NO_TEMPLATE_ARGS(DST_SYNC_MODE, DST_ACCUM_MODE, take_off_turns, tile, VectorMode::RC));
    cos_tile(tile);
}

ALWI void any_power_tile(uint32_t bases, uint32_t exponents, uint32_t results) {
    MATH((SFPU_BINARY_CALL_NO_TEMPLATE_ARGS(
        DST_SYNC_MODE, DST_ACCUM_MODE, any_power, bases, exponents, results, VectorMode::RC)));
}

// Metalium's rsqrt always takes a whole tile.
ALWI void rsqrt_faces(uint32_t tile, VectorMode faces) {
    MATH(SFPU_UNARY_CALL(DST_SYNC_MODE, DST_ACCUM_MODE, calculate_rsqrt, (APPROX, 8, DST_ACCUM_MODE, false), tile, faces));
}
