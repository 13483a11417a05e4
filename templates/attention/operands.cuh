// Queries, keys and values as the MMAs take them. Keys and dimensions take the MMA's rows and heads its columns, so
// that few heads waste nothing.
//
// A key is made of slices of 64 dimensions, each either bf16 or FP8. An FP8 slice has one scale, or in V4.1's layout
// one for each half. FP8 values are widened exactly, and no scale is ever rounded into them.

constexpr int SLICE = 64, HEAD_TILES = HEADS / 8;
constexpr int FP8_SLICES = LAYOUT == Layout::bf16 ? 0 : LAYOUT == Layout::v4 ? 7 : 8;
constexpr bool SCALES_BY_32 = LAYOUT == Layout::v41;
// Dimensions past the value's are a tail of bf16.
constexpr bool HAS_TAIL = DIM > VALUE_DIM;
constexpr int TAIL_START = KEY_BYTES - 2 * (DIM - VALUE_DIM);

DEVICE const u8* slice_of(const u8* key, int slice) { return key + slice * SLICE * (LAYOUT == Layout::bf16 ? 2 : 1); }

// UE8M0's smallest value, 2^-127, is subnormal in float32.
DEVICE float from_ue8m0(u32 code) { return as_float(max(code << 23, 1u << 22)); }

// Of an FP8 slice.
DEVICE float scale_of(const u8* key, u32 slice) {
    if constexpr (LAYOUT == Layout::v32) return reinterpret_cast<const float*>(key + VALUE_DIM)[slice / 2];
    return from_ue8m0(key[KEY_BYTES + slice]);
}

// Of one of the four groups of 32 dimensions in a quarter of the key.
DEVICE float scale_of_group(const u8* key, int quarter, int group) {
    return from_ue8m0(reinterpret_cast<const u32*>(key + VALUE_DIM)[quarter] >> 8 * group & 255);
}

// In the scores' fragment, a quad's two rows are keys 2 key_pair() and the next. The order avoids bank conflicts.
DEVICE int key_pair() { return (quad() & 4) | (quad() & 1) << 1 | (quad() >> 1 & 1); }

// A slice of this key and the next, as four steps of a dot product: float16 from FP8, or else bf16.
DEVICE void load_keys(u32 (&a)[4][4], const u8* key, int slice, bool is_fp8) {
    const auto* upper = reinterpret_cast<const Words<4>*>(slice_of(key, slice)) + in_quad();
    const auto* lower = upper + ROW_BYTES / 16;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        const int chunk = is_fp8 ? 0 : step / 2 * 4, w = step % 2 * 2;
        const Words<4> x = upper[chunk], y = lower[chunk];
        const Words<2> from_x = is_fp8 ? cvt_f16x4_from_e4m3x4(x.w[step]) : Words<2>{x.w[w], x.w[w + 1]};
        const Words<2> from_y = is_fp8 ? cvt_f16x4_from_e4m3x4(y.w[step]) : Words<2>{y.w[w], y.w[w + 1]};
        a[step][0] = from_x.w[0], a[step][1] = from_y.w[0], a[step][2] = from_x.w[1], a[step][3] = from_y.w[1];
    }
}

// The same for a group of 32 FP8 dimensions, which is two steps.
DEVICE void load_group(u32 (&a)[2][4], const u8* key, int group) {
    const auto* upper = reinterpret_cast<const Words<2>*>(key) + 4 * group + in_quad();
    const Words<2> x = upper[0], y = upper[ROW_BYTES / 8];
#pragma unroll
    for (int step = 0; step < 2; ++step) {
        const Words<2> from_x = cvt_f16x4_from_e4m3x4(x.w[step]), from_y = cvt_f16x4_from_e4m3x4(y.w[step]);
        a[step][0] = from_x.w[0], a[step][1] = from_y.w[0], a[step][2] = from_x.w[1], a[step][3] = from_y.w[1];
    }
}

// The same for a quarter of the tail, which is one step.
DEVICE void load_tail(u32 (&a)[4], const u8* key, int quarter) {
    const auto* tail = reinterpret_cast<const Words<2>*>(key + TAIL_START) + 4 * quarter + in_quad();
    const Words<2> x = tail[0], y = tail[ROW_BYTES / 8];
    a[0] = x.w[0], a[1] = y.w[0], a[2] = x.w[1], a[3] = y.w[1];
}

// Transposed in pairs, a register of FP8 has two dimensions of two keys. The dimensions become the quad's two rows.
// `early` has those of the first eight keys, and `late` of the next. A NaN has already spoilt its key's score.
DEVICE void widen_values(u32 (&a)[4], u32 early, u32 late) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const u32 with_signs = prmt_or_sign(i < 2 ? early : late, 0, i % 2 ? 0xb391 : 0xa280);
        a[i] = mul_bf16x2(with_signs << 4 & 0x87f087f0, 0x7b807b80);  // 2^120: the exponents' biases differ by that
    }
}

// A warp's quarter of its block's queries: two slices, and a quarter of the tail. A lane has the dimensions that
// load_keys() or load_group() gives it, since any order serves a dot product.
struct Queries {
    int quarter;
    u32 slices[HEAD_TILES][2][8], tails[HEAD_TILES][2];

    DEVICE bool is_fp8(int half) const {
        return FP8_SLICES == 8 || (LAYOUT == Layout::v4 && (!half || quarter < 3));
    }

    DEVICE void load_tile(int tile, const u8* head, const u8* tail) {
        const auto* chunks = reinterpret_cast<const Words<4>*>(head);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int half = i / 2;
            const int chunk = is_fp8(half) && !SCALES_BY_32 ? 2 * in_quad() + i % 2 : in_quad() + 4 * (i % 2);
            const Words<4> words = load(chunks + 8 * (2 * quarter + half) + chunk);
#pragma unroll
            for (int w = 0; w < 4; ++w) slices[tile][half][i % 2 * 4 + w] = words.w[w];
        }
        if constexpr (HAS_TAIL) {
            const Words<2> words = load(reinterpret_cast<const Words<2>*>(tail) + 4 * quarter + in_quad());
            tails[tile][0] = words.w[0], tails[tile][1] = words.w[1];
        }
    }

    // The largest in this quarter of the quad's head.
    DEVICE u32 largest_exponent(int tile) const {
        constexpr u32 EXPONENTS = 0x7f807f80;
        u32 pair = HAS_TAIL ? max_u16x2(tails[tile][0] & EXPONENTS, tails[tile][1] & EXPONENTS) : 0;
#pragma unroll
        for (int w = 0; w < 16; ++w) pair = max_u16x2(pair, slices[tile][w / 8][w % 8] & EXPONENTS);
        u32 exponent = max(pair >> 23, pair >> 7 & 255);
        exponent = max(exponent, shuffle_xor(exponent, 1));
        return clamp(max(exponent, shuffle_xor(exponent, 2)), 64, 254);
    }

    // FP8 widens to float16 in one instruction, so the query goes there too, times the power of two that takes
    // `exponent` to just under 2^15. Returns the factor that undoes this.
    DEVICE float fit(int tile, u32 exponent) {
        const u32 factor = (268 - exponent) * 0x00800080;
#pragma unroll
        for (int w = 0; w < 16; ++w) {
            u32& word = slices[tile][w / 8][w % 8];
            word = mul_bf16x2(word, factor);
            if (is_fp8(w / 8)) word = cvt_f16x2(as_float(word << 16), as_float(word & 0xffff0000));
        }
        if constexpr (HAS_TAIL)
            for (u32& word : tails[tile]) word = mul_bf16x2(word, factor);
        return as_float((exponent - 14) << 23);
    }
};

// A warp's weighted sums of values: eight pieces of 16 dimensions, for all of its block's heads.
struct Sums {
    float of[8][HEAD_TILES][4];

    DEVICE void rescale(const float (&factors)[HEADS]) {
#pragma unroll
        for (int j = 0; j < HEAD_TILES; ++j) {
            const float pair[2] = {factors[8 * j + 2 * in_quad()], factors[8 * j + 2 * in_quad() + 1]};
#pragma unroll
            for (int e = 0; e < 32; ++e) of[e / 4][j][e % 4] *= pair[e % 2];
        }
    }

    // Calls write(dimension, its sum, the next one's) for COUNT pieces of head 8 tile + 2 in_quad() + odd_head.
    // Piece `first` starts at dimension `start`, and the others follow `step` apart.
    template <int COUNT, class Write>
    DEVICE void for_each_pair(int tile, int odd_head, int first, int start, int step, bool is_fp8, Write write) const {
        if (is_fp8) {
#pragma unroll
            for (int i = 0; i < COUNT; ++i)
                write(start + 2 * quad() + i * step, of[first + i][tile][odd_head], of[first + i][tile][odd_head + 2]);
            return;
        }
        // From bf16 values a quad's rows are 8 dimensions apart, so it trades one with its neighbour.
        const bool odd = quad() % 2;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const float low = of[first + i][tile][odd_head], high = of[first + i][tile][odd_head + 2];
            const float got = shuffle_xor(odd ? low : high, 4);
            write(start + quad() + 7 * odd + i * step, odd ? got : low, odd ? high : got);
        }
    }
};
