// What meshfold's compute kernels share.
#pragma once
#include "meshfold_integers.h"

#ifdef TRISC_UNPACK
constexpr bool IS_UNPACKER = true;
ALWI uint32_t unpacker_address(uint32_t cb, int32_t tile) {
    const auto& ring = get_local_cb_interface(cb);
    return (ring.fifo_rd_ptr + ring.fifo_page_size * tile) << 4;
}
#else
constexpr bool IS_UNPACKER = false;
ALWI uint32_t unpacker_address(uint32_t, int32_t) { return 0; }
#endif

constexpr uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }

// The fence is a circular buffer of one page, which holds no data. A push waits for all earlier packs.
ALWI void hold_packer(uint32_t fence) {
    cb_reserve_back(fence, 1);
    cb_push_back(fence, 1);
    cb_wait_front(fence, 1);
}

// Not inlined, as a long kernel has dozens, and a core has only 69 KiB for its code.
__attribute__((noinline)) inline void wait_for_packer(uint32_t fence) {
    hold_packer(fence);
    cb_pop_front(fence, 1);
}

// The packer goes on only when the unpacker has come this far.
ALWI void release_packer(uint32_t fence) {
    cb_pop_front(fence, 1);
    cb_reserve_back(fence, 1);
}

// A tile in L1, for the unpacker's processor: four faces of 16 by 16, after the exponents if lanes are bytes.
template <typename Lane>
class Lanes {
public:
    Lanes(uint32_t cb, int32_t tile) :
        first(reinterpret_cast<volatile Lane*>(unpacker_address(cb, tile) + (sizeof(Lane) == 1 ? 64 : 0))) {}

    volatile Lane& at(int32_t row, int32_t column) const {
        return first[(row & 16) * 32 + (column & 16) * 16 + (row & 15) * 16 + (column & 15)];
    }

    void fill_rows_from(int32_t start, Lane value) const {
        for (int32_t row = start; row < 32; ++row) fill(row, 0, value);
    }

    void fill_columns_from(int32_t start, Lane value) const {
        for (int32_t row = 0; row < 32; ++row) fill(row, start, value);
    }

    // A load that follows a store to the same place returns only when the stores have reached L1.
    void settle() const {
        at(31, 31) = Lane(at(31, 31));
        const uint32_t loaded = at(31, 31);
        asm volatile("and zero, zero, %0" : : "r"(loaded) : "memory");
    }

    // Fills a row from the column `start` on.
    void fill(int32_t row, int32_t start, Lane value) const {
        const uint32_t word = value * (0xffffffff / Lane(-1));
        for (int32_t face = 0; face < 32; face += 16) {
            volatile Lane* const line = &at(row, face);
            const auto words = reinterpret_cast<volatile uint32_t*>(line);
            int32_t column = most(start - face, 0);
            if (column == 0) {
#pragma GCC unroll 16
                for (int32_t i = 0; i < 16 / PER_WORD; ++i) words[i] = word;
                continue;
            }
            for (; column < 16 && column % PER_WORD; ++column) line[column] = value;
            for (; column < 16; column += PER_WORD) words[column / PER_WORD] = word;
        }
    }

private:
    static constexpr int32_t PER_WORD = 4 / sizeof(Lane);
    volatile Lane* const first;
};

// Three tiles of bf16: zeros to broadcast on to; a reduction's scaler, with 1 in the first row of each face;
// and a ramp, which counts along its first row and down its first column.
constexpr uint32_t ZEROS_TILE = 0, SCALER_TILE = 1, RAMP_TILE = 2;

// Writes the first `COUNT` of them. The packer must be set for `cb`.
template <uint32_t COUNT>
ALWI void write_constants(uint32_t cb, uint32_t fence) {
    tile_regs_acquire();  // Fresh registers hold zeros.
    tile_regs_commit();
    tile_regs_wait();
    for (uint32_t tile = 0; tile < COUNT; ++tile) pack_tile<true>(0, cb, tile);
    tile_regs_release();
    wait_for_packer(fence);
    if constexpr (IS_UNPACKER && COUNT > SCALER_TILE) {
        const Lanes<uint16_t> scaler(cb, SCALER_TILE);
        scaler.fill(0, 0, 0x3f80);
        scaler.fill(16, 0, 0x3f80);
        scaler.settle();
    }
    if constexpr (IS_UNPACKER && COUNT > RAMP_TILE) {
        const Lanes<uint16_t> ramp(cb, RAMP_TILE);
#pragma GCC unroll 32
        for (int32_t i = 1; i < 32; ++i) {
            ramp.at(0, i) = bits_of(i) >> 16;
            ramp.at(i, 0) = bits_of(i) >> 16;
        }
        ramp.settle();
    }
}
