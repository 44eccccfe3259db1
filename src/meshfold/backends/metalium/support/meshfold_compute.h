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

// The fence is a circular buffer of one page, which holds no data. A push waits for all earlier packs.
ALWI void hold_packer(uint32_t fence) {
    cb_reserve_back(fence, 1);
    cb_push_back(fence, 1);
    cb_wait_front(fence, 1);
}

ALWI void wait_for_packer(uint32_t fence) {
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

    // Fills a row but for the columns from `start` up to `end`.
    void keep(int32_t row, int32_t start, int32_t end, Lane value) const {
        fill(row, 0, least(start, 32), value);
        fill(row, most(end, 0), 32, value);
    }

    void fill_rows_from(int32_t start, Lane value) const {
        for (int32_t row = start; row < 32; ++row) fill(row, 0, 32, value);
    }

    void fill_columns_from(int32_t start, Lane value) const {
        for (int32_t row = 0; row < 32; ++row) fill(row, start, 32, value);
    }

    // A load that follows a store to the same place returns only when the stores have reached L1.
    void settle() const {
        at(31, 31) = Lane(at(31, 31));
        const uint32_t loaded = at(31, 31);
        asm volatile("and zero, zero, %0" : : "r"(loaded) : "memory");
    }

private:
    static constexpr int32_t PER_WORD = 4 / sizeof(Lane);

    void fill(int32_t row, int32_t start, int32_t end, Lane value) const {
        for (int32_t face = 0; face < 32; face += 16) {
            volatile Lane* const line = &at(row, face);
            int32_t column = most(start - face, 0);
            const int32_t stop = least(end - face, 16);
            if (column == 0 && stop == 16) {
                const uint32_t word = value * (0xffffffff / Lane(-1));
#pragma GCC unroll 16
                for (int32_t i = 0; i < 16 / PER_WORD; ++i) reinterpret_cast<volatile uint32_t*>(line)[i] = word;
            } else {
                for (; column < stop; ++column) line[column] = value;
            }
        }
    }

    volatile Lane* const first;
};

// Two tiles of bf16: a reduction's scaler, with 1 in the first row of each face, and zeros to broadcast on to.
constexpr uint32_t SCALER_TILE = 0, ZEROS_TILE = 1;

ALWI void write_constants(uint32_t cb) {
    if constexpr (IS_UNPACKER) {
        const auto words = reinterpret_cast<volatile uint32_t*>(unpacker_address(cb, 0));
#pragma GCC unroll 16
        for (int32_t i = 0; i < 1024; ++i) words[i] = 0;
        const Lanes<uint16_t> scaler(cb, SCALER_TILE);
        scaler.keep(0, 0, 0, 0x3f80);
        scaler.keep(16, 0, 0, 0x3f80);
        scaler.settle();
    }
}
