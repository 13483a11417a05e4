// INT4. In the lowest bits of 1024, a code adds its value in fp16. In bf16 its flipped bits go into -128, which gives
// code - 143, so that the offset of any zero point is exact too.
/*% include "matmul/formats/integers.cuh" %*/

struct Format : IntegerValues<X == Float::bf16 ? 143 : -1024, 8> {
    template <bool STRIDED> static DEVICE void widen_eight(u32 (&pairs)[4], const u32* words) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 codes = STRIDED ? words[0] >> 4 * i : prmt(words[0], words[0] >> 4, 0x0400 + 0x0101 * i);
            pairs[i] = mask_and_flip(codes, 0x000f000f, X == Float::bf16 ? 0xc30fc30f : 0x64006400);
        }
    }
};
