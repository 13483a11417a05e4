// The mma.sync core for quantised tokens, on SM12x's block-scaled instructions or their twins. FP4 weights hand their
// fine scales to the instruction. Any other scale multiplies a partial sum in float32.

static_assert(STAGE_K == 128 && WARPS_K == 1);

constexpr bool BOTH_FP4 = TOKEN_BITS == 4, SPREADS = BITS == 4 && !BOTH_FP4;
constexpr bool IN_HARDWARE = BOTH_FP4 || (SPREADS && UE8M0 && SCALE_DEPTH == 32);
constexpr bool IN_SOFTWARE = HAS_SCALES && !IN_HARDWARE;
// With one scale for a token and none for the weight, the MMAs add straight to the sums.
constexpr bool ADDS_DIRECTLY = BY_ROW && !IN_SOFTWARE && (IN_HARDWARE || !SPREADS);
constexpr int STEPS = BOTH_FP4 ? 2 : 4, PARTS = IN_SOFTWARE ? 128 / SCALE_DEPTH : 1;

DEVICE void load_fragments(u32 (&a)[STEPS][4], const Consumer& own, int i) {
    const u32 row = tile_row_of(own.warp_n, i, lane() / 8 % 2, lane() % 8);
#pragma unroll
    for (int at = 0; at < WeightBoxes::ROW_BYTES / 32; ++at) {
        u32 loaded[4];
        const u32 place = WeightBoxes::place(row, lane() / 16 * 16, 32 * at);
        ldmatrix_x4(loaded, own.shared.weights[own.ring.slot].bytes + place);
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            if constexpr (SPREADS)
                a[2 * at + r / 2][r % 2] = even_fp4(loaded[r]), a[2 * at + r / 2][2 + r % 2] = odd_fp4(loaded[r]);
            else a[at][r] = loaded[r];
        }
    }
}

// Adds the MMAs from step S up to END.
template <int S, int END>
DEVICE void add_steps(float (&d)[4], const u32 (&a)[STEPS][4], const u32 (&b)[STEPS / 2][4], const Words<2>& a_scales,
                      const Words<2>& b_scales) {
    const u32 column[2] = {b[S / 2][S % 2 * 2], b[S / 2][S % 2 * 2 + 1]};
/*% if plan.tokens.type == "e2m1" %*/
    mma_scaled_nvfp4(d, a[S], column, a_scales.w[S], b_scales.w[S]);
/*% else %*/
    if constexpr (IN_HARDWARE) mma_scaled<true, false, S, 0>(d, a[S], column, a_scales.w[0], UNIT_SCALES);
    else mma_unscaled<SPREADS, false>(d, a[S], column);
/*% endif %*/
    if constexpr (S + 1 < END) add_steps<S + 1, END>(d, a, b, a_scales, b_scales);
}

template <int PART = 0, class... Operands>
DEVICE void add_scaled_parts(float (&sums)[4], const float (&rows)[PARTS][2], const Words<2>& columns,
                             const Operands&... operands) {
    float product[4] = {};
    add_steps<PART * STEPS / PARTS, (PART + 1) * STEPS / PARTS>(product, operands...);
#pragma unroll
    for (int e = 0; e < 4; ++e) sums[e] = fmaf(product[e], rows[PART][e / 2] * as_float(columns.w[e % 2]), sums[e]);
    if constexpr (PART + 1 < PARTS) add_scaled_parts<PART + 1>(sums, rows, columns, operands...);
}

template <int COUNT> DEVICE void multiply(Sums& sums, const Consumer& own) {
    // The instruction takes the scales of a tile's upper rows from even lanes, and of its lower rows from odd ones.
    RowScales scales[TILES][2];
#pragma unroll
    for (int at = 0; at < 2 * TILES; ++at)
        scales[at / 2][at % 2] = own.scales_of(at / 2, IN_HARDWARE ? lane() % 2 : at % 2);

    Ring<STAGES>& ring = own.ring;
#pragma unroll 1
    for (int stage = own.job.first; stage < own.job.end; ++stage, ring.advance()) {
        ring.wait_full();
        const StageScales& staged = own.shared.scales[ring.slot];
        u32 a[TILES][STEPS][4];
        Words<2> a_scales[TILES] = {};
        float rows[TILES][PARTS][2];
#pragma unroll
        for (int i = 0; i < TILES; ++i) {
            load_fragments(a[i], own, i);
#pragma unroll
            for (int w = 0; IN_HARDWARE && w < (BOTH_FP4 ? 2 : 1); ++w)
                a_scales[i].w[w] = scales[i][0].four(staged, own.weight, stage, 64 * w);
            if (BOTH_FP4) a_scales[i] = {unsigned_or_nan(a_scales[i].w[0]), unsigned_or_nan(a_scales[i].w[1])};
#pragma unroll
            for (int at = 0; at < 2 * PARTS; ++at) {
                // Where rows share their scales, all of a lane's do, but for its gate rows and its up rows.
                const RowScales& row = SCALE_SPAN > 1 ? scales[0][GATED ? at % 2 : 0] : scales[i][at % 2];
                const float scale =
                    IN_SOFTWARE ? decode_scale(row.raw(staged, own.weight, stage, at / 2 * SCALE_DEPTH)) : 1;
                rows[i][at / 2][at % 2] = scale * (SPREADS && !IN_HARDWARE ? FP4_GAIN : 1.0f);
            }
        }
#pragma unroll
        for (int j = 0; j < COUNT; ++j) {
            u32 b[STEPS / 2][4];
#pragma unroll
            for (int at = 0; at < STEPS / 2; ++at) {
                const u32 place = TokenBoxes::place(lane() % 8, lane() / 8 * 16, 64 * at);
                ldmatrix_x4(b[at], own.shared.tokens[ring.slot].bytes + place + 8 * j * TokenBoxes::WIDTH);
            }
            if (j % 4 == 3) keep_order();  // ptxas would otherwise load so far ahead that it spills
            const Words<2> fine = BOTH_FP4 ? staged.fine(j) : Words<2>{};
#pragma unroll
            for (int i = 0; i < TILES; ++i) {
                if constexpr (ADDS_DIRECTLY) add_steps<0, STEPS>(sums[j][i], a[i], b, a_scales[i], fine);
                else add_scaled_parts(sums[j][i], rows[i], staged.of_tokens(j), a[i], b, a_scales[i], fine);
            }
        }
        if (ADDS_DIRECTLY && stage == own.job.end - 1) scale_by_tokens<COUNT>(sums, staged);
        ring.release();
    }
}
