// What both kernels for the second half of an expert layer on a few tokens have.

static_assert(TOKEN_TILES == 1 && N % (16 * TILES) == 0);

struct Params {
    Weight weight;
    Routing routing;
    const u8* hidden;  // [slots, K]
    u8* out;
    i64 out_stride;  // in bytes
    int tokens;
    float output_scale;
};

// Asks L2 for a block's rows of one expert, if they follow one another with no gap.
DEVICE void prefetch_rows(const Weight& weight, int expert, int row) {
    if (expert < 0 || weight.row_stride != ROW_BYTES) return;
    if (elect()) prefetch_l2(weight.row_values(expert, row), 16 * TILES * ROW_BYTES);
    if (SCALES_VALUES)
        for (u32 byte = 128 * lane(); byte < 16 * TILES * K / SCALE_DEPTH; byte += 128 * 32)
            prefetch_line(weight.row_scales(expert, row) + byte);
}
