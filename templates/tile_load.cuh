// The tile kernel's producers: one warp for the operands, and three for their scales.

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

    // Split sums pass through the ring's memory, so producers sit out the two barriers around them.
    DEVICE Tile finish_tile(const Gemm& p) {
        if constexpr (SPLIT > 1) SplitSums::publish(), SplitSums::release();
        return next(p);
    }
};

DEVICE void load_operands(const Params& p, Shared& shared) {
    Ring<STAGES> ring{shared.barriers};
    Walk walk;
    const auto prefetch = [&](const Tile& tile) {
        const int end = B_TRANSPOSED || lane() ? 0 : min(first_block() + p.gemm.prefetch, end_block());
        for (int block = first_block(); block < end; ++block)
            tma_prefetch(&p.b, block * B_BLOCK_BYTES, tile.column, tile.group);
    };
    // Each of a pair loads half of A's rows, in whole groups of eight.
    const int a_rows = PAIR > 1 ? ceil_div(p.gemm.height, 16) * 16 : p.gemm.height;
    const int bytes = a_rows * 128 + BLOCK_N * B_BLOCK_BYTES;
    for (Tile tile = walk.start(p.gemm, prefetch); tile.group >= 0; tile = walk.finish_tile(p.gemm)) {
        const int a_group = SHARED_ROWS ? 0 : tile.group;
#pragma unroll 1
        for (int block = first_block(); block < end_block(); ++block, ring.advance()) {
            ring.wait_empty();
            if (lane() == 0) {
                Operands& to = shared.operands[ring.slot];
                mbarrier_arrive_expect_tx(ring.full(), bytes);
                if constexpr (B_TRANSPOSED) {
                    for (int n = 0; n < BLOCK_N; n += 64)
                        tma_load(to.b + n * 128, &p.b, ring.full(), 2 * (tile.column + n), block * 64, tile.group);
                } else {
                    tma_load(to.b, &p.b, ring.full(), block * B_BLOCK_BYTES, tile.column, tile.group);
                }
/*% if plan.paired %*/
                const int half = blockIdx.x % 2 * (a_rows / 2);
                tma_load_pair(to.a + half * 128, &p.a, ring.full(), block * 128, tile.row + half, a_group);
/*% else %*/
                tma_load(to.a, &p.a, ring.full(), block * 128, tile.row, a_group);
/*% endif %*/
            }
            sync_warp();
        }
        griddep_launch_dependents();  // no sooner, or its prefetch would hold up these loads
    }
    ring.wait_empty();
    if (lane() == 0) mbarrier_arrive(ring.full());
}

// One thread's share of the scales of several K blocks, as one load's latency is longer than a stage lasts.
struct ScaleBatch {
    static constexpr int WORDS = StagedA::EACH * ScalesA::WORDS + StagedB::EACH * ScalesB::WORDS;
    static constexpr int ROOM = {{ plan.scale_registers }} / (WORDS ? WORDS : 1);
    static constexpr int BLOCKS = clamp(ROOM, 1, clamp(ceil_div(K_BLOCKS, SPLIT), 1, 16));

    ScalesA a[BLOCKS][StagedA::EACH + 1];
    ScalesB b[BLOCKS][StagedB::EACH + 1];

    DEVICE void fetch(const Gemm& p, const Tile& tile, int thread, int first) {
#pragma unroll
        for (int s = 0; s < BLOCKS; ++s) {
            const int block = min(first + s, K_BLOCKS - 1);
#pragma unroll
            for (int i = 0; i < StagedA::EACH; ++i) {
                const int row = tile.row + clamp(thread + i * SCALE_THREADS, 0, max(tile.rows - 1, 0));
                a[s][i].fetch(ScalesA::find_row(p.sfa, p.sfa_strides, tile.group, row), p.sfa_strides, block);
            }
#pragma unroll
            for (int i = 0; i < StagedB::EACH; ++i) {
                const int entry = min(thread + i * SCALE_THREADS, StagedB::COUNT - 1);
                const int row = min(tile.column + entry * StagedB::SPAN, N - 1);
                b[s][i].fetch(ScalesB::find_row(p.sfb, p.sfb_strides, tile.group, row), p.sfb_strides, block);
            }
        }
    }

    DEVICE void put(Shared& shared, Ring<STAGES>& ring, int thread, int first) const {
#pragma unroll
        for (int s = 0; s < BLOCKS; ++s) {
            if (first + s >= end_block()) break;
            ring.wait_empty();
            Notes& notes = shared.notes[ring.slot];
#pragma unroll
            for (int i = 0; i < StagedA::EACH; ++i) notes.a.put(thread + i * SCALE_THREADS, a[s][i], first + s);
#pragma unroll
            for (int i = 0; i < StagedB::EACH; ++i) notes.b.put(thread + i * SCALE_THREADS, b[s][i], first + s);
            ring.publish();
            ring.advance();
        }
    }
};

DEVICE void load_scales(const Gemm& p, Shared& shared, int thread) {
    Ring<STAGES> ring{shared.barriers};
    Walk walk;
    for (Tile tile = walk.start(p, [](const Tile&) {});; tile = walk.finish_tile(p)) {
        ScaleBatch next;
        if (tile.group >= 0) next.fetch(p, tile, thread, first_block());
        ring.wait_empty();
        if (thread == 0) shared.notes[ring.slot].tile = tile;
        if (tile.group < 0) return ring.publish();
#pragma unroll 1
        for (int first = first_block(); first < end_block(); first += ScaleBatch::BLOCKS) {
            const ScaleBatch batch = next;
            if (first + ScaleBatch::BLOCKS < end_block()) next.fetch(p, tile, thread, first + ScaleBatch::BLOCKS);
            batch.put(shared, ring, thread, first);
        }
    }
}
