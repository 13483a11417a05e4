// The stream kernel's tokens where they come as the MMA takes them: FP8 with their scales, or bf16.

// Where a lane's tokens start. Those past the end repeat the last one, and their sums are dropped.
struct TokenRows {
    const u8 *values[TOKEN_TILES], *scales[2 * TOKEN_TILES];

    DEVICE void point_at(const Gemm& p, int group, int first, int last) {
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j)
            values[j] = p.a + p.a_strides.offset(group, min(first + 8 * j + quad(), last));
#pragma unroll
        for (int j = 0; j < 2 * TOKEN_TILES; ++j) {
            const int row = min(first + j / 2 * 8 + 2 * in_quad() + j % 2, last);
            scales[j] = ScalesA::find_row(p.sfa, p.sfa_strides, group, row);
        }
    }
};

// One K block of them in registers.
struct Tokens {
    u32 words[TOKEN_TILES][8];
    ScalesA scales[2 * TOKEN_TILES];

    DEVICE void fetch_values(const TokenRows& rows, int block) {
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) fetch_row<RUN_WORDS, A_ROW_BYTES, false>(words[j], rows.values[j], block);
    }

    DEVICE void fetch_scales(const Gemm& p, const TokenRows& rows, int block) {
#pragma unroll
        for (int j = 0; j < 2 * TOKEN_TILES; ++j) scales[j].fetch(rows.scales[j], p.sfa_strides, block);
    }

    DEVICE void prepare(const TokenRows&, int) {}
    DEVICE float scale(int j, int parity, int block, int step) const {
        return scales[2 * j + parity].value(block, step);
    }
};
