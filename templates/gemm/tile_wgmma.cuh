// The tile kernel's Hopper core: adds up a tile's stages in a warpgroup's sums, and releases them.
/*% include "common/hopper.cuh" %*/

constexpr float SUM_GAIN = 1;
constexpr int RUN = {{ plan.run }};  // stages whose MMAs overlap the scaling of the one before

// Only wgmma read what TMA wrote, and it has finished for the whole warp. So this needs no fence, and one lane can
// tell the other block of a pair, which writes nothing else here.
DEVICE void release(Mbarrier* empty) {
    mbarrier_arrive(empty);
    if (PAIR > 1 && lane() == 0) mbarrier_arrive_cluster(empty, 1 - blockIdx.x % 2);
}

// Where a warpgroup's operands are in slot 0. The shuffles stop ptxas from working that out again for each stage.
struct Descriptors {
    u32 a, b;

    DEVICE Descriptors(const Shared& shared, const Accumulator& acc)
        : a(shuffle(wgmma_descriptor(shared.operands[0].a + acc.row(0) / 64 * 64 * 128, A_TRANSPOSED), 0)),
          b(shuffle(wgmma_descriptor(shared.operands[0].b + acc.column * 128, B_TRANSPOSED), 0)) {}

    DEVICE void start(float (&d)[TILES_N][4], int slot, int strip, bool add) const {
        const u32 offset = slot * u32(sizeof(Operands) / 16);
        wgmma_start<BF16, 4>(d, a + offset + strip * WARPS_M * 128, b + offset, add);
    }
};

// One strip's product for one stage, on its way to the sums.
struct Product {
    static constexpr int SPAN = StagedB::SPAN;
    float sums[TILES_N][4], a_scales[2], b_scales[ceil_div(WARP_N, SPAN)];
    const float* columns;
    Mbarrier* empty;

    DEVICE void start(Accumulator& acc, int strip, const Descriptors& from, const Shared& shared,
                      const Ring<STAGES>& ring) {
        empty = ring.empty();
        if constexpr (BF16) return from.start(acc.sums[strip], ring.slot, strip, true);
        from.start(sums, ring.slot, strip, false);
        sync_warp();  // ptxas would otherwise put the loads below between the MMAs, and stall them
        const Notes& notes = shared.notes[ring.slot];
        columns = notes.b.entries + acc.column / SPAN;
#pragma unroll
        for (int half = 0; half < 2; ++half)
            a_scales[half] = (notes.a.entries + acc.row(0) + quad())[strip * 16 * WARPS_M + 8 * half];
#pragma unroll
        for (int s = 0; SPAN > 1 && s < WARP_N / SPAN; ++s) b_scales[s] = columns[s];
    }

    // PENDING products were started after this one.
    template <int PENDING> DEVICE void finish(float (&to)[TILES_N][4], bool frees_stage) {
        wgmma_wait<PENDING>(BF16 ? to : sums);
        if (frees_stage && SPAN > 1) release(empty);
#pragma unroll
        for (int e = 0; !BF16 && e < 4 * TILES_N; ++e) {
            const int j = e / 4;
            const float b_scale = SPAN > 1 ? b_scales[8 * j / SPAN] : columns[8 * j + 2 * in_quad() + e % 2];
            to[j][e % 4] = fmaf(sums[j][e % 4], a_scales[e % 4 / 2] * b_scale, to[j][e % 4]);
        }
        if (frees_stage && SPAN == 1) release(empty);
    }
};

template <int STRIPS>
DEVICE void multiply_strips(Accumulator& acc, const Shared& shared, Ring<STAGES>& ring, const KRange& k) {
    const Descriptors from(shared, acc);
    int left = k.end() - k.first();
    if constexpr (RUN > 1 && STRIPS == 1) {
        // Each run ends with none in flight: ptxas serialises MMAs that cross the end of a loop.
#pragma unroll 1
        for (; left >= RUN; left -= RUN) {
            Product products[2];
#pragma unroll
            for (int s = 0; s < RUN; ++s, ring.advance()) {
                ring.wait_full();
                products[s % 2].start(acc, 0, from, shared, ring);
                if (s) products[1 - s % 2].finish<1>(acc.sums[0], true);
            }
            products[1 - RUN % 2].finish<0>(acc.sums[0], true);
        }
    }
    // Unrolled, the wait for the next stage overlaps this one's scaling.
    constexpr int UNROLL = RUN > 1 || STRIPS < TILES_M || StagedB::SPAN == 1 ? 1 : 4;
#pragma unroll UNROLL
    for (; left > 0; --left, ring.advance()) {
        ring.wait_full();
        if constexpr (STRIPS == 0) release(ring.empty());
#pragma unroll
        for (int i = 0; i < STRIPS; ++i) {
            Product product;
            product.start(acc, i, from, shared, ring);
            product.finish<0>(acc.sums[i], i == STRIPS - 1);
        }
    }
}

// With scales of whole rows, the sums stay in the tensor cores for a few stages. Those keep only 13 bits, so not longer.
DEVICE void multiply_whole_rows(Accumulator& acc, const Shared& shared, Ring<STAGES>& ring, const KRange& k) {
    const Descriptors from(shared, acc);
    int left = k.end() - k.first();
    const auto add_stages = [&](auto count) {
        float product[TILES_N][4];
        int slot = 0;
#pragma unroll
        for (int s = 0; s < count.value; ++s, ring.advance()) {
            ring.wait_full();
            from.start(product, ring.slot, 0, s > 0);
            if (s) wgmma_wait_groups<1>(), release(&ring.barriers.empty[slot]);
            slot = ring.slot;
        }
        Mbarrier* const in_use = &ring.barriers.empty[slot];
        wgmma_wait<0>(product);
        left -= count.value;
        if (left) release(in_use);
#pragma unroll
        for (int e = 0; e < 4 * TILES_N; ++e) acc.sums[0][e / 4][e % 4] += product[e / 4][e % 4];
        if (!left) scale_whole_rows(acc, shared.notes[slot]), release(in_use);
    };
#pragma unroll 1
    while (left >= 4) add_stages(Int<4>());
#pragma unroll 1
    while (left) add_stages(Int<1>());
}

// Each number of live strips has its own loop: any branch between two MMAs leaves the tensor cores idle.
DEVICE void multiply(Accumulator& acc, const Shared& shared, Ring<STAGES>& ring, const KRange& k, int rows) {
    static_assert(TILES_M <= 2);
    if constexpr (WHOLE_ROWS) multiply_whole_rows(acc, shared, ring, k);
    else if (acc.row(TILES_M - 1) / 64 * 64 < rows) multiply_strips<TILES_M>(acc, shared, ring, k);
    else if (TILES_M == 2 && acc.row(0) / 64 * 64 < rows) multiply_strips<1>(acc, shared, ring, k);
    else multiply_strips<0>(acc, shared, ring, k);
}
