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
IN_PLACE(power_binary_tile)
IN_PLACE(binary_max_tile)
IN_PLACE(binary_min_tile)

// The legacy release has no comparison of two registers, and selects only between registers 1 and 2.
#ifdef TRISC_MATH
#define LANES(tile) sfpi::dst_reg[(tile) * 32]
#define CHOOSE(condition, chosen, otherwise, out)                      \
    _llk_math_eltwise_unary_sfpu_params_<false>(                       \
        [=] {                                                          \
            using namespace sfpi;                                      \
            for (int row = 0; row < 8; ++row) {                        \
                vFloat result = otherwise;                             \
                v_if(condition) { result = chosen; }                   \
                v_endif;                                               \
                LANES(out) = result;                                   \
                dst_reg++;                                             \
            }                                                          \
        },                                                             \
        0,                                                             \
        (int)VectorMode::RC)
#else
#define CHOOSE(...)
#endif
#define COMPARISON(name, sign)                                                    \
    ALWI void name##_binary_tile_init() { abs_tile_init(); }                      \
    ALWI void name##_binary_tile(uint32_t left, uint32_t right, uint32_t out) {   \
        CHOOSE(vFloat(LANES(left)) sign vFloat(LANES(right)), 1.0f, 0.0f, out);   \
    }
COMPARISON(lt, <)
COMPARISON(le, <=)
COMPARISON(eq, ==)
COMPARISON(ne, !=)

ALWI void where_tile_init() { abs_tile_init(); }
template <DataFormat>
ALWI void where_tile(uint32_t condition, uint32_t chosen, uint32_t otherwise, uint32_t out) {
    CHOOSE(vFloat(LANES(condition)) != 0.0f, LANES(chosen), LANES(otherwise), out);
}

#define floor_tile floor_tile_float32
#define ceil_tile ceil_tile_float32

// These are approximate by default in the legacy release only.
#define rsqrt_tile_init rsqrt_tile_init<false>
#define rsqrt_tile rsqrt_tile<false>

// The legacy exp is out by up to 9%, which would hide mistakes. This one, good to 0.1% within 25 of 0,
// stands in for the current release's.
#ifdef TRISC_MATH
inline void exp_of_a_face() {
    using namespace sfpi;
    for (int row = 0; row < 8; ++row) {
        vFloat x = dst_reg[0];
        v_if(x < -80.0f) { x = -80.0f; }
        v_endif;
        x = x * (1.0f / 64);
        vFloat power = ((((x * (1.0f / 120) + 1.0f / 24) * x + 1.0f / 6) * x + 0.5f) * x + 1.0f) * x + 1.0f;
        for (int doubling = 0; doubling < 6; ++doubling) power = power * power;
        v_if(x <= -1.25f) { power = 0.0f; }
        v_endif;
        dst_reg[0] = power;
        dst_reg++;
    }
}
#endif

template <bool fast = false>
ALWI void exp_standing_in(uint32_t tile) {
    MATH((_llk_math_eltwise_unary_sfpu_params_<false>(exp_of_a_face, tile, (int)VectorMode::RC)));
}
#define exp_tile exp_standing_in
