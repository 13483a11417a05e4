// What the tile kernel's epilogues through TMA share. Each gives can_stage() and stage_strip().

DEVICE void finish_writing() {
    if (lane() == 0) tma_store_wait<0>();
}

DEVICE void write_tile(const Params& p, Shared& shared, const Accumulator& acc, const Tile& tile, int warp) {
    finish_writing();  // TMA must have read the last tile before this one takes its place
    sync_warp();
#pragma unroll
    for (int i = 0; i < TILES_M; ++i) {
        if (acc.row(i) >= tile.rows) break;
        if (can_stage(p.gemm, acc, tile, i)) {
            stage_strip(p, shared, acc, tile, warp, i);
            continue;
        }
        write_row(p.gemm, acc, tile, i, 0), write_row(p.gemm, acc, tile, i, 1);
    }
}

DEVICE void producer_passes_epilogue() {}
