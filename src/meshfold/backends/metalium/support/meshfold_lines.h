// Lanes' positions as data, and masks by a straight line, on the vector unit.
#pragma once
#include "api/compute/bcast.h"
#include "api/compute/eltwise_binary_sfpu.h"
#include "api/compute/eltwise_unary/binop_with_scalar.h"
#include "api/compute/eltwise_unary/comp.h"
#include "api/compute/eltwise_unary/fill.h"
#include "api/compute/eltwise_unary/where.h"
#include "api/compute/tile_move_copy.h"
#include "meshfold_compute.h"

// Leaves DOWN * row + ACROSS * column in a register. Both unpackers must be set for `constants`.
template <int32_t DOWN, int32_t ACROSS>
inline void draw_line(uint32_t constants, uint32_t result, uint32_t spare) {
    add_bcast_rows_init(constants, constants);
    add_tiles_bcast_rows(constants, constants, ZEROS_TILE, RAMP_TILE, result);
    add_bcast_cols_init(constants, constants);
    add_tiles_bcast_cols(constants, constants, ZEROS_TILE, RAMP_TILE, spare);
    binop_with_scalar_tile_init();
    if constexpr (ACROSS != 1) mul_unary_tile(result, bits_of(ACROSS));
    if constexpr (DOWN != -1) mul_unary_tile(spare, bits_of(-DOWN));
    sub_binary_tile_init();
    sub_binary_tile(result, spare, result);
}

// That line plus a number, whether it is below one, and whether it equals one. Numbers are the bits of floats.
template <int32_t DOWN, int32_t ACROSS>
inline void line_plus(uint32_t constants, uint32_t result, uint32_t spare, uint32_t number) {
    draw_line<DOWN, ACROSS>(constants, result, spare);
    binop_with_scalar_tile_init();
    add_unary_tile(result, number);
}

template <int32_t DOWN, int32_t ACROSS>
inline void line_below(uint32_t constants, uint32_t result, uint32_t spare, uint32_t number) {
    draw_line<DOWN, ACROSS>(constants, result, spare);
    unary_lt_tile_init();
    unary_lt_tile(result, number);
}

template <int32_t DOWN, int32_t ACROSS>
inline void line_equals(uint32_t constants, uint32_t result, uint32_t spare, uint32_t number) {
    draw_line<DOWN, ACROSS>(constants, result, spare);
    unary_eq_tile_init();
    unary_eq_tile(result, number);
}
