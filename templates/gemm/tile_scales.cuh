// The tile kernel's other three producer warps, which stage the scales and tell the consumers their tile.

// Two warps serve the side that has more to load, and one the other.
constexpr int THREADS_A = StagedA::WORDS >= StagedB::WORDS ? 64 : 32, THREADS_B = SCALE_THREADS - THREADS_A;

// One thread's share of one side's scales for a tile. They wait DEPTH stages in registers, as a load takes longer than
// a stage lasts. Each stage starts only its own few loads: a burst of them would hold up the consumers' MMAs.
template <class Staged, int SHARERS> struct ScaleQueue {
    using Source = typename Staged::Source;
    static constexpr int EACH = ceil_div(Staged::COUNT, SHARERS), BLOCKS = KRange::MOST_BLOCKS;
    static constexpr int DEPTH = clamp({{ plan.scale_registers }} / (EACH * Source::WORDS), 1, clamp(BLOCKS, 1, 16));

    const ScaleStrides& strides;
    const KRange& k;
    const int thread;
    const u8* next[EACH];
    Source queue[DEPTH][EACH];

    DEVICE ScaleQueue(const u8* base, const ScaleStrides& strides, const KRange& k, int group, int first_row,
                      int last_row, int thread)
        : strides(strides), k(k), thread(thread) {
        const int first_block = k.scales_start<Source>() + k.first();
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            const int row = min(first_row + min(thread + i * SHARERS, Staged::COUNT - 1) * Staged::SPAN, last_row);
            next[i] = Source::find_block(Source::find_row(base, strides, group, row), strides, first_block);
        }
#pragma unroll
        for (int s = 0; s < DEPTH; ++s) fetch(s, k.first() + s);
    }

    // Past the end of K, it reads the last block again.
    DEVICE void fetch(int s, int block) {
        const u64 step = block + 1 < k.blocks_with_scales() ? Source::step_after(strides, block) : 0;
#pragma unroll
        for (int i = 0; i < EACH; ++i)
            queue[s][i].fetch_from(next[i], strides, min(block, k.blocks_with_scales() - 1)), next[i] += step;
    }

    DEVICE void fill(Shared& shared, Staged Notes::*side, Ring<STAGES>& ring, const Tile& tile) {
        ring.wait_empty();
        if (threadIdx.x == THREADS - 1) shared.notes[ring.slot].tile = tile, k.tell(shared.notes[ring.slot]);
#pragma unroll 1
        for (int first = k.first(); first < k.end(); first += DEPTH)
#pragma unroll
            for (int s = 0; s < DEPTH; ++s) {
                if (first + s >= k.end()) break;
                ring.wait_empty();
#pragma unroll
                for (int i = 0; i < EACH; ++i)
                    if ((i + 1) * SHARERS <= Staged::COUNT || thread + i * SHARERS < Staged::COUNT)
                        (shared.notes[ring.slot].*side).put(thread + i * SHARERS, queue[s][i], first + s);
                ring.publish();
                ring.advance();
                if (DEPTH < BLOCKS) fetch(s, first + s + DEPTH);
            }
    }
};

DEVICE void load_scales(const Gemm& p, Shared& shared, int warp) {
    Ring<STAGES> ring{shared.barriers};
    Walk walk;
    const int thread = 32 * warp + lane();
    Tile tile = walk.start(p, [](const Tile&) {});
    for (; tile.group >= 0; tile = walk.finish_tile(p)) {
        const KRange k(p, tile);
        if (32 * warp < THREADS_A) {
            const int last_row = tile.row + max(tile.rows - 1, 0);
            ScaleQueue<StagedA, THREADS_A> scales(p.sfa, p.sfa_strides, k, tile.group, tile.row, last_row, thread);
            scales.fill(shared, &Notes::a, ring, tile);
        } else {
            const int own = thread - THREADS_A;
            ScaleQueue<StagedB, THREADS_B> scales(p.sfb, p.sfb_strides, k, tile.group, tile.column, N - 1, own);
            scales.fill(shared, &Notes::b, ring, tile);
        }
    }
    ring.wait_empty();
    if (thread == 0) shared.notes[ring.slot].tile = tile;
    ring.publish();
}
