// One weight's share of a kernel on up to 16 tokens that stay in 16 bits. With a gate, an MMA tile holds eight gate rows
// and their eight up rows, so that one lane has both.
/*% include "matmul/weight.cuh" %*/
/*% include "matmul/stream.cuh" %*/
/*% include "matmul/results/activation.cuh" %*/

constexpr Float OUT = Float::{{ plan.out_type }};
constexpr int BLOCK_N = WARPS / WARPS_K * TILES * 16, COLUMNS = GATED ? N / 2 : N;
constexpr int LINE_K = 64 * SCALE_DEPTH;  // a prefetch gets the one-byte scales of at least so many elements

// The column of the result that a row of the MMA tiles is for, when those of all blocks are counted through.
DEVICE int column_of(u32 tile_row) { return GATED ? tile_row / 16 * 8 + tile_row % 8 : tile_row; }

// Rows past the end repeat the last one, and their sums are dropped.
DEVICE int weight_row(u32 tile_row) {
    const int column = min(column_of(tile_row), COLUMNS - 1), part = GATED ? tile_row / 8 % 2 : 0;
    return INTERLEAVED ? 2 * column + part : column + part * COLUMNS;
}

struct Product {
    Weight weight;
    u8* out;
    i64 out_stride;      // in bytes
    int prefetch_bytes;  // of each row, which L2 is asked for while the kernel before this one still runs
    float limit;         // of the activation

    DEVICE void prefetch(int block) const {
        const int first = block * BLOCK_N, end = min(first + BLOCK_N, N);
        if (lane() == 0 && prefetch_bytes)
            for (int row = first + threadIdx.x / 32; row < end; row += WARPS)
                prefetch_l2(weight.row_values(0, weight_row(row)), prefetch_bytes);
        if (const int row = first + threadIdx.x % BLOCK_N; SCALE_ROWS == 1 && row < end)
            for (int k = threadIdx.x / BLOCK_N * LINE_K; k < prefetch_bytes * 8 / BITS; k += THREADS / BLOCK_N * LINE_K) {
                prefetch_line(weight.row_scales(0, weight_row(row)) + weight.scale_offset(k));
                if (HAS_ZEROS) prefetch_line(weight.row_zeros(0, weight_row(row)) + weight.zero_offset(k));
            }
    }

    // Tokens past the end repeat the last one too.
    DEVICE void run(int block, WarpSums& shared, const u8* x, i64 x_stride, int m) const {
        const int warp = warp_index(), warp_k = warp % WARPS_K;
        const int own_row = block * BLOCK_N + warp / WARPS_K * TILES * 16 + quad();
        const auto row_of = [&](int tile, int half) { return weight_row(own_row + 16 * tile + 8 * half); };
        const u8* tokens[TOKEN_TILES];
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) tokens[j] = x + min(8 * j + quad(), m - 1) * x_stride;

        // The first warps of each group finish one tile each. They ask for its factors now, so as not to wait later.
        static_assert(WARPS_K >= TILES);
        const int tile = min(warp_k, TILES - 1);
        const RowFactors factors[2] = {weight.load_factors(0, row_of(tile, 0)),
                                       weight.load_factors(0, row_of(tile, 1), GATED)};

        Sums sums = {};
        add_product(sums, weight, 0, row_of, tokens, warp_k, [] {});
        shared.put(warp, sums);
        sync_block();
        if (warp_k >= TILES) return;
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) {
            float total[4] = {};
            shared.add_up<WARPS_K>(total, warp - warp_k, tile, j);
#pragma unroll
            for (int e = 0; e < 4; ++e) total[e] = weight.finish<OUT>(factors[e / 2]).of(total[e]);
#pragma unroll
            for (int e = 0; e < (GATED ? 2 : 4); ++e) {
                const int token = 8 * j + 2 * in_quad() + e % 2, column = column_of(own_row + 16 * tile + e / 2 * 8);
                const float result = GATED ? activate(total[e], total[e | 2], limit) : activate(total[e]);
                if (token < m && column < COLUMNS) store_float<OUT>(out + token * out_stride, column, result);
            }
        }
    }
};
