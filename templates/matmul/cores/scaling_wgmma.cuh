// The Hopper core for weights whose sums are scaled in each stage. The tokens have 16 bits, or are FP8, whose sums
// must leave the tensor cores that often anyway, since those keep only 13 bits. While one warpgroup scales, the MMAs
// of the other run.
/*% include "matmul/cores/wgmma.cuh" %*/

static_assert((BITS == 8 || !QUANTISED) && STAGE_K == 128 && SCALE_DEPTH == 128);
constexpr int STEPS = QUANTISED ? 4 : 8;
// Loading the tokens' scales competes with the MMAs for shared memory. So a warp that has the registers for
// them loads them once for all its tiles, while its first MMAs run.
constexpr bool BY_STAGE = QUANTISED && !BY_ROW, HOLDS_COLUMNS = {{ plan.spare_registers >= plan.block_m // 4 }};
// ptxas overlooks that wgmma has rewritten a product, and joins two equal expressions of it. Those of two tiles are
// equal if both add to zeros, so with a single stage each tile gets registers of its own.
constexpr int PRODUCTS = K_STAGES > 1 ? 1 : TILES;

DEVICE void load_fragments(u32 (&a)[STEPS][4], const Consumer& own, int i, const RawScale (&raw)[2]) {
    if constexpr (QUANTISED) {
        const u32 row = tile_row_of(own.warp_n, i, lane() / 8 % 2, lane() % 8);
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
            ldmatrix_x4(a[step],
                        own.shared.weights[own.ring.slot].bytes + WeightBoxes::place(row, lane() / 16 * 16, 32 * step));
    } else {
        Picked<STEPS> picked;
        picked.load(own, i, 0);
        picked.widen(a);
        const PairFactors<false> factors(raw[0], raw[1]);
#pragma unroll
        for (int at = 0; at < 4 * STEPS; ++at) a[at / 4][at % 4] = factors.apply(a[at / 4][at % 4], at % 2);
    }
}

template <int COUNT> DEVICE void multiply(Sums& sums, const Consumer& own) {
    const TileScales scales(own);
    Ring<STAGES>& ring = own.ring;
#pragma unroll 1
    for (int stage = own.job.first; stage < own.job.end; ++stage, ring.advance()) {
        const u32 tokens = wait_for_tokens(own);
        const StageScales& staged = own.shared.scales[ring.slot];
        Words<2> held[COUNT];
        float products[PRODUCTS][COUNT][1][4];
#pragma unroll
        for (int i = 0; i < TILES; ++i) {
            u32 a[STEPS][4];
            auto& product = products[i % PRODUCTS];
            const auto raw = [&](int half) { return scales.rows[i][half].with_zero(staged, own.weight, stage, 0); };
            load_fragments(a, own, i, {raw(0), raw(1)});
            wgmma_fence(a);
#pragma unroll
            for (int step = 0; step < STEPS; ++step)
                wgmma_from_registers<COUNT>(product, 0, a[step], tokens_at(tokens, step), step > 0);
            wgmma_commit();
            float rows[2];
#pragma unroll
            for (int half = 0; half < 2; ++half) rows[half] = HAS_SCALES ? decode_scale(raw(half).scale) : 1.0f;
#pragma unroll
            for (int j = 0; BY_STAGE && HOLDS_COLUMNS && i == 0 && j < COUNT; ++j) held[j] = staged.of_tokens(j);
            wgmma_wait_groups<0>();
            pin_sums<COUNT>(product);
#pragma unroll
            for (int j = 0; j < COUNT; ++j) {
                const Words<2> columns = !BY_STAGE ? Words<2>{} : HOLDS_COLUMNS ? held[j] : staged.of_tokens(j);
#pragma unroll
                for (int e = 0; e < 4; ++e) {
                    // A lane's two rows are neighbours, unless one is a gate row and the other its up row.
                    const float row = rows[!GATED && SCALE_SPAN > 1 ? 0 : e / 2];
                    sums[j][i][e] =
                        fmaf(product[j][0][e], BY_STAGE ? row * as_float(columns.w[e % 2]) : row, sums[j][i][e]);
                }
            }
        }
        if (BY_ROW && stage == own.job.end - 1) scale_by_tokens<COUNT>(sums, staged);
        // The MMAs have consumed all that TMA wrote, so no fence is needed.
        mbarrier_arrive(ring.empty());
    }
}
