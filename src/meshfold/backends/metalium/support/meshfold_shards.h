// Circular buffers that are a tensor's shard.
#pragma once

// Each thread has its own copy of the ring, and the matrix unit's thread has none.
inline void lay_on_shard(uint32_t cb, uint32_t address, uint32_t pages) {
#ifndef TRISC_MATH
    auto& ring = get_local_cb_interface(cb);
    ring.fifo_num_pages = pages;
    ring.fifo_size = pages * ring.fifo_page_size;
    ring.fifo_rd_ptr = ring.fifo_wr_ptr = address >> cb_addr_shift;
    ring.fifo_limit = ring.fifo_rd_ptr + ring.fifo_size;
#endif
}
