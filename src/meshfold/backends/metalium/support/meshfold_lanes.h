// A slot's lanes, for the unpacker's processor. It computes on integers, and moves what tiles cannot.
#pragma once
#include "meshfold_compute.h"

template <typename Type>
class Lanes {
public:
    using Value = typename Type::Value;

    Lanes(uint32_t cb, int32_t first_tile) : start(unpacker_address(cb, first_tile)) {}

    Value load(int32_t tile, int32_t row, int32_t column) const {
        const int32_t lane = row_in_tile(row) + column_in_tile(column);
        if constexpr (IS_BLOCK_FLOAT<Type>) {
            const uint32_t packed = bytes_of(tile)[Type::EXPONENTS + lane * Type::BITS / 8];
            const uint32_t code = Type::BITS == 8 ? packed : packed << (lane % 2 ? 0 : 4) & 0xf0;
            if constexpr (std::is_same_v<Type, Truth>) return code & 0x7f;
            uint32_t size = code & 0x7f, exponent = bytes_of(tile)[lane / FACE];
            if (size == 0) return 0;
            for (; size < 0x40; size <<= 1) --exponent;
            return float_of(code >> 7 << 31 | exponent << 23 | (size & 0x3f) << 17);
        } else {
            return Type::decode(reinterpret_cast<volatile typename Type::Bits*>(bytes_of(tile))[lane]);
        }
    }

    void store(int32_t tile, int32_t row, int32_t column, Value value) const {
        const int32_t lane = row_in_tile(row) + column_in_tile(column);
        if constexpr (std::is_same_v<Type, Truth>) {
            volatile uint8_t& pair = bytes_of(tile)[Type::EXPONENTS + lane / 2];
            pair = lane % 2 ? (pair & 0x0f) | value << 6 : (pair & 0xf0) | value << 2;
        } else {
            reinterpret_cast<volatile typename Type::Bits*>(bytes_of(tile))[lane] = Type::encode(value);
        }
    }

    // Makes what was stored in so many tiles ready for the unpacker. Even padding must be 0 or 1 if it is a truth,
    // as it may come to share an exponent.
    void finish(int32_t tiles) const {
        for (int32_t tile = 0; std::is_same_v<Type, Truth> && tile < tiles; ++tile) {
            const auto words = reinterpret_cast<volatile uint32_t*>(bytes_of(tile));
            for (uint32_t word = 0; word < tile_bytes<Truth>() / 4; ++word) {
                words[word] = word < Truth::EXPONENTS / 4 ? 0x7f7f7f7f : words[word] & 0x44444444;
            }
        }
        settle(start);
    }

private:
    volatile uint8_t* bytes_of(int32_t tile) const {
        return reinterpret_cast<volatile uint8_t*>(start + tile * tile_bytes<Type>());
    }

    const uint32_t start;
};
