// The values of both FP4 formats. With its sign at the top and its other bits at the bottom of the exponent, a code
// reads as its value times 2^-126 in bf16, or times 2^-14 in fp16. The multiply by its scale makes up for that.

struct E2m1Values : UnscaledValues {
    template <bool STRIDED> static DEVICE void widen_eight(u32 (&pairs)[4], const u32* words) {
        constexpr u32 BF16_BITS = 0x81c081c0;
        const u32 word = words[0];
        if constexpr (STRIDED) {
            // Each of these words has one pair in place, and another four bits below. That takes 11 instructions, and
            // pairs of neighbours take 15.
            static_assert(!STRIDED || X == Float::bf16);
            constexpr u32 MAGNITUDES = 0x01dc01dc;
            const u32 twos[2] = {select_bits(MAGNITUDES, word << 2, word << 8),
                                 select_bits(MAGNITUDES, word >> 6, word)};
#pragma unroll
            for (int i = 0; i < 4; ++i) pairs[i] = twos[i / 2] << (i % 2 ? 0 : 4) & BF16_BITS;
        } else {
            const u32 even = word & 0x0f0f0f0f, odd = word >> 4 & 0x0f0f0f0f;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const u32 codes = prmt_or_sign(even, odd, 0x8480 + 0x0101 * i);  // one in each half, and zeros above
                if constexpr (X == Float::bf16) pairs[i] = codes * 0x1040 & BF16_BITS;
                else pairs[i] = (codes << 12 & 0x80008000) | (codes << 9 & 0x0e000e00);
            }
        }
    }
};
