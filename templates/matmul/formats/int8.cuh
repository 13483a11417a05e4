// INT8.
/*% include "matmul/formats/integers.cuh" %*/

struct Format : IntegerValues<X == Float::bf16 ? 128 : -1024, 128> {
    template <bool STRIDED> static DEVICE void widen_eight(u32 (&pairs)[4], const u32* words) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 codes = prmt(words[i / 2], 0x64, i % 2 ? 0x4342 : 0x4140);  // in fp16, 1024 and each code
            // bf16 has room for seven bits in 128. The eighth chooses between adding -256 and -128.
            pairs[i] = X == Float::f16 ? codes
                                       : add_bf16x2(mask_and_flip(codes, 0x007f007f, 0x43004300),
                                                    mask_and_flip(codes, 0x00800080, 0xc380c380));
        }
    }
};
