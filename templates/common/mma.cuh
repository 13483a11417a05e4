// FP8 and FP4 products on any target: SM12x's block-scaled instructions, or their twins.

constexpr bool BLOCK_SCALED = {{ target.block_scaled }};
constexpr u32 UNIT_SCALES = 0x7f7f7f7f;

DEVICE float decode_ue8m0(u32 byte) {
    const float power = as_float(max(byte << 23, 1u << 22));  // byte 0 is 2^-127, a subnormal
    return fmaf(power, 0.0f, power);                          // byte 255 came out infinite, and means NaN
}

// The even and the odd elements of eight packed e2m1 values, each in bits 5..2 of a byte.
DEVICE u32 even_fp4(u32 packed) { return packed << 2 & 0x3c3c3c3c; }
DEVICE u32 odd_fp4(u32 packed) { return packed >> 2 & 0x3c3c3c3c; }

// The same split of eight FP8 values, for the operand that meets them.
DEVICE u32 even_fp8(u32 first, u32 second) { return prmt(first, second, 0x6420); }
DEVICE u32 odd_fp8(u32 first, u32 second) { return prmt(first, second, 0x7531); }

// With its sign moved to bit 7, a spread e2m1 value reads as the e4m3 value 64 times smaller.
template <bool FP4> DEVICE u32 as_e4m3(u32 w) { return FP4 ? (w & 0x1c1c1c1c) | (w << 2 & 0x80808080) : w; }

template <bool A_FP4, bool B_FP4> DEVICE void mma_as_e4m3(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    const u32 a8[4] = {as_e4m3<A_FP4>(a[0]), as_e4m3<A_FP4>(a[1]), as_e4m3<A_FP4>(a[2]), as_e4m3<A_FP4>(a[3])};
    const u32 b8[2] = {as_e4m3<B_FP4>(b[0]), as_e4m3<B_FP4>(b[1])};
    mma_e4m3(d, a8, b8);
}

// The twin of mma_mxf8f6f4. A lane does not hold the scales of its own outputs, so it fetches them.
template <bool A_FP4, bool B_FP4, int BYTE_A, int BYTE_B>
DEVICE void twin_mxf8f6f4(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 sfa, u32 sfb) {
    constexpr float GAIN = (A_FP4 ? 64 : 1) * (B_FP4 ? 64 : 1);
    const u32 own_a = as_bits(decode_ue8m0(sfa >> 8 * BYTE_A & 0xff));
    const u32 own_b = as_bits(decode_ue8m0(sfb >> 8 * BYTE_B & 0xff));
    float row[2], column[2], product[4] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        row[i] = as_float(shuffle(own_a, 4 * quad() + i));
        column[i] = as_float(shuffle(own_b, 8 * in_quad() + 4 * i));
    }
    mma_as_e4m3<A_FP4, B_FP4>(product, a, b);
#pragma unroll
    for (int e = 0; e < 4; ++e) d[e] = fmaf(product[e] * GAIN, row[e / 2] * column[e % 2], d[e]);
}

// The twin of mma_mxf4: each scale's 32 elements are one spread product.
DEVICE void twin_mxf4(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 sfa, u32 sfb) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const u32 top = a[2 * half], bottom = a[2 * half + 1];
        const u32 a8[4] = {even_fp4(top), even_fp4(bottom), odd_fp4(top), odd_fp4(bottom)};
        const u32 b8[2] = {even_fp4(b[half]), odd_fp4(b[half])};
        twin_mxf8f6f4<true, true, 0, 0>(d, a8, b8, sfa >> 8 * half, sfb >> 8 * half);
    }
}

// Eight packed e2m1 values times the FP8 scale in the low byte of `scale`, as fp16, which holds each product exactly.
DEVICE Words<4> scaled_as_f16(u32 packed, u32 scale) {
    constexpr u32 SIXTY_FOURS = 0x54005400;
    const u32 factors = mul_f16x2(cvt_f16x2_from_e4m3x2(u16((scale & 0xff) * 0x0101)), SIXTY_FOURS);
    const Words<2> even = cvt_f16x4_from_e4m3x4(as_e4m3<true>(even_fp4(packed)));
    const Words<2> odd = cvt_f16x4_from_e4m3x4(as_e4m3<true>(odd_fp4(packed)));
    return {mul_f16x2(even.w[0], factors), mul_f16x2(even.w[1], factors), mul_f16x2(odd.w[0], factors),
            mul_f16x2(odd.w[1], factors)};
}

// The twin of mma_nvf4. Each register's eight values share a scale, so the scales go into the operands.
DEVICE void twin_nvf4(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 sfa, u32 sfb) {
    const u32 top_scales = shuffle(sfa, 4 * quad()), bottom_scales = shuffle(sfa, 4 * quad() + 1);
    const u32 column_scales = shuffle(sfb, 4 * quad());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int shift = 16 * half + in_quad() / 2 * 8;
        const Words<4> top = scaled_as_f16(a[2 * half], top_scales >> shift);
        const Words<4> bottom = scaled_as_f16(a[2 * half + 1], bottom_scales >> shift);
        const Words<4> column = scaled_as_f16(b[half], column_scales >> shift);
#pragma unroll
        for (int w = 0; w < 4; w += 2) {
            const u32 a16[4] = {top.w[w], bottom.w[w], top.w[w + 1], bottom.w[w + 1]};
            const u32 b16[2] = {column.w[w], column.w[w + 1]};
            mma_f16(d, a16, b16);
        }
    }
}

template <bool A_FP4, bool B_FP4, int BYTE_A, int BYTE_B>
DEVICE void mma_scaled(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 sfa, u32 sfb) {
    if constexpr (BLOCK_SCALED) mma_mxf8f6f4<A_FP4, B_FP4, BYTE_A, BYTE_B>(d, a, b, sfa, sfb);
    else twin_mxf8f6f4<A_FP4, B_FP4, BYTE_A, BYTE_B>(d, a, b, sfa, sfb);
}

DEVICE void mma_scaled_fp4(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 sfa, u32 sfb) {
    if constexpr (BLOCK_SCALED) mma_mxf4(d, a, b, sfa, sfb);
    else twin_mxf4(d, a, b, sfa, sfb);
}

// The instruction has no sign for a scale. Of these four, a negative one becomes NaN, so that it cannot pass unnoticed.
DEVICE u32 unsigned_or_nan(u32 word) { return (word | prmt_or_sign(word, 0, 0xba98)) & 0x7f7f7f7f; }

DEVICE void mma_scaled_nvfp4(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 sfa, u32 sfb) {
    if constexpr (BLOCK_SCALED) mma_nvf4(d, a, b, sfa, sfb);
    else twin_nvf4(d, a, b, sfa, sfb);
}

// An unscaled product, still in the block-scaled form: GeForce cards run the plain one at half the rate.
// With an FP4 operand the caller multiplies its finished sum by FP4_GAIN.
constexpr float FP4_GAIN = BLOCK_SCALED ? 1 : 64;

template <bool A_FP4, bool B_FP4> DEVICE void mma_unscaled(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    if constexpr (BLOCK_SCALED) mma_mxf8f6f4<A_FP4, B_FP4, 0, 0>(d, a, b, UNIT_SCALES, UNIT_SCALES);
    else mma_as_e4m3<A_FP4, B_FP4>(d, a, b);
}
