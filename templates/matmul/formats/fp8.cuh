// FP8 values. Their scales multiply partial sums, since the product of the two is not exact in 16 bits.

struct Format : UnscaledValues {
    template <bool STRIDED> static DEVICE void widen_eight(u32 (&pairs)[4], const u32* words) {
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = widen_fp8_pair(words[i / 2] >> i % 2 * 16);
    }
};
