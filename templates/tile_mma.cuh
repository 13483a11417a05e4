// The tile kernel's mma.sync core: adds up a tile's stages in a warp's sums, and releases them.

// The four steps of a 16-row strip of A.
DEVICE void load_a(u32 (&a)[4][4], const u8* strip) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        if constexpr (FP4) {
            // A lane gets eight neighbouring FP4 values, and needs the eight FP8 values that meet them.
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int at = swizzled<128>(8 * half + quad(), 2 * step + in_quad() / 2) + in_quad() % 2 * 8;
                const Words<2> run = *reinterpret_cast<const Words<2>*>(strip + at);
                a[step][half] = even_fp8(run.w[0], run.w[1]), a[step][2 + half] = odd_fp8(run.w[0], run.w[1]);
            }
        } else {
            ldmatrix_x4(a[step], strip + swizzled<128>(lane() % 16, 2 * step + lane() / 16));
        }
    }
}

// The four steps of the eight columns of B from `column`.
DEVICE void load_b(u32 (&b)[4][2], const u8* tile, int column) {
    u32 r[4];
    if constexpr (FP4) {
        ldmatrix_x4(r, tile + column * 64 + swizzled<64>(lane() % 8, lane() / 8));
#pragma unroll
        for (int step = 0; step < 4; ++step) b[step][0] = even_fp4(r[step]), b[step][1] = odd_fp4(r[step]);
    } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if constexpr (B_TRANSPOSED)
                ldmatrix_x4_trans(r, tile + column / 64 * 64 * 128 + swizzled<128>(32 * half + lane(), column / 8 % 8));
            else ldmatrix_x4(r, tile + column * 128 + swizzled<128>(lane() % 8, 4 * half + lane() / 8));
#pragma unroll
            for (int i = 0; i < 4; ++i) b[2 * half + i / 2][i % 2] = r[i];
        }
    }
}

constexpr float SUM_GAIN = FP4 && !HARDWARE_A && !HARDWARE_B ? FP4_GAIN : 1;

DEVICE void multiply_stage(Accumulator& acc, const Operands& operands, const Notes& notes, const Ring<STAGES>& ring) {
    constexpr int SCALES_A = StagedA::IN_SOFTWARE, SCALES_B = StagedB::IN_SOFTWARE, SPAN = StagedB::SPAN;
    u32 a[TILES_M][4][4], a_bytes[TILES_M];
    float a_scales[TILES_M][4][2];
#pragma unroll
    for (int i = 0; i < TILES_M; ++i) {
        load_a(a[i], operands.a + acc.row(i) * 128);
        a_bytes[i] = HARDWARE_A ? u32(notes.a.entries[0][acc.row(i) + quad() + lane() % 2 * 8]) : UNIT_SCALES;
#pragma unroll
        for (int e = 0; e < 2 * SCALES_A; ++e) a_scales[i][e / 2][e % 2] = notes.a.entries[e / 2][acc.row(i) + quad() + e % 2 * 8];
    }

    u32 b_bytes = UNIT_SCALES;
    float b_scales[4][2];
#pragma unroll
    for (int j = 0; j < TILES_N; ++j) {
        u32 b[4][2];
        load_b(b, operands.b, acc.column + 8 * j);
        if (8 * j % SPAN == 0) {
            const int entry = acc.column / SPAN + 8 * j / SPAN;
            if constexpr (HARDWARE_B) b_bytes = notes.b.entries[0][entry + (SPAN == 1 ? quad() : 0)];
#pragma unroll
            for (int s = 0; s < SCALES_B; ++s) {
                if constexpr (SPAN == 1) {
                    const auto both = *reinterpret_cast<const Words<2>*>(&notes.b.entries[s][entry + 2 * in_quad()]);
                    b_scales[s][0] = as_float(both.w[0]), b_scales[s][1] = as_float(both.w[1]);
                } else {
                    b_scales[s][0] = b_scales[s][1] = notes.b.entries[s][entry];
                }
            }
        }
        if (j == TILES_N - 1) ring.release();
#pragma unroll
        for (int i = 0; i < TILES_M; ++i) {
            const auto mma = [&](float (&d)[4], auto step) {
                constexpr int S = decltype(step)::value;
                constexpr int BYTE_A = ScalesA::PER_BLOCK == 4 ? S : 0, BYTE_B = ScalesB::PER_BLOCK == 4 ? S : 0;
                if constexpr (BF16) mma_bf16(d, a[i][S], b[S]);
                else if constexpr (HARDWARE_A || HARDWARE_B) mma_scaled<FP4, BYTE_A, BYTE_B>(d, a[i][S], b[S], a_bytes[i], b_bytes);
                else mma_unscaled<false, FP4>(d, a[i][S], b[S]);
            };
            add_scaled<SCALES_A, SCALES_B>(
                acc.sums[i][j], mma, [&](int half, int step) { return a_scales[i][step][half]; },
                [&](int parity, int step) { return b_scales[step][parity]; });
        }
    }
}

DEVICE void multiply(Accumulator& acc, const Shared& shared, Ring<STAGES>& ring, int rows) {
    const bool live = acc.row(0) < rows;
#pragma unroll 1
    for (int block = first_block(); block < end_block(); ++block, ring.advance()) {
        ring.wait_full();
        if (live) multiply_stage(acc, shared.operands[ring.slot], shared.notes[ring.slot], ring);
        else ring.release();
    }
}
