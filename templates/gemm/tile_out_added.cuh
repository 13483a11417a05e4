// The tile kernel's epilogue for gradients that are added to d in place. L2 adds slowly, so the sums wait in shared
// memory, and TMA sends them row by row while the warp starts its next tile.
/*% include "gemm/tile_out_rows.cuh" %*/

DEVICE void stage_strip(const Params& p, Shared& shared, const Accumulator& acc, const Tile& tile, int warp, int i) {
    const auto rows = shared.staging[warp][i];
#pragma unroll
    for (int e = 0; e < 2 * TILES_N; ++e) {
        const float* pair = &acc.sums[i][e / 2][e % 2 * 2];
        *reinterpret_cast<Words<2>*>(&rows[e % 2 * 8 + quad()][e / 2 * 8 + 2 * in_quad()]) = {
            as_bits(pair[0] * SUM_GAIN), as_bits(pair[1] * SUM_GAIN)};
    }
    fence_proxy_async();
    sync_warp();
    const int column = tile.column + acc.column, live_rows = min(16, tile.rows - acc.row(i));
    if (lane() > 0 || column >= N) return;
#pragma unroll 1
    for (int row = 0; row < live_rows; ++row) {
        u8* to = p.gemm.d + p.gemm.d_strides.offset(tile.group, tile.row + acc.row(i) + row);
        tma_add(reinterpret_cast<float*>(to) + column, rows[row], min(WARP_N, N - column));
    }
}

DEVICE bool can_stage(const Gemm& p, const Accumulator&, const Tile&, int) { return adds_in_place(p); }

/*% include "gemm/tile_out_tma.cuh" %*/
