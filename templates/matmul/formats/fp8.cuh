// FP8 values. A value times one of MXFP8's scales is exact in bf16. Other scales multiply partial sums.

struct Format : UnscaledValues {
    static constexpr bool SCALES_VALUES = HAS_SCALES && !{{ plan.matrix.scales_sums }};

    template <bool STRIDED> static DEVICE void widen_eight(u32 (&pairs)[4], const u32* words) {
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = widen_fp8_pair(words[i / 2] >> i % 2 * 16);
    }

    template <bool QUICK> static DEVICE u32 factors(u32 top, u32 bottom) {
        return upper_halves(decode_scale(top), decode_scale(bottom));
    }

    template <bool QUICK> static DEVICE u32 scaled(u32 pair, u32 factor) {
        return SCALES_VALUES ? mul_pairs(pair, factor) : pair;
    }
};
