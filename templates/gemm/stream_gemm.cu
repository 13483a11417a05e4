// A GEMM with few rows, which takes as long as reading the weights once. They go straight from memory to the MMA's
// 16-row side, and the tokens take its 8-column side. Warps, and the blocks of a cluster, split K.
/*% include "gemm/gemm.cuh" %*/

constexpr int BLOCK_M = {{ plan.block_m }}, BLOCK_N = {{ plan.block_n }}, SPLIT = {{ plan.split }};
constexpr int WARPS_N = {{ plan.warps_n }}, WARPS_K = {{ plan.warps_k }}, THREADS = 32 * WARPS_N * WARPS_K;
constexpr int STAGES = {{ plan.stages }};  // K blocks that a warp keeps in flight
constexpr int WARP_N = BLOCK_N / WARPS_N, WEIGHT_TILES = WARP_N / 16, TOKEN_TILES = BLOCK_M / 8;

// A lane's weight scales: one for each of its rows, or for each block of rows that the warp meets.
constexpr int WEIGHT_SCALES = ScalesB::ROWS == 1 ? 2 * WEIGHT_TILES : ceil_div(WARP_N, ScalesB::ROWS);

// Any order of k is right if both operands use it, so a lane loads runs of bytes and no fragment is rearranged.
// But one MMA must not mix two scales: with a scale for each 32 elements, runs are 8 bytes rather than 16.
constexpr int RUN_WORDS = FP4 || ScalesA::PER_BLOCK == 4 || ScalesB::PER_BLOCK == 4 ? 2 : 4;

using Params = Gemm;
using Shared = Partials<SPLIT, WARPS_K, BLOCK_M, BLOCK_N>;
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "GemmStreamPlan.smem_bytes disagrees with Shared");

// A lane's share of K block `block` of one row, and zeros past the row's end.
template <int RUN, int ROW_BYTES, bool ONCE, int WORDS>
DEVICE void fetch_row(u32 (&to)[WORDS], const u8* row, int block) {
#pragma unroll
    for (int i = 0; i < WORDS; i += RUN) {
        const u32 offset = (block * WORDS + i) * 16 + in_quad() * RUN * 4;
        const auto* from = reinterpret_cast<const Words<RUN>*>(row + offset);
        Words<RUN> run = {};
        if (ROW_BYTES % (16 * WORDS) == 0 || offset < ROW_BYTES) run = ONCE ? load_once(from) : load(from);
#pragma unroll
        for (int j = 0; j < RUN; ++j) to[i + j] = run.w[j];
    }
}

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

// One K block of the tokens in registers.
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

    DEVICE float scale(int j, int parity, int block, int step) const {
        return scales[2 * j + parity].value(block, step);
    }
};

// Where a lane's rows start. Rows past the end repeat the last one, and their sums are dropped.
struct Rows {
    const u8 *weights[2 * WEIGHT_TILES], *weight_scales[WEIGHT_SCALES];
    TokenRows tokens;

    DEVICE Rows(const Gemm& p, int group, int first_token, int last_token, int column) {
        const auto weight_row = [&](int r) { return N % BLOCK_N ? min(column + r, N - 1) : column + r; };
#pragma unroll
        for (int i = 0; i < 2 * WEIGHT_TILES; ++i)
            weights[i] = p.b + p.b_strides.offset(group, weight_row(8 * i + quad()));
#pragma unroll
        for (int i = 0; i < WEIGHT_SCALES; ++i) {
            const int row = weight_row(ScalesB::ROWS == 1 ? 8 * i + quad() : i * ScalesB::ROWS);
            weight_scales[i] = ScalesB::find_row(p.sfb, p.sfb_strides, group, row);
        }
        tokens.point_at(p, group, first_token, last_token);
    }
};

// One K block in registers.
struct Stage {
    u32 weights[2 * WEIGHT_TILES][B_BLOCK_BYTES / 16];
    ScalesB weight_scales[WEIGHT_SCALES];
    Tokens tokens;

    DEVICE void fetch(const Gemm& p, const Rows& rows, int block) {
#pragma unroll
        for (int i = 0; i < 2 * WEIGHT_TILES; ++i)
            fetch_row<FP4 ? 4 : RUN_WORDS, B_ROW_BYTES, true>(weights[i], rows.weights[i], block);
        tokens.fetch_values(rows.tokens, block);
#pragma unroll
        for (int i = 0; i < WEIGHT_SCALES; ++i) weight_scales[i].fetch(rows.weight_scales[i], p.sfb_strides, block);
        tokens.fetch_scales(p, rows.tokens, block);
    }

    DEVICE void multiply(float (&acc)[WEIGHT_TILES][TOKEN_TILES][4], int block) {
#pragma unroll
        for (int i = 0; i < WEIGHT_TILES; ++i) {
            auto &top = weights[2 * i], &bottom = weights[2 * i + 1];
            // A lane loaded all 32 elements of one FP4 scale, and needs 8 of each.
            if constexpr (FP4) transpose_in_quad(top), transpose_in_quad(bottom);
#pragma unroll
            for (int j = 0; j < TOKEN_TILES; ++j) {
                const auto mma = [&](float (&d)[4], auto step) {
                    constexpr int S = decltype(step)::value, W = FP4 ? S : 2 * S;
                    const u32 first = tokens.words[j][2 * S], second = tokens.words[j][2 * S + 1];
                    if constexpr (FP4) {
                        const u32 a[4] = {even_fp4(top[W]), even_fp4(bottom[W]), odd_fp4(top[W]), odd_fp4(bottom[W])};
                        const u32 b[2] = {even_fp8(first, second), odd_fp8(first, second)};
                        mma_unscaled<true, false>(d, a, b);
                    } else {
                        const u32 a[4] = {top[W], bottom[W], top[W + 1], bottom[W + 1]}, b[2] = {first, second};
                        if constexpr (BF16) mma_bf16(d, a, b);
                        else mma_unscaled<false, false>(d, a, b);
                    }
                };
                add_scaled<ScalesB::PER_BLOCK, ScalesA::PER_BLOCK>(
                    acc[i][j], mma,
                    [&](int half, int step) {
                        const int entry = ScalesB::ROWS == 1 ? 2 * i + half : 16 * i / ScalesB::ROWS;
                        return weight_scales[entry].value(block, step);
                    },
                    [&](int parity, int step) { return tokens.scale(j, parity, block, step); });
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_stream_gemm(const __grid_constant__ Params p) {
    Shared& partials = shared_memory<Shared>();
    const int warp = warp_index(), warp_k = warp % WARPS_K, warp_column = warp / WARPS_K * WARP_N;
    const int rank = blockIdx.x % SPLIT, begin = K_BLOCKS * rank / SPLIT, end = K_BLOCKS * (rank + 1) / SPLIT;
    Scheduler<0, BLOCK_N> scheduler;

    if constexpr (REGULAR) {
        const Tile tile = scheduler.find(p, blockIdx.x / SPLIT);
        const int from = begin * B_BLOCK_BYTES;
        const int bytes = min(min(begin + p.prefetch, end) * B_BLOCK_BYTES, B_ROW_BYTES) - from;
        if (lane() == 0 && bytes > 0)
            for (int row = tile.column + warp; row < min(tile.column + BLOCK_N, N); row += THREADS / 32)
                prefetch_l2(p.b + p.b_strides.offset(tile.group, row) + from, bytes);
    }
    griddep_wait();
    // The next kernel's blocks take what room is free when they start. Beside a long kernel that spreads them unevenly.
    constexpr bool LONG = K_BLOCKS >= 6 * SPLIT * WARPS_K * STAGES;
    if (!LONG) griddep_launch_dependents();

    for (int index = blockIdx.x / SPLIT;; index += gridDim.x / SPLIT) {
        const Tile tile = scheduler.find(p, index);
        if (tile.group < 0) return;
        // A group with more rows than the plan expected reads its weights again, from L2.
        for (int row = tile.row, rows = tile.rows; rows > 0; row += BLOCK_M, rows -= BLOCK_M) {
            const Rows from(p, tile.group, row, row + rows - 1, tile.column + warp_column);
            float acc[WEIGHT_TILES][TOKEN_TILES][4] = {};
            Stage stages[STAGES];
#pragma unroll 1
            for (int first = begin + warp_k; first < end; first += STAGES * WARPS_K) {
#pragma unroll
                for (int s = 0; s < STAGES; ++s) stages[s].fetch(p, from, min(first + s * WARPS_K, end - 1));
#pragma unroll
                for (int s = 0; s < STAGES; ++s)
                    if (const int block = first + s * WARPS_K; block < end) stages[s].multiply(acc, block);
            }
            if (LONG) griddep_launch_dependents();

#pragma unroll
            for (int i = 0; i < WEIGHT_TILES; ++i)
#pragma unroll
                for (int j = 0; j < TOKEN_TILES; ++j)
#pragma unroll
                    for (int e = 0; e < 4; ++e) {
                        float* token = partials.sums[warp_k][8 * j + 2 * in_quad() + e % 2];
                        token[warp_column + 16 * i + e / 2 * 8 + quad()] = acc[i][j][e] * (FP4 ? FP4_GAIN : 1.0f);
                    }
            Shared::publish();
            partials.add_up<THREADS / 32>(warp, min(rows, BLOCK_M), [&](int r, int column, float (&sums)[4]) {
                write_run(p, tile.group, row + r, tile.column + column, sums);
            });
            Shared::release();
        }
    }
}
