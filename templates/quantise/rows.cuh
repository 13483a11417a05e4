// Quantises a layer's tokens, to FP8 or NVFP4, with a float32 scale for each row or each block of 128 elements. NVFP4
// also has its fine FP8 scale for each 16. A lane takes eight neighbouring elements. The including file sets `form`.

constexpr bool TO_FP4 = {{ form.type == "e2m1" }};
// For an MXFP4 weight, whose words are spread into their even and odd elements, each 32 elements are stored as the 16
// even ones and then the 16 odd ones.
constexpr bool EVENS_FIRST = {{ form.evens_first }};

// As bits, so that a NaN wins and shows in the scale.
DEVICE u32 largest_magnitude(const float (&x)[8]) {
    u32 largest = 0;
#pragma unroll
    for (int e = 0; e < 8; ++e) largest = max(largest, as_bits(x[e]) & 0x7fffffff);
    return largest;
}

template <int LANES> DEVICE u32 largest_among(u32 own) {
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2) own = max(own, shuffle_xor(own, mask));
    return own;
}

// The floors keep every divisor a normal number.
DEVICE float scale_for(u32 largest) {
    return as_float(max(largest, as_bits(TO_FP4 ? 0x1p-100f : 448 * 0x1p-126f))) / (TO_FP4 ? 6.0f * 448.0f : 448.0f);
}

// One step of Newton's method gives what a division would, in three instructions an element.
DEVICE void divide(float (&x)[8], float divisor) {
    const float reciprocal = 1.0f / divisor;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
        const float guess = x[e] * reciprocal;
        x[e] = fmaf(fmaf(-guess, divisor, x[e]), reciprocal, guess);
    }
}

// The nearest e2m1 value, ties to even. Its steps are 0.5 up to 2, 1 up to 4 and then 2.
DEVICE u32 encode_e2m1(float x) {
    const float size = as_float(as_bits(x) & 0x7fffffff);
    const u32 code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) +
                     (size >= 3.5f) + (size > 5.0f);
    return code | (x < -0.25f) << 3;
}

DEVICE u32 encode_e4m3(float a, float b, float c, float d) { return cvt_e4m3x2(a, b) | u32(cvt_e4m3x2(c, d)) << 16; }

// Contiguous rows, each padded with zeros to `k` elements, a multiple of 128. The whole warp calls the methods.
struct QuantisedRows {
    u8 *values, *fine_scales;
    float* scales;
    int k;

    DEVICE void write_values(int row, int column, float (&x)[8], float scale, bool is_live) const {
        const i64 at = i64(row) * k + column;
        if constexpr (TO_FP4) {
            const float wanted = as_float(largest_among<2>(largest_magnitude(x))) / 6.0f / scale;
            const u16 fine = cvt_e4m3x2(wanted < 0x1p-9f ? 0x1p-9f : wanted, 0.0f);
            divide(x, widen<Float::f16>(cvt_f16x2_from_e4m3x2(fine)) * scale);
            u32 codes = 0;
#pragma unroll
            for (int e = 0; e < 8; ++e) codes |= encode_e2m1(x[e]) << 4 * e;
            if (is_live) store(reinterpret_cast<u32*>(values + at / 2), codes);
            if (is_live && column % 16 == 0) store(fine_scales + at / 16, u8(fine));
        } else {
            divide(x, scale);
            if (!is_live) return;
            if constexpr (EVENS_FIRST) {
                u32* to = reinterpret_cast<u32*>(values + at - column % 32) + column % 32 / 8;
                store(to, encode_e4m3(x[0], x[2], x[4], x[6])), store(to + 4, encode_e4m3(x[1], x[3], x[5], x[7]));
            } else {
                store(reinterpret_cast<Words<2>*>(values + at),
                      Words<2>{encode_e4m3(x[0], x[1], x[2], x[3]), encode_e4m3(x[4], x[5], x[6], x[7])});
            }
        }
    }

    // Each half of the warp has one block, which gets a scale of its own.
    DEVICE void write_block(int row, int column, float (&x)[8], bool is_live) const {
        const float scale = scale_for(largest_among<16>(largest_magnitude(x)));
        if (is_live && column % 128 == 0) store(scales + (i64(row) * k + column) / 128, scale);
        write_values(row, column, x, scale, is_live);
    }
};
