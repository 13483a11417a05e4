// Sums over a split K, always in the same order: no atomics and no workspace.

// Each of a cluster's BLOCKS blocks holds PARTS partial sums of one ROWS x COLUMNS tile.
template <int BLOCKS, int PARTS, int ROWS, int COLUMNS> struct alignas(16) Partials {
    float sums[PARTS][ROWS][COLUMNS + 4];  // the padding spreads rows over the banks

    // Every thread calls this between writing and add_up().
    static DEVICE void publish() {
        if constexpr (BLOCKS > 1) sync_cluster();
        else sync_block();
    }

    // And this before the memory is reused or the block exits.
    static DEVICE void release() {
        if constexpr (BLOCKS > 1) sync_cluster_relaxed();
        else sync_block();
    }

    // The first WARPS warps of each block share out the first `rows` rows, and call write(row, column, four sums).
    template <int WARPS, class Write> DEVICE void add_up(int warp, int rows, Write write) const {
        constexpr int ACROSS = COLUMNS / 4, STEP = BLOCKS * WARPS * 32, EACH = ceil_div(ROWS * ACROSS, STEP);
        const int first = (warp * BLOCKS + blockIdx.x % BLOCKS) * 32 + lane(), count = rows * ACROSS;
        if (first >= count) return;
        // All loads come before any store, so that their latencies overlap.
        float totals[EACH][4] = {};
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            const u32 at = min(first + i * STEP, count - 1);
#pragma unroll(BLOCKS * PARTS <= 40 ? BLOCKS * PARTS : 16)  // more loads at once would spill
            for (int source = 0; source < BLOCKS * PARTS; ++source) {
                const auto* from =
                    reinterpret_cast<const Words<4>*>(&sums[source % PARTS][at / ACROSS][at % ACROSS * 4]);
                const Words<4> part = BLOCKS > 1 ? load_cluster(from, source / PARTS) : *from;
#pragma unroll
                for (int e = 0; e < 4; ++e) totals[i][e] += as_float(part.w[e]);
            }
        }
#pragma unroll
        for (int i = 0; i < EACH; ++i)
            if (const int at = first + i * STEP; at < count) write(at / ACROSS, at % ACROSS * 4, totals[i]);
    }
};
