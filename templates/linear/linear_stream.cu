// A linear layer on up to 16 tokens that stay in 16 bits.
/*% include "matmul/weight.cuh" %*/
/*% include "matmul/stream.cuh" %*/

constexpr Float OUT = Float::{{ plan.out_type }};
constexpr int BLOCK_N = WARPS / WARPS_K * TILES * 16;
constexpr int LINE_K = 64 * SCALE_DEPTH;  // a prefetch gets the one-byte scales of at least so many elements

struct Params {
    Weight weight;
    const u8* x;
    u8* out;
    i64 x_stride, out_stride;  // in bytes
    int m;
    int prefetch_bytes;  // of each row, which L2 is asked for while the kernel before this one still runs
};

static_assert(sizeof(WarpSums) == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with WarpSums");

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_linear_stream(const __grid_constant__ Params p) {
    WarpSums& shared = shared_memory<WarpSums>();
    const int warp = warp_index(), warp_k = warp % WARPS_K;
    const int block_row = blockIdx.x * BLOCK_N, warp_row = block_row + warp / WARPS_K * TILES * 16;

    if (lane() == 0 && p.prefetch_bytes)
        for (int row = block_row + warp; row < min(block_row + BLOCK_N, N); row += WARPS)
            prefetch_l2(p.weight.row_values(0, row), p.prefetch_bytes);
    if (const int row = block_row + threadIdx.x % BLOCK_N; SCALE_ROWS == 1 && row < N)
        for (int k = threadIdx.x / BLOCK_N * LINE_K; k < p.prefetch_bytes * 8 / BITS; k += THREADS / BLOCK_N * LINE_K)
            prefetch_line(p.weight.row_scales(0, row) + p.weight.scale_offset(k));
    griddep_wait();
    griddep_launch_dependents();

    // Rows and tokens past the end repeat the last one, and their sums are dropped.
    const auto row_of = [&](int tile, int half) { return min(warp_row + 16 * tile + 8 * half + quad(), N - 1); };
    const u8* tokens[TOKEN_TILES];
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) tokens[j] = p.x + min(8 * j + quad(), p.m - 1) * p.x_stride;

    // The first warps of each group finish one tile each. They ask for its factors now, so as not to wait later.
    static_assert(WARPS_K >= TILES);
    const int tile = min(warp_k, TILES - 1);
    const RowFactors factors[2] = {p.weight.load_factors(0, row_of(tile, 0)),
                                   p.weight.load_factors(0, row_of(tile, 1))};

    Sums sums = {};
    add_product(sums, p.weight, 0, row_of, tokens, warp_k, [] {});
    shared.put(warp, sums);
    sync_block();
    if (warp_k >= TILES) return;
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) {
        float total[4] = {};
        shared.add_up<WARPS_K>(total, warp - warp_k, tile, j);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
            const int token = 8 * j + 2 * in_quad() + e % 2, row = warp_row + 16 * tile + e / 2 * 8 + quad();
            const float result = p.weight.finish<OUT>(total[e], factors[e / 2]);
            if (token < p.m && row < N) store_float<OUT>(p.out + token * p.out_stride, row, result);
        }
    }
}
