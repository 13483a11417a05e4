// The stream kernel's tokens where they come in 16 bits. Each warp quantises its own K blocks, to the same values and
// scales as the quantiser's kernel gives, which saves a launch.

constexpr Float UNQUANTISED = Float::{{ plan.gemm.quantises }};
static_assert(STAGES == 1);

// Where a lane's tokens start. Those past the end repeat the last one, and their sums are dropped.
struct TokenRows {
    const u8* values[TOKEN_TILES];

    DEVICE void point_at(const Gemm& p, int group, int first, int last) {
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j)
            values[j] = p.a + p.a_strides.offset(group, min(first + 8 * j + quad(), last));
    }
};

// The correctly rounded quotient for these operands, in three instructions where a division would take a branch.
DEVICE float divide(float x, float divisor, float reciprocal) {
    const float estimate = x * reciprocal;
    return fmaf(fmaf(-estimate, divisor, x), reciprocal, estimate);
}

// One K block of them in registers.
struct Tokens {
    Words<4> unquantised[TOKEN_TILES][4];
    u32 words[TOKEN_TILES][8];
    float scales[TOKEN_TILES][2];

    // A lane takes the same elements as of the weights: runs of 4 RUN_WORDS, here in pieces of eight.
    DEVICE void fetch_values(const TokenRows& rows, int block) {
        constexpr int RUN_PIECES = RUN_WORDS / 2;
#pragma unroll
        for (int at = 0; at < 4 * TOKEN_TILES; ++at) {
            const int j = at / 4, i = at % 4;
            const u32 piece = 16 * block + (i / RUN_PIECES * 4 + in_quad()) * RUN_PIECES + i % RUN_PIECES;
            const auto* from = reinterpret_cast<const Words<4>*>(rows.values[j]) + piece;
            unquantised[j][i] = K % 128 == 0 || piece < K / 8 ? load(from) : Words<4>{};
        }
    }

    DEVICE void fetch_scales(const Gemm&, const TokenRows&, int) {}

    // The tokens come a trip before their weights, so that they are quantised while those are on their way.
    DEVICE void prepare(const TokenRows& rows, int next_block) {
        keep_order();
        quantise();
        if (K_BLOCKS > SPLIT * WARPS_K) fetch_values(rows, next_block);
        keep_order();
    }

    DEVICE void quantise() {
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) {
            // Compared as integers, so that a NaN wins and shows in the scale.
            u32 pair = 0;
#pragma unroll
            for (int w = 0; w < 16; ++w) pair = max_u16x2(pair, unquantised[j][w / 4].w[w % 4] & 0x7fff7fff);
            pair = max_u16x2(pair, shuffle_xor(pair, 1));
            pair = max_u16x2(pair, shuffle_xor(pair, 2));
            const u32 largest = max(as_bits(widen<UNQUANTISED>(max(pair >> 16, pair & 0xffff))), as_bits(1e-4f));
            const float own_scale = divide(as_float(largest), 448.0f, 1.0f / 448.0f);
            const float reciprocal = rcp_approx(own_scale);

            const auto cast_pair = [&](u32 both) {
                return u32(cvt_e4m3x2(divide(widen<UNQUANTISED>(both), own_scale, reciprocal),
                                      divide(widen<UNQUANTISED>(both >> 16), own_scale, reciprocal)));
            };
#pragma unroll
            for (int w = 0; w < 8; ++w) {
                const Words<4>& piece = unquantised[j][w / 2];
                words[j][w] = cast_pair(piece.w[w % 2 * 2]) | cast_pair(piece.w[w % 2 * 2 + 1]) << 16;
            }
            // A lane's sums belong to other tokens than the one that it loaded.
#pragma unroll
            for (int parity = 0; parity < 2; ++parity)
                scales[j][parity] = as_float(shuffle(as_bits(own_scale), 4 * (2 * in_quad() + parity)));
        }
    }

    DEVICE float scale(int j, int parity, int, int) const { return scales[j][parity]; }
};
