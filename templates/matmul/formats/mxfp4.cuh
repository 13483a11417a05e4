// MXFP4. A value times a UE8M0 scale is exact in bf16. Other scales, and any scale with fp16, multiply partial sums.
/*% include "matmul/formats/e2m1.cuh" %*/

struct Format : E2m1Values {
    static constexpr bool SCALES_VALUES = UE8M0 && X == Float::bf16, HAS_QUICK = SCALES_VALUES;

    // The scales of real weights are under 2. One factor then serves for both the scale and the 2^126, where a larger
    // scale would overflow it.
    static DEVICE bool is_quick(u32 all_bits) { return (all_bits & 0x80808080) == 0; }

    template <bool QUICK> static DEVICE u32 factors(u32 top, u32 bottom) {
        if constexpr (QUICK) return ((top + 126) << 7) + ((bottom + 126) << 23);
        else return upper_halves(decode_scale(top), decode_scale(bottom));
    }

    template <bool QUICK> static DEVICE u32 scaled(u32 pair, u32 factor) {
        if (!QUICK) pair = mul_pairs(pair, X == Float::bf16 ? 0x7e807e80 : 0x74007400);  // 2^126, 2^14
        return SCALES_VALUES ? mul_pairs(pair, factor) : pair;
    }
};
