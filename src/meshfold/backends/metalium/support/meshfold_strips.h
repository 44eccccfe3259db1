// Transfers between tiles that are half a tile out of step, as when a window slides over images that lie 16 to a pixel.
#pragma once
#include "meshfold_runs.h"

namespace meshfold {

// Strips of FACE rows and `count` lanes, which follow each other in a slot that is ACROSS tiles wide. They are PITCH
// elements apart in a matrix of COLUMNS. Each moves in pieces of PIECE lanes, which are one face or two.
template <typename Tensor, uint32_t COLUMNS, int32_t PITCH, uint32_t ACROSS, int32_t PIECE>
class Strips {
    using Element = typename Tensor::Element;
    static constexpr uint32_t TILE_BYTES = tile_bytes<Element>();
    static constexpr bool MAY_JOIN = PIECE == EDGE && PITCH == FACE * COLUMNS;

public:
    Strips(const Tensor& tensor, Staging& staging) : pieces(staging, tensor.alignment), tensor(tensor) {}

    __attribute__((noinline)) void read(InSlot to, int32_t strips, int32_t count, int32_t offset) {
        each_piece(to, strips, count, offset, [&](uint64_t far, uint32_t near, uint32_t size) {
            if (size < tensor.alignment) {  // Only exponents are so few.
                pieces.read(far, 1, near, size);
            } else {
                noc_async_read<TILE_BYTES>(far, near, size);
            }
        });
    }

    __attribute__((noinline)) void write(InSlot from, int32_t strips, int32_t count, int32_t offset) const {
        each_piece(from, strips, count, offset, [](uint64_t far, uint32_t near, uint32_t size) { noc_async_write<TILE_BYTES>(near, far, size); });
    }

    __attribute__((noinline)) void fill(InSlot to, int32_t strips, int32_t count, Staging& staging) const {
        for (; strips > 0; --strips, go_down(to)) {
            for (int32_t lane = to.lane; lane < to.lane + count; lane += PIECE) {
                const uint32_t tile = to.start + uint32_t(lane) / EDGE * TILE_BYTES;
                each_part(0, row_in_tile(to.row) + column_in_tile(lane), [&](uint32_t, uint32_t near, uint32_t size) {
                    staging.start_filling(tile + near, size);
                });
            }
        }
    }

    Pieces<U8Type, U8Type> pieces;

private:
    static void go_down(InSlot& at) {
        if (at.row & FACE) at.start += ACROSS * TILE_BYTES;
        at.row += FACE;
    }

    // For a piece that starts at these lanes of two tiles: the bytes at which each contiguous part starts, and its size.
    template <typename Use>
    FORCE_INLINE static void each_part(uint32_t far, uint32_t near, Use use) {
        constexpr uint32_t LANES = FACE * PIECE;
        if constexpr (IS_BLOCK_FLOAT<Element>) {
            use(far / FACE, near / FACE, LANES / FACE);
            use(Element::EXPONENTS + far * Element::BITS / 8, Element::EXPONENTS + near * Element::BITS / 8, LANES * Element::BITS / 8);
        } else {
            constexpr uint32_t BYTES = sizeof(typename Element::Bits);
            use(far * BYTES, near * BYTES, LANES * BYTES);
        }
    }

    template <typename Move>
    FORCE_INLINE void each_piece(InSlot near, int32_t strips, int32_t count, uint32_t offset, Move move) const {
        while (strips > 0) {
            const uint32_t row = offset / COLUMNS, first_column = offset - row * COLUMNS;
            const uint32_t first_page = row / EDGE * ((COLUMNS + EDGE - 1) / EDGE);
            const bool is_whole = MAY_JOIN && strips > 1 && !((row | near.row) & FACE);
            for (int32_t done = 0; done < count; done += PIECE) {
                const uint32_t column = first_column + done, lane = near.lane + done;
                const uint64_t page = tensor.pages.get_noc_addr(first_page + column / EDGE);
                const uint32_t tile = near.start + lane / EDGE * TILE_BYTES;
                if (is_whole) {
                    move(page, tile, TILE_BYTES);
                    continue;
                }
                each_part(row_in_tile(row) + column_in_tile(column), row_in_tile(near.row) + column_in_tile(lane),
                          [&](uint32_t from, uint32_t to, uint32_t size) { move(page + from, tile + to, size); });
            }
            for (int32_t each = 0; each <= is_whole; ++each) {  // A whole tile is two strips.
                --strips;
                offset += PITCH;
                go_down(near);
            }
        }
    }

    const Tensor& tensor;
};

template <uint32_t COLUMNS, int32_t PITCH, uint32_t ACROSS, int32_t PIECE, typename Tensor>
auto strips_of(const Tensor& tensor, Staging& staging) { return Strips<Tensor, COLUMNS, PITCH, ACROSS, PIECE>(tensor, staging); }

}  // namespace meshfold
