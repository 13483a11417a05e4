// The tile kernel's epilogue through shared memory and TMA, which writes a strip while the warp starts its next tile.
/*% include "gemm/tile_out_rows.cuh" %*/

DEVICE void stage_strip(const Params& p, Shared& shared, const Accumulator& acc, const Tile& tile, int warp, int i) {
    constexpr int BOXES = WARP_N / 64;
    const auto boxes = &shared.staging[warp][i * BOXES];
    // The tile adds nothing, but stops ptxas from holding these addresses in registers through the main loop.
    const int own = swizzled<128>(lane() % 16, lane() / 16) + (tile.rows >> 31);
#pragma unroll
    for (int j = 0; j < TILES_N; j += 2) {
        u32 pairs[4];
#pragma unroll
        for (int m = 0; m < 4; ++m) {
            const float* pair = &acc.sums[i][j + m / 2][m % 2 * 2];
            pairs[m] = pack_pair<OUT>(pair[0] * SUM_GAIN, pair[1] * SUM_GAIN);
        }
        stmatrix_x4(boxes[0] + (own ^ j % 8 * 16) + j / 8 * sizeof(boxes[0]), pairs);
    }
    fence_proxy_async();
    sync_warp();
    if (lane() == 0)
#pragma unroll
        for (int box = 0; box < BOXES; ++box)
            tma_store(&p.d, boxes[box], 2 * column_in_d(tile.column + acc.column + 64 * box), tile.row + acc.row(i),
                      SHARED_ROWS ? 0 : tile.group);
}

DEVICE void finish_writing() {
    if (lane() == 0) tma_store_wait<0>();
}

DEVICE void write_tile(const Params& p, Shared& shared, const Accumulator& acc, const Tile& tile, int warp) {
    finish_writing();  // TMA must have read the last tile before this one takes its place
    sync_warp();
#pragma unroll
    for (int i = 0; i < TILES_M; ++i) {
        if (acc.row(i) >= tile.rows) break;
        // TMA writes whole strips, so one that has dead rows goes from registers.
        if (acc.row(i) + 16 <= tile.rows) {
            stage_strip(p, shared, acc, tile, warp, i);
            continue;
        }
        write_row(p.gemm, acc, tile, i, 0), write_row(p.gemm, acc, tile, i, 1);
    }
}

DEVICE void producer_passes_epilogue() {}
