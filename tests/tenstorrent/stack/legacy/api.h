// The compute API of ttnn 0.81, as far as meshfold emits it, in terms of that of ttnn 0.62.
#pragma once
#define REDUCE_OP PoolType::SUM
#define REDUCE_DIM ReduceDim::REDUCE_ROW
#include "compute_kernel_api.h"
#include "compute_kernel_api/bcast.h"
#include "compute_kernel_api/binary_max_min.h"
#include "compute_kernel_api/compute_kernel_hw_startup.h"
#include "compute_kernel_api/eltwise_binary.h"
#include "compute_kernel_api/eltwise_binary_sfpu.h"
#include "compute_kernel_api/eltwise_unary/binop_with_scalar.h"
#include "compute_kernel_api/eltwise_unary/comp.h"
#include "compute_kernel_api/eltwise_unary/erf_erfc.h"
#include "compute_kernel_api/eltwise_unary/exp.h"
#include "compute_kernel_api/eltwise_unary/fill.h"
#include "compute_kernel_api/eltwise_unary/negative.h"
#include "compute_kernel_api/eltwise_unary/recip.h"
#include "compute_kernel_api/eltwise_unary/relu.h"
#include "compute_kernel_api/eltwise_unary/rounding.h"
#include "compute_kernel_api/eltwise_unary/sqrt.h"
#include "compute_kernel_api/eltwise_unary/trigonometry.h"
#include "compute_kernel_api/matmul.h"
#include "compute_kernel_api/reduce.h"
#include "compute_kernel_api/tile_move_copy.h"
#include "compute_kernel_api/transpose_wh.h"

void kernel_main();
namespace NAMESPACE {
void MAIN { kernel_main(); }
}

enum class SrcOrder { Regular, Reverse };

template <SrcOrder order>
ALWI void compute_kernel_hw_startup(uint32_t first, uint32_t second, uint32_t out) {
    static_assert(order == SrcOrder::Reverse);
    mm_init(first, second, out);
}

#define matmul_block_init mm_block_init_short
#define copy_init copy_tile_to_dst_init_short
#define transpose_init transpose_wh_init_short
#define transpose_tile transpose_wh_tile
#define add_init add_tiles_init
#define sub_init sub_tiles_init
#define mul_init mul_tiles_init

template <EltwiseBinaryType operation, BroadcastType broadcast>
ALWI void broadcast_init(uint32_t whole, uint32_t repeated) {
    MATH((llk_math_eltwise_binary_init<operation, broadcast, operation == ELWMUL ? MATH_FIDELITY : 0>()));
    UNPACK((llk_unpack_AB_init<broadcast>(whole, repeated)));
}
#define add_bcast_rows_init broadcast_init<ELWADD, BroadcastType::ROW>
#define add_bcast_cols_init broadcast_init<ELWADD, BroadcastType::COL>
#define add_bcast_scalar_init broadcast_init<ELWADD, BroadcastType::SCALAR>
#define sub_bcast_rows_init broadcast_init<ELWSUB, BroadcastType::ROW>
#define sub_bcast_cols_init broadcast_init<ELWSUB, BroadcastType::COL>
#define sub_bcast_scalar_init broadcast_init<ELWSUB, BroadcastType::SCALAR>
#define mul_bcast_rows_init broadcast_init<ELWMUL, BroadcastType::ROW>
#define mul_bcast_cols_init broadcast_init<ELWMUL, BroadcastType::COL>
#define mul_bcast_scalar_init broadcast_init<ELWMUL, BroadcastType::SCALAR>
#define sub_tiles_bcast_rows sub_tiles_bcast<BroadcastType::ROW>

// The current release swaps the operands of a row sum, and its caller sets their formats to suit.
static uint32_t swapped_values, swapped_scaler;

template <PoolType type, ReduceDim dimension>
ALWI void reduce_unswapped_init(uint32_t values, uint32_t scaler, uint32_t out) {
    if constexpr (type == PoolType::SUM && dimension == ReduceDim::REDUCE_ROW) {
        reconfig_data_format(swapped_values = values, swapped_scaler = scaler);
    }
    reduce_init<type, dimension>(values, scaler, out);
}

ALWI void reduce_unswapped_uninit() {
    reduce_uninit();
    if (swapped_values != swapped_scaler) reconfig_data_format(swapped_scaler, swapped_values);
    swapped_values = swapped_scaler;
}
#define reduce_init reduce_unswapped_init
#define reduce_uninit reduce_unswapped_uninit

// The legacy functions of two registers leave their result in the first, which is where meshfold asks for it.
#define IN_PLACE(name) \
    ALWI void name(uint32_t left, uint32_t right, uint32_t) { ckernel::name(left, right); }
IN_PLACE(add_binary_tile)
IN_PLACE(sub_binary_tile)
IN_PLACE(rsub_binary_tile)
IN_PLACE(mul_binary_tile)
IN_PLACE(div_binary_tile)
IN_PLACE(binary_max_tile)
IN_PLACE(binary_min_tile)

#define floor_tile floor_tile_float32
#define ceil_tile ceil_tile_float32

// These are approximate by default in the legacy release only.
#define rsqrt_tile_init rsqrt_tile_init<false>
#define rsqrt_tile rsqrt_tile<false>

#include "stand_ins.h"
