// What meshfold's data movement kernels share.
#pragma once
#include "meshfold_integers.h"

// NoC addresses by logical position. The host puts each column's and each row's NoC coordinate in the
// common arguments, from COLUMNS and from ROWS on, because only the device knows them.
template <uint32_t COLUMNS, uint32_t ROWS>
struct Cores {
    static FORCE_INLINE uint32_t x(int32_t column) { return get_common_arg_val<uint32_t>(COLUMNS + column); }
    static FORCE_INLINE uint32_t y(int32_t row) { return get_common_arg_val<uint32_t>(ROWS + row); }

    static FORCE_INLINE uint64_t one(int32_t column, int32_t row, uint32_t address) {
        return get_noc_addr(x(column), y(row), address);
    }

    static FORCE_INLINE uint64_t rectangle(int32_t column, int32_t row, int32_t width, int32_t height, uint32_t address) {
        const uint32_t left = x(column), top = y(row), right = x(column + width - 1), bottom = y(row + height - 1);
        // NoC 1 runs the other way, so its rectangles start at the far corner.
        return noc_index == 0 ? get_noc_multicast_addr(left, top, right, bottom, address)
                              : get_noc_multicast_addr(right, bottom, left, top, address);
    }
};

// A counting semaphore is never lowered, as that would race with the next signal.
FORCE_INLINE void wait_for_total(uint32_t semaphore, uint32_t total) {
    noc_semaphore_wait_min(reinterpret_cast<volatile tt_l1_ptr uint32_t*>(semaphore), total);
}

// A multicast sets a flag by copying a semaphore that is always 1. No other comes until this core asks for it.
FORCE_INLINE void take_flag(uint32_t semaphore) {
    auto flag = reinterpret_cast<volatile tt_l1_ptr uint32_t*>(semaphore);
    noc_semaphore_wait(flag, 1);
    noc_semaphore_set(flag, 0);
}

// An address that may have run past the end of a circular buffer.
FORCE_INLINE uint32_t round_ring(uint32_t cb, uint32_t address) {
    const auto& ring = get_local_cb_interface(cb);
    return address < ring.fifo_limit ? address : address - ring.fifo_size;
}

// Blocks take two transaction ids in turn, so that one can be awaited while the next is on its way.
struct ReadsInTurn {
    uint32_t latest = 1;

    FORCE_INLINE void start_block() { noc_async_read_set_trid(latest = 3 - latest); }
    FORCE_INLINE void await_earlier() { noc_async_read_barrier_with_trid(3 - latest); }
    FORCE_INLINE ~ReadsInTurn() { noc_async_read_set_trid(0); }
};
