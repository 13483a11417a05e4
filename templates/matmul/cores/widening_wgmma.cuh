// The Hopper core for tokens in 16 bits, where no scale multiplies a partial sum. While the MMAs of one tile run over
// 64 elements, the warp widens the next 64.
/*% include "matmul/cores/wgmma.cuh" %*/

constexpr int TURNS = STAGE_K / 64 * TILES;
constexpr bool LOADS_AHEAD = {{ plan.spare_registers >= 40 }}, OVERLAPS_STAGES = {{ plan.overlaps_stages }};
constexpr int OWN_K = SCALE_DEPTH < 64 ? 16 : 0;  // how far apart the lanes of a quad look for their scales
static_assert(!SCALES_SUMS);

// Lane t of each quad has the factors for step t.
template <bool QUICK> DEVICE void scale_fragments(u32 (&a)[4][4], RawScale top, RawScale bottom) {
    const PairFactors<QUICK> own(top, bottom);
    PairFactors<QUICK> now = own;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        if (Format::SCALES_VALUES && SCALE_DEPTH < 64 && 16 * step % SCALE_DEPTH == 0) {
            now.factors = shuffle(own.factors, lane() & ~3 | step);
            if (HAS_ZEROS) now.offsets = shuffle(own.offsets, lane() & ~3 | step);
        }
#pragma unroll
        for (int r = 0; r < 4; ++r) a[step][r] = now.apply(a[step][r], r % 2);
    }
}

// `in_use` is the barrier that frees the stage before, if that stage's last MMAs are still in flight.
template <int COUNT, bool QUICK>
DEVICE void multiply_stage(Sums& sums, const Consumer& own, const RowScales (&scales)[TILES][2], int stage, u32 tokens,
                           Mbarrier* in_use) {
    Picked<4> picked[TURNS];
    RawScale raw[TURNS][2];
    const auto load_turn = [&](int turn) {
        picked[turn].load(own, turn % TILES, turn / TILES * 64);
#pragma unroll
        for (int half = 0; half < 2; ++half)
            raw[turn][half] = scales[turn % TILES][half].with_zero(own.shared.scales[own.ring.slot], own.weight, stage,
                                                                   turn / TILES * 64, OWN_K * in_quad());
    };
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        if (!LOADS_AHEAD || turn == 0) load_turn(turn);
        if (LOADS_AHEAD && turn + 1 < TURNS) load_turn(turn + 1);
        u32 a[4][4];
        picked[turn].widen(a);
        scale_fragments<QUICK>(a, raw[turn][0], raw[turn][1]);

        wgmma_fence(a);
#pragma unroll
        for (int step = 0; step < 4; ++step)
            wgmma_from_registers<COUNT>(sums, turn % TILES, a[step], tokens_at(tokens, turn / TILES * 4 + step), true);
        wgmma_commit();
        if (OVERLAPS_STAGES || (turn > 0 && turn + 1 < TURNS)) wgmma_wait_groups<1>();
        if (OVERLAPS_STAGES && turn == 0 && in_use) mbarrier_arrive(in_use);
    }
    if (!OVERLAPS_STAGES) wgmma_wait_groups<0>(), pin_sums<COUNT>(sums);
}

// A stage is freed when its MMAs have consumed all that TMA wrote, so no fence is needed.
template <int COUNT> DEVICE void multiply(Sums& sums, const Consumer& own) {
    const TileScales scales(own);
    Mbarrier* in_use = nullptr;
#pragma unroll 1
    for (int stage = own.job.first; stage < own.job.end; ++stage, own.ring.advance()) {
        const u32 tokens = wait_for_tokens(own);
        by_quickest_way<COUNT <= 16 && LOADS_AHEAD>(scales.all_bits(own), [&](auto quick) {
            multiply_stage<COUNT, decltype(quick)::value>(sums, own, scales.rows, stage, tokens, in_use);
        });
        in_use = own.ring.empty();
        if (!OVERLAPS_STAGES) mbarrier_arrive(in_use);
    }
    if (OVERLAPS_STAGES) wgmma_wait_groups<0>(), pin_sums<COUNT>(sums), mbarrier_arrive(in_use);
}
