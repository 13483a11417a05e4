// The mma.sync core's fragments and products for an FP8 or bf16 A. A stage has four steps, each 32 bytes of A deep.

using StepsA = u32[4][4];
using StepsB = u32[4][2];
constexpr float SUM_GAIN = FP4 && !HARDWARE_A && !HARDWARE_B ? FP4_GAIN : 1;

// The four steps of 16-row strip i of A, whose strip 0 starts at `row`.
DEVICE void load_a(StepsA& a, const u8* tile, int row, int i) {
    const int own = FP4 ? swizzled<128>(row + quad(), in_quad() / 2) + in_quad() % 2 * 8
                        : swizzled<128>(row + lane() % 16, lane() / 16);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        const u8* from = tile + (own ^ 32 * step) + i * STRIP_ROWS * 128;
        if constexpr (FP4) {
            // A lane gets eight neighbouring FP4 values, and needs the eight FP8 values that meet them.
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const Words<2> run = *reinterpret_cast<const Words<2>*>(from + half * 8 * 128);
                a[step][half] = even_fp8(run.w[0], run.w[1]), a[step][2 + half] = odd_fp8(run.w[0], run.w[1]);
            }
        } else if constexpr (A_TRANSPOSED) {
            const int first = row + i * STRIP_ROWS, line = first / 64 * 64 + lane() / 16 * 8 + lane() % 8;
            ldmatrix_x4_trans(a[step], tile + swizzled<128>(line, first % 64 / 8 + lane() / 8 % 2) + step * 16 * 128);
        } else {
            ldmatrix_x4(a[step], from);
        }
    }
}

// The four steps of the eight columns of B from column + 8 j.
DEVICE void load_b(StepsB& b, const u8* tile, int column, int j) {
    u32 r[4];
    if constexpr (FP4) {
        ldmatrix_x4(r, tile + swizzled<64>(column + lane() % 8, lane() / 8) + j * 8 * 64);
#pragma unroll
        for (int step = 0; step < 4; ++step) b[step][0] = even_fp4(r[step]), b[step][1] = odd_fp4(r[step]);
    } else {
        const int own = swizzled<128>(column + lane() % 8, lane() / 8), chunk = column / 8 + j;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if constexpr (B_TRANSPOSED)
                ldmatrix_x4_trans(r, tile + swizzled<128>(chunk / 8 * 64 + lane(), chunk % 8) + half * 32 * 128);
            else ldmatrix_x4(r, tile + (own ^ 64 * half) + j * 8 * 128);
#pragma unroll
            for (int i = 0; i < 4; ++i) b[2 * half + i / 2][i % 2] = r[i];
        }
    }
}

template <int S> DEVICE void add_step(float (&d)[4], const StepsA& a, const StepsB& b, u32 a_bytes, u32 b_bytes) {
    if constexpr (BF16) mma_bf16(d, a[S], b[S]);
    else if constexpr (HARDWARE_A || HARDWARE_B)
        mma_scaled<false, FP4, BYTE<ScalesA, S>, BYTE<ScalesB, S>>(d, a[S], b[S], a_bytes, b_bytes);
    else mma_unscaled<false, FP4>(d, a[S], b[S]);
}
