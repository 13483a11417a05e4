// The mma.sync core for tokens in 16 bits.
/*% include "matmul/runs.cuh" %*/

constexpr int WARP_K = STAGE_K / WARPS_K, QUAD_K = 4 * RUN_K;  // a warp's share of a stage, and a quad's of that

// A run of bf16 is longer than one load.
DEVICE Words<RUN_WORDS> load_run(const WeightBoxes& boxes, u32 row, u32 first_k) {
    constexpr int LOAD_WORDS = clamp(RUN_WORDS, 1, 4);
    Words<RUN_WORDS> run;
#pragma unroll
    for (int w = 0; w < RUN_WORDS; w += LOAD_WORDS) {
        const u32 place = WeightBoxes::place(row, in_quad() * RUN_BYTES + 4 * w, first_k * BITS / 8);
        const auto part = *reinterpret_cast<const Words<LOAD_WORDS>*>(boxes.bytes + place);
#pragma unroll
        for (int i = 0; i < LOAD_WORDS; ++i) run.w[w + i] = part.w[i];
    }
    return run;
}

template <int COUNT, bool QUICK>
DEVICE void multiply_stage(Sums& sums, const Consumer& own, const RowScales (&scales)[TILES][2], int stage) {
    // Beside many sums there are registers for one run only.
    constexpr int RUNS = clamp(TILES * TOKEN_TILES > 8 ? 1 : TILES * RUN_WORDS > 4 ? 2 : 4, 1, WARP_K / QUAD_K);
    const int slot = own.ring.slot;
#pragma unroll
    for (int first = 0; first < WARP_K; first += RUNS * QUAD_K) {
        const auto k_of = [&](int r) { return u32(own.warp_k * WARP_K + first + r * QUAD_K); };
        Run runs[RUNS][TILES][2];
#pragma unroll
        for (int at = 0; at < RUNS * TILES * 2; ++at) {
            const int r = at / 2 / TILES, i = at / 2 % TILES, half = at % 2;
            const RawScale raw =
                scales[i][half].with_zero(own.shared.scales[slot], own.weight, stage, k_of(r), in_quad() * RUN_K);
            const u32 row = tile_row_of(own.warp_n, i, half, quad());
            runs[r][i][half] = {load_run(own.shared.weights[slot], row, k_of(r)), raw.scale, raw.zero};
        }
        multiply_runs<COUNT, QUICK>(sums, runs, [&](int r, int j, int piece) {
            const u32 place = TokenBoxes::place(quad(), 2 * (in_quad() * RUN_K + 8 * piece), 2 * k_of(r));
            return *reinterpret_cast<const Words<4>*>(own.shared.tokens[slot].bytes + place + 8 * j * 128);
        });
    }
}

template <int COUNT> DEVICE void multiply(Sums& sums, const Consumer& own) {
    const TileScales scales(own);
#pragma unroll 1
    for (int stage = own.job.first; stage < own.job.end; ++stage, own.ring.advance()) {
        own.ring.wait_full();
        // With many tokens, widening is too small a share to be worth a second copy of the loop for quick scales.
        by_quickest_way<COUNT <= 8>(scales.all_bits(own), [&](auto quick) {
            multiply_stage<COUNT, decltype(quick)::value>(sums, own, scales.rows, stage);
        });
        own.ring.release();
    }
}
