// NVFP4. A value times its scale is exact in 16 bits. It is widened to 2^-7 of that, which keeps the factor finite.
/*% include "matmul/formats/e2m1.cuh" %*/

struct Format : E2m1Values {
    static constexpr bool SCALES_VALUES = true;
    static constexpr float GAIN = 128;

    template <bool QUICK> static DEVICE u32 factors(u32 top, u32 bottom) {
        constexpr u32 LIFT = X == Float::bf16 ? 0x7b007b00 : 0x58005800;  // pairs of 2^119 and of 2^7
        return mul_pairs(widen_fp8_pair(prmt(top, bottom, 0x40)), LIFT);
    }

    template <bool QUICK> static DEVICE u32 scaled(u32 pair, u32 factor) { return mul_pairs(pair, factor); }
};
