// Tensors in shards over the cores.
#pragma once

// Makes a circular buffer of a core's own shard.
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

// A tensor's pages, which lie in shards of HEIGHT by WIDTH. Each of its matrices is DOWN by ACROSS pages. The shards
// are dealt to COLUMNS by ROWS cores in order, and the deal advances by PITCH from one row of shards to the next.
template <typename Cores, uint32_t COLUMNS, uint32_t ROWS, uint32_t DOWN, uint32_t ACROSS, uint32_t HEIGHT, uint32_t WIDTH,
          uint32_t PITCH, uint32_t PAGE_BYTES>
struct Shards {
    static constexpr bool is_dram = false;
    uint32_t start;

    uint64_t get_noc_addr(uint32_t page) const {
        const uint32_t matrix = page / (DOWN * ACROSS), row = page / ACROSS % DOWN, column = page % ACROSS;
        const uint32_t shard = (matrix * ((DOWN + HEIGHT - 1) / HEIGHT) + row / HEIGHT) * PITCH + column / WIDTH;
        const uint32_t within = (shard / (COLUMNS * ROWS) * HEIGHT + row % HEIGHT) * WIDTH + column % WIDTH;
        return Cores::one(shard % COLUMNS, shard / COLUMNS % ROWS, start + within * PAGE_BYTES);
    }
};
