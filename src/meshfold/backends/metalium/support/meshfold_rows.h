// Blocks that lie in rows, to and from tiles. Both count a slot's room in tiles, WIDTH of them to 32 rows.
#pragma once
#include "api/compute/pack_untilize.h"
#include "api/compute/tile_move_copy.h"
#include "api/compute/tilize.h"

// The most tiles that DST holds and that divide a row of them.
constexpr uint32_t tiles_at_once(uint32_t width) {
    uint32_t tiles = DST_ACCUM_MODE ? 4 : 8;
    while (width % tiles) --tiles;
    return tiles;
}

template <uint32_t WIDTH>
ALWI void untilize_init(uint32_t tiles, uint32_t rows) {
    copy_init(tiles);
    pack_untilize_dest_init<tiles_at_once(WIDTH), WIDTH>(rows);
}

template <uint32_t WIDTH>
inline void untilize_row_of_tiles(uint32_t tiles, int32_t unpacked, uint32_t rows, int32_t packed) {
    constexpr uint32_t AT_ONCE = tiles_at_once(WIDTH);
    // The packer untilises only to where its pointer is.
    PACK((get_local_cb_interface(rows).fifo_wr_ptr += packed * get_local_cb_interface(rows).fifo_page_size));
    for (uint32_t part = 0; part < WIDTH / AT_ONCE; ++part) {
        tile_regs_acquire();
        for (uint32_t tile = 0; tile < AT_ONCE; ++tile) copy_tile(tiles, unpacked + part * AT_ONCE + tile, tile);
        tile_regs_commit();
        tile_regs_wait();
        pack_untilize_dest<AT_ONCE, WIDTH>(rows, 1, part);
        tile_regs_release();
    }
    PACK((get_local_cb_interface(rows).fifo_wr_ptr -= packed * get_local_cb_interface(rows).fifo_page_size));
}
