// The tile kernel's mma.sync core: adds up a tile's stages in a warp's sums, and releases them.

// Addresses are a lane's own offset, XOR a step, plus a constant. Spelt otherwise, ptxas keeps a register for each.
constexpr int STRIP_ROWS = 16 * WARPS_M;

// Which byte of a row's UE8M0 scales serves step S, and what holds those bytes in registers.
template <class Source, int S> constexpr int BYTE = Source::PER_BLOCK == 4 ? S : 0;
using ScaleBytes = Choose<NVFP4, Words<2>, u32>::Type;

// This gives load_a(), load_b() and add_step(), and the SUM_GAIN by which finished sums are multiplied.
/*% include "gemm/tile_steps_" ~ plan.steps ~ ".cuh" %*/

// Only entries that are floats are read so, but the loops that do it must compile for the others too.
DEVICE float float_at(const void* entry) { return *static_cast<const float*>(entry); }

DEVICE void multiply_stage(Accumulator& acc, const Operands& operands, const Notes& notes, const Ring<STAGES>& ring) {
    constexpr int SCALES_A = WHOLE_ROWS ? 0 : StagedA::IN_SOFTWARE, SCALES_B = WHOLE_ROWS ? 0 : StagedB::IN_SOFTWARE;
    constexpr int SPAN = StagedB::SPAN;
    const auto* rows_scales = notes.a.entries + acc.row(0) + quad();
    const int own_column = HARDWARE_B ? quad() : 2 * in_quad();
    const auto* columns_scales = notes.b.entries + acc.column / SPAN + (SPAN == 1 ? own_column : 0);

    StepsA a[TILES_M];
    ScaleBytes a_bytes[TILES_M];
    float a_scales[TILES_M][4][2];
#pragma unroll
    for (int i = 0; i < TILES_M; ++i) {
        load_a(a[i], operands.a, acc.row(0), i);
        a_bytes[i] = HARDWARE_A ? ScaleBytes(rows_scales[lane() % 2 * 8 + i * STRIP_ROWS]) : ScaleBytes{UNIT_SCALES};
#pragma unroll
        for (int e = 0; e < 2 * SCALES_A; ++e)
            a_scales[i][e / 2][e % 2] = float_at(rows_scales + e / 2 * BLOCK_M + i * STRIP_ROWS + e % 2 * 8);
    }

    ScaleBytes b_bytes{UNIT_SCALES};
    float b_scales[4][2];
#pragma unroll
    for (int j = 0; j < TILES_N; ++j) {
        StepsB b;
        load_b(b, operands.b, acc.column, j);
        if (8 * j % SPAN == 0) {
            if constexpr (HARDWARE_B) b_bytes = columns_scales[8 * j / SPAN];
#pragma unroll
            for (int s = 0; s < SCALES_B; ++s) {
                const auto* entry = columns_scales + s * StagedB::COUNT + 8 * j / SPAN;
                if constexpr (SPAN == 1) {
                    const auto both = *reinterpret_cast<const Words<2>*>(entry);
                    b_scales[s][0] = as_float(both.w[0]), b_scales[s][1] = as_float(both.w[1]);
                } else {
                    b_scales[s][0] = b_scales[s][1] = float_at(entry);
                }
            }
        }
        if (j == TILES_N - 1 && !WHOLE_ROWS) ring.release();
#pragma unroll
        for (int i = 0; i < TILES_M; ++i) {
            const auto mma = [&](float (&d)[4], auto step) {
                add_step<decltype(step)::value>(d, a[i], b, a_bytes[i], b_bytes);
            };
            add_scaled<SCALES_A, SCALES_B>(
                acc.sums[i][j], mma, [&](int half, int step) { return a_scales[i][step][half]; },
                [&](int parity, int step) { return b_scales[step][parity]; });
        }
    }
}

DEVICE void multiply(Accumulator& acc, const Shared& shared, Ring<STAGES>& ring, const KRange& k, int rows) {
    const bool live = acc.row(0) < rows;
#pragma unroll 1
    for (int block = k.first(); block < k.end(); ++block, ring.advance()) {
        ring.wait_full();
        if (live) multiply_stage(acc, shared.operands[ring.slot], shared.notes[ring.slot], ring);
        if (WHOLE_ROWS && block == k.end() - 1) scale_whole_rows(acc, shared.notes[ring.slot]);
        if (WHOLE_ROWS || !live) ring.release();
    }
}
