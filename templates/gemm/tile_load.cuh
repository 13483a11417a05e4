// The tile kernel's first producer warp, which loads the operands.

// A producer warp's walk over this block's tiles.
struct Walk {
    Scheduler<BLOCK_M, BLOCK_N * PAIR> scheduler;
    int index = blockIdx.x / CLUSTER;

    DEVICE Tile next(const Gemm& p) {
        Tile tile = scheduler.find(p, index);
        tile.column += blockIdx.x % PAIR * BLOCK_N;
        index += gridDim.x / CLUSTER;
        return tile;
    }

    // The first tile, once the kernel before has finished. Until then, prefetch(tile) runs if the tile is known.
    template <class Prefetch> DEVICE Tile start(const Gemm& p, Prefetch prefetch) {
        if constexpr (!REGULAR) griddep_wait();
        const Tile tile = next(p);
        if constexpr (REGULAR) prefetch(tile), griddep_wait();
        return tile;
    }

    DEVICE Tile finish_tile(const Gemm& p) {
        producer_passes_epilogue();
        return next(p);
    }
};

DEVICE void load_operands(const Params& p, Shared& shared) {
    Ring<STAGES> ring{shared.barriers};
    Walk walk;
    const auto prefetch = [&](const Tile& tile) {
        if (B_TRANSPOSED || !KRange::IS_FIXED || !elect()) return;
        const KRange k(p.gemm, tile);
#pragma unroll 1
        for (int block = k.first(); block < min(k.first() + p.gemm.prefetch, k.end()); ++block)
            tma_prefetch(&p.b, block * B_BLOCK_BYTES, tile.column, tile.group);
    };
    const int a_rows = a_rows_loaded(p.gemm);
    const int bytes = a_rows * A_BLOCK_BYTES + BLOCK_N * B_BLOCK_BYTES;
    const bool reads_b_once = REGULAR && p.gemm.m <= BLOCK_M;
    const TensorMap *a = &p.a, *b = &p.b;
    for (Tile tile = walk.start(p.gemm, prefetch); tile.group >= 0; tile = walk.finish_tile(p.gemm)) {
        const KRange k(p.gemm, tile);
        if (const TensorMap* own = p.gemm.group_maps + 2 * tile.group; STACKED && a != own)
            a = own, b = own + 1, acquire_tensor_map(a), acquire_tensor_map(b);
#pragma unroll 1
        for (int block = k.first(); block < k.end(); ++block, ring.advance()) {
            ring.wait_empty();
            if (elect()) {
                Operands& to = shared.operands[ring.slot];
                const Place at = k.place(block);
                mbarrier_arrive_expect_tx(ring.full(), bytes);
                if constexpr (B_TRANSPOSED) {
                    for (int n = 0; n < BLOCK_N; n += 64)
                        tma_load(to.b + n * 128, b, ring.full(), 2 * (tile.column + n), at.block * 64, at.b_matrix);
                } else {
                    tma_load(to.b, b, ring.full(), at.block * B_BLOCK_BYTES, tile.column, at.b_matrix, reads_b_once);
                }
                start_loading_a(a, to.a, ring.full(), tile, at, a_rows);
            }
            sync_warp();
        }
        griddep_launch_dependents();  // no sooner, or its prefetch would hold up these loads
    }
    ring.wait_empty();
    if (lane() == 0) mbarrier_arrive(ring.full());
}
