// fp16 values. Only the second half of an expert layer has bf16 tokens, and rounds them to that type.

struct Format : UnscaledValues {
    template <bool STRIDED> static DEVICE void widen_eight(u32 (&pairs)[4], const u32* words) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            pairs[i] = X == Float::f16 ? words[i]
                                       : cvt_bf16x2(widen<Float::f16>(words[i]), widen<Float::f16>(words[i] >> 16));
    }
};
