// The tile kernel's Hopper core: adds one stage to a warpgroup's sums, and releases it.
/*% include "hopper.cuh" %*/

constexpr float SUM_GAIN = 1;

// Only wgmma read what TMA wrote, and it has finished, so this needs no fence.
DEVICE void release(const Ring<STAGES>& ring) {
    sync_warp();
    if constexpr (PAIR > 1) {
        if (lane() < PAIR) mbarrier_arrive_cluster(ring.empty(), lane());
    } else {
        if (lane() == 0) mbarrier_arrive(ring.empty());
    }
}

DEVICE void multiply(Accumulator& acc, const Operands& operands, const Notes& notes, const Ring<STAGES>& ring, int rows) {
    constexpr int SPAN = StagedB::SPAN;
    const u8* b = operands.b + acc.column * 128;
    const auto top = [&](int i) { return acc.row(i) / 64 * 64; };
    const auto is_last = [&](int i) { return i == TILES_M - 1 || top(i + 1) >= rows; };
    if (top(0) >= rows) return release(ring);
#pragma unroll
    for (int i = 0; i < TILES_M; ++i) {
        if constexpr (BF16) {
            wgmma_start<true, 4>(acc.sums[i], operands.a + top(i) * 128, b, true);
            wgmma_wait<0>(acc.sums[i]);
            if (is_last(i)) release(ring);
        } else {
            float product[TILES_N][4], b_scales[WARP_N / SPAN];
            wgmma_start<false, 4>(product, operands.a + top(i) * 128, b, false);
            const float a_scales[2] = {notes.a.entries[0][acc.row(i) + quad()], notes.a.entries[0][acc.row(i) + quad() + 8]};
            const float* columns = &notes.b.entries[0][acc.column / SPAN];
            if constexpr (SPAN > 1) {
#pragma unroll
                for (int s = 0; s < WARP_N / SPAN; ++s) b_scales[s] = columns[s];
            }
            wgmma_wait<0>(product);
            if (SPAN > 1 && is_last(i)) release(ring);
#pragma unroll
            for (int j = 0; j < TILES_N; ++j)
#pragma unroll
                for (int e = 0; e < 4; ++e) {
                    const float b_scale = SPAN > 1 ? b_scales[8 * j / SPAN] : columns[8 * j + 2 * in_quad() + e % 2];
                    acc.sums[i][j][e] = fmaf(product[j][e], a_scales[e / 2] * b_scale, acc.sums[i][j][e]);
                }
            if (SPAN == 1 && is_last(i)) release(ring);
        }
        if (is_last(i)) break;
    }
}
