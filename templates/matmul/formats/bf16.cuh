// bf16 values, which need no widening.

struct Format : UnscaledValues {
    template <bool STRIDED> static DEVICE void widen_eight(u32 (&pairs)[4], const u32* words) {
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = words[i];
    }
};
