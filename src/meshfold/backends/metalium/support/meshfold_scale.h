// A product with a number, from the packer's thread. Metalium has one only for the other thread.
#pragma once

#include "api/compute/eltwise_unary/exp.h"

#ifdef TRISC_PACK
namespace ckernel::sfpu {

inline void scale_face(uint32_t factor_bits) {
    const sfpi::vFloat factor = sfpi::as<sfpi::vFloat>(sfpi::vUInt(factor_bits));
#pragma GCC unroll 8
    for (int vector = 0; vector < 8; ++vector) {
        sfpi::dst_reg[0] = sfpi::dst_reg[0] * factor;
        sfpi::dst_reg++;
    }
}

}  // namespace ckernel::sfpu
#endif

ALWI void scale_tile_init_pack() { PACK(SFPU_UNARY_INIT(unused)); }

ALWI void scale_tile_pack(uint32_t tile, uint32_t factor_bits) {
    PACK(SFPU_UNARY_CALL_NO_TEMPLATE_ARGS(DST_SYNC_MODE, DST_ACCUM_MODE, scale_face, tile, VectorMode::RC, factor_bits));
}
