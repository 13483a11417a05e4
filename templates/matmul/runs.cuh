// The 16-bit mma.sync product, on weights that are widened in registers. Any order of k is right if both sides use it,
// so a lane takes a run of neighbouring elements from each of its rows, and the same run from its token.

// The four runs of a quad are summed together, so the plan keeps them within a scale that multiplies sums.
constexpr int RUN_K = {{ plan.run_k }}, RUN_BYTES = RUN_K * BITS / 8, RUN_WORDS = RUN_BYTES / 4;
static_assert(!SCALES_SUMS || 4 * RUN_K <= SCALE_DEPTH, "the plan's run_k disagrees with the format");
// Four bits are widened sooner in another order, to which the tokens must then be brought. That pays if they are few.
constexpr bool STRIDED = {{ plan.strided }};

// Each half of a tile has eight rows. Where the plan leaves out the last, its values are zeros.
constexpr int HALVES = {{ plan.halves }};

// A lane's run of one row, as it is stored.
struct Run {
    Words<RUN_WORDS> values;
    u32 scale;  // NVFP4's second, if the run has one, is in the next byte
    u32 zero;
};

// Elements 8 piece to 8 piece + 7 of the runs of a tile's two rows.
template <bool QUICK> DEVICE void widen_piece(u32 (&pairs)[2][4], const Run (&rows)[2], int tile, int piece) {
    const int shift = 8 * piece / SCALE_DEPTH * 8;
    const PairFactors<QUICK> factors({rows[0].scale >> shift, rows[0].zero}, {rows[1].scale >> shift, rows[1].zero});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        Format::widen_eight<STRIDED>(pairs[half], rows[half].values.w + piece * BITS / 4);
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[half][i] = 2 * tile + half < HALVES ? factors.apply(pairs[half][i], half) : 0;
    }
}

DEVICE Words<4> in_order_of_pairs(const Words<4>& x) {
    if constexpr (!STRIDED) return x;
    return {prmt(x.w[0], x.w[2], 0x5410), prmt(x.w[0], x.w[2], 0x7632), prmt(x.w[1], x.w[3], 0x5410),
            prmt(x.w[1], x.w[3], 0x7632)};
}

// Adds one run of TILES x 16 rows times COUNT x 8 tokens. token_piece(j, piece) gives eight elements of the same run of
// token 8 j + quad().
template <int COUNT, bool QUICK, int ROOM, class TokenPiece>
DEVICE void multiply_run(float (&sums)[ROOM][TILES][4], const Run (&runs)[TILES][2], TokenPiece token_piece) {
    constexpr int PIECES = RUN_K / 8, AT_ONCE = SCALES_SUMS ? PIECES : 1;
#pragma unroll
    for (int first = 0; first < PIECES; first += AT_ONCE) {
        u32 pairs[AT_ONCE][TILES][2][4];
#pragma unroll
        for (int at = 0; at < AT_ONCE * TILES; ++at)
            widen_piece<QUICK>(pairs[at / TILES][at % TILES], runs[at % TILES], at % TILES, first + at / TILES);
#pragma unroll
        for (int j = 0; j < COUNT; ++j) {
            if (SCALES_SUMS && j % 4 == 3) keep_order();  // ptxas would otherwise load so far ahead that it spills
            float unscaled[TILES][4] = {};
#pragma unroll
            for (int piece = 0; piece < AT_ONCE; ++piece) {
                const Words<4> token = in_order_of_pairs(token_piece(j, first + piece));
#pragma unroll
                for (int at = 0; at < 2 * TILES; ++at) {
                    const int i = at % TILES, w = at / TILES * 2;
                    const auto &top = pairs[piece][i][0], &bottom = pairs[piece][i][1];
                    const u32 a[4] = {top[w], bottom[w], top[w + 1], bottom[w + 1]};
                    const u32 b[2] = {token.w[w], token.w[w + 1]};
                    if constexpr (X == Float::bf16) mma_bf16(SCALES_SUMS ? unscaled[i] : sums[j][i], a, b);
                    else mma_f16(SCALES_SUMS ? unscaled[i] : sums[j][i], a, b);
                }
            }
#pragma unroll
            for (int at = 0; SCALES_SUMS && at < 4 * TILES; ++at) {
                const int i = at / 4, e = at % 4;
                sums[j][i][e] = fmaf(unscaled[i][e], decode_scale(runs[i][e / 2].scale), sums[j][i][e]);
            }
        }
    }
}

// Adds several runs. token_piece takes the run first.
template <int COUNT, bool QUICK, int RUNS, int ROOM, class TokenPiece>
DEVICE void multiply_runs(float (&sums)[ROOM][TILES][4], const Run (&runs)[RUNS][TILES][2], TokenPiece token_piece) {
#pragma unroll
    for (int r = 0; r < RUNS; ++r)
        multiply_run<COUNT, QUICK>(sums, runs[r], [&](int j, int piece) { return token_piece(r, j, piece); });
}
