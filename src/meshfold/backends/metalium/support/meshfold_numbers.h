// Element types as a core's small processors see them: the `Bits` in memory, and the `Value` to compute with.
// They have no floating-point unit, so conversions between floats only move bits.
#pragma once
#include <type_traits>

#include "meshfold_integers.h"

namespace meshfold {

constexpr uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
constexpr float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// A tile is four faces of 16 by 16.
constexpr int32_t EDGE = 32, FACE = 16, TILE_LANES = EDGE * EDGE;
constexpr int32_t row_in_tile(int32_t row) { return (row & FACE) * EDGE + (row & (FACE - 1)) * FACE; }
constexpr int32_t column_in_tile(int32_t column) { return (column & FACE) * FACE + (column & (FACE - 1)); }

// A load that follows a store to the same place returns only when the stores have reached L1.
inline void settle(uint32_t address) {
    const auto word = reinterpret_cast<volatile uint32_t*>(address & ~3u);
    *word = uint32_t(*word);
    const uint32_t loaded = *word;
    asm volatile("and zero, zero, %0" : : "r"(loaded) : "memory");
}

template <typename Stored, typename Computed = Stored>
struct Plain {
    using Bits = Stored;
    using Value = Computed;
    static constexpr Value decode(Bits bits) { return Value(bits); }
    static constexpr Bits encode(Value value) { return Bits(value); }
};
using I8Type = Plain<int8_t>;
using U8Type = Plain<uint8_t>;
using I16Type = Plain<int16_t>;
using I32Type = Plain<int32_t>;
using I64Type = Plain<int64_t>;
using ByteTruth = Plain<uint8_t, bool>;

struct F32Type {
    using Bits = uint32_t;
    using Value = float;
    static constexpr Value decode(Bits bits) { return float_of(bits); }
    static constexpr Bits encode(Value value) { return bits_of(value); }
};

// Shifts right, to the nearest, with ties to even.
constexpr uint32_t rounded_shift(uint32_t value, int32_t places) {
    return (value + (1u << (places - 1)) - 1 + (value >> places & 1)) >> places;
}

struct Bf16Type {
    using Bits = uint16_t;
    using Value = float;
    static constexpr Value decode(Bits bits) { return float_of(uint32_t(bits) << 16); }
    static constexpr Bits encode(Value value) {
        const uint32_t bits = bits_of(value);
        return bits << 1 > 0xff000000 ? 0x7fc0 : rounded_shift(bits, 16);
    }
};

// A float with fewer exponents than f32. Sizes above LARGEST are not finite.
template <typename Stored, int32_t FRACTION, int32_t BIAS, uint32_t LARGEST, bool HAS_INFINITY>
struct Narrow {
    using Bits = Stored;
    using Value = float;
    static constexpr int32_t SIGN_BIT = 8 * sizeof(Bits) - 1, DROPPED = 23 - FRACTION;
    static constexpr uint32_t SIZE_BITS = (1u << SIGN_BIT) - 1, LEAST_NORMAL = 1u << FRACTION, REBIAS = uint32_t(127 - BIAS) << 23;

    static constexpr Value decode(Bits bits) {
        const uint32_t sign = uint32_t(bits >> SIGN_BIT) << 31;
        uint32_t size = bits & SIZE_BITS, rebias = REBIAS;
        if (size > LARGEST) return float_of(sign | (HAS_INFINITY && size == LARGEST + 1 ? 0x7f800000 : 0x7fc00000));
        if (size == 0) return float_of(sign);
        for (; size < LEAST_NORMAL; size <<= 1) rebias -= 1u << 23;
        return float_of(sign | ((size << DROPPED) + rebias));
    }

    static constexpr Bits encode(Value value) {
        const uint32_t size = bits_of(value) & 0x7fffffff, sign = bits_of(value) >> 31 << SIGN_BIT;
        if (size > 0x7f800000) return sign | SIZE_BITS;
        if (size > (REBIAS | 0x7fffff)) return sign | least(rounded_shift(size - REBIAS, DROPPED), LARGEST + 1);
        const int32_t places = DROPPED + 1 + int32_t((REBIAS >> 23) - (size >> 23));
        return sign | (places > 24 ? 0 : rounded_shift((size & 0x7fffff) | 0x800000, places));
    }
};
using F16Type = Narrow<uint16_t, 10, 15, 0x7bff, true>;
using Fp8Type = Narrow<uint8_t, 3, 7, 0x7e, false>;

// A tile of these is 64 exponents, one for each row of a face, and then the lanes: a sign and a magnitude.
template <int32_t LANE_BITS>
struct BlockFloat {
    using Value = float;
    static constexpr int32_t BITS = LANE_BITS, EXPONENTS = TILE_LANES / FACE;
};
using Bfp8Type = BlockFloat<8>;
using Bfp4Type = BlockFloat<4>;

// 0 and 1 as the units have them.
struct Truth : Bfp4Type {
    using Value = bool;
};

template <typename Type>
constexpr bool IS_BLOCK_FLOAT = std::is_base_of_v<Bfp8Type, Type> || std::is_base_of_v<Bfp4Type, Type>;

template <typename Type>
constexpr uint32_t tile_bytes() {
    if constexpr (IS_BLOCK_FLOAT<Type>) {
        return Type::EXPONENTS + TILE_LANES * Type::BITS / 8;
    } else {
        return TILE_LANES * sizeof(typename Type::Bits);
    }
}

// As NumPy converts: floats are cut towards zero, NaN becomes 0, and integers wrap.
template <typename To, typename From>
constexpr To converted(From value) {
    if constexpr (std::is_same_v<From, float> && !std::is_same_v<To, float>) {
        const uint32_t size = bits_of(value) << 1;
        if constexpr (std::is_same_v<To, bool>) return size != 0;
        using Wide = std::conditional_t<sizeof(To) == 8, int64_t, int32_t>;
        return size > 0xff000000 ? To(0) : To(Wide(value));
    } else {
        return To(value);
    }
}

// The element-wise functions. Integers wrap, and NaN passes through `max` and `min`.
namespace scalar {

template <typename T>
using Wrapping = std::conditional_t<std::is_same_v<T, float>, float, std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>;

template <typename T> constexpr T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <typename T> constexpr T sub(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <typename T> constexpr T mul(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <typename T> constexpr T neg(T a) { return sub(T(0), a); }
template <typename T> constexpr T abs(T a) { return a < 0 ? neg(a) : a; }
template <typename T> constexpr T max(T a, T b) { return a < b || b != b ? b : a; }
template <typename T> constexpr T min(T a, T b) { return b < a || b != b ? b : a; }
template <typename T> constexpr T fmax(T a, T b) { return a < b || a != a ? b : a; }
template <typename T> constexpr T fmin(T a, T b) { return b < a || a != a ? b : a; }
template <typename T> constexpr T quotient(T a, T b) { return b == 0 ? T(0) : b == T(-1) && b < 0 ? neg(a) : T(a / b); }
template <typename T> constexpr T remainder(T a, T b) { return b == 0 || (b == T(-1) && b < 0) ? T(0) : T(a % b); }

template <typename T>
constexpr T pow(T base, T exponent) {
    T power = 1;
    for (; exponent > 0; exponent /= 2, base = mul(base, base)) power = exponent % 2 ? mul(power, base) : power;
    return power;
}

}  // namespace scalar

}  // namespace meshfold

using namespace meshfold;
