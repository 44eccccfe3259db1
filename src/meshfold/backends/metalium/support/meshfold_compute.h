// What meshfold's compute kernels share.
#pragma once
#include "meshfold_numbers.h"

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
    UNPACK((invalidate_l1_cache()));
}

// Not inlined, as a long kernel has dozens, and a core has only 69 KiB for its code.
__attribute__((noinline)) inline void wait_for_packer(uint32_t fence) {
    hold_packer(fence);
    cb_pop_front(fence, 1);
}

// The two halves of that wait, for work that can go on between them.
ALWI void mark_packed(uint32_t fence) {
    cb_reserve_back(fence, 1);
    cb_push_back(fence, 1);
}

ALWI void wait_for_mark(uint32_t fence) {
    cb_wait_front(fence, 1);
    UNPACK((invalidate_l1_cache()));
    cb_pop_front(fence, 1);
}

// The packer goes on only when the unpacker has come this far.
ALWI void release_packer(uint32_t fence) {
    cb_pop_front(fence, 1);
    cb_reserve_back(fence, 1);
}

// In place of `tile_regs_wait`, where the packer's thread drives the vector unit. That must be pointed at the half of
// DST that is to be packed, which may be done only once the matrix unit has committed it.
ALWI void take_registers_for_vector_unit() {
#ifdef TRISC_PACK
    constexpr uint32_t HELD_BACK = p_stall::STALL_TDMA | p_stall::STALL_CFG;
    TTI_SEMWAIT(HELD_BACK, semaphore::t6_sem(semaphore::MATH_PACK), p_stall::STALL_ON_ZERO);
    TT_SETC16(DEST_TARGET_REG_CFG_MATH_Offset_ADDR32, packer::get_packer_dest_offset());
#endif
}

ALWI void pack_after_vector_unit() { PACK(TTI_STALLWAIT(p_stall::STALL_PACK, p_stall::WAIT_SFPU)); }

// Three tiles of bf16: a reduction's scaler, with 1 in the first row of each face; zeros to broadcast on to;
// and a ramp, which counts along its first row and down its first column.
constexpr uint32_t SCALER_TILE = 0, ZEROS_TILE = 1, RAMP_TILE = 2;

// Writes the zeros, and the others if they are needed. The packer must be set for `cb`.
template <bool SCALER, bool RAMP>
ALWI void write_constants(uint32_t cb, uint32_t fence) {
    tile_regs_acquire();  // Fresh registers hold zeros.
    tile_regs_commit();
    tile_regs_wait();
    for (uint32_t tile = 0; tile <= (RAMP ? RAMP_TILE : ZEROS_TILE); ++tile) pack_tile<true>(0, cb, tile);
    tile_regs_release();
    wait_for_packer(fence);
    if constexpr (IS_UNPACKER && SCALER) {
        const auto scaler = reinterpret_cast<volatile uint32_t*>(unpacker_address(cb, SCALER_TILE));
        for (int32_t face = 0; face < 4; ++face) {
#pragma GCC unroll 8
            for (int32_t pair = 0; pair < FACE / 2; ++pair) scaler[face * FACE * FACE / 2 + pair] = 0x3f803f80;
        }
    }
    if constexpr (IS_UNPACKER && RAMP) {
        const auto ramp = reinterpret_cast<volatile uint16_t*>(unpacker_address(cb, RAMP_TILE));
#pragma GCC unroll 32
        for (int32_t i = 1; i < EDGE; ++i) {
            ramp[column_in_tile(i)] = Bf16Type::encode(i);
            ramp[row_in_tile(i)] = Bf16Type::encode(i);
        }
    }
    if constexpr (IS_UNPACKER && (SCALER || RAMP)) settle(unpacker_address(cb, SCALER_TILE));
}
