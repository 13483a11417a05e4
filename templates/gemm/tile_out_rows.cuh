// Writes rows of a consumer warp's sums to d, straight from registers. Rows that are not live are never written.

// Writes row quad() + 8 half of strip i.
DEVICE void write_row(const Gemm& p, const Accumulator& acc, const Tile& tile, int i, int half) {
    const int row = tile.row + acc.row(i) + 8 * half + quad(), column = tile.column + acc.column;
    const bool live = row < tile.row + tile.rows;
    float results[TILES_N][2];
#pragma unroll
    for (int e = 0; e < 2 * TILES_N; ++e) results[e / 2][e % 2] = acc.sums[i][e / 2][2 * half + e % 2] * SUM_GAIN;

    if (adds_in_place(p)) {
        float* own = reinterpret_cast<float*>(p.d + p.d_strides.offset(tile.group, row)) + column + 2 * in_quad();
#pragma unroll
        for (int j = 0; j < TILES_N; ++j)
            if (live && column + 8 * j + 2 * in_quad() < N) add_to_pair(own + 8 * j, results[j]);
        return;
    }
    // All of the row's c is asked for before the first store, which no later load could pass.
#pragma unroll
    for (int j = 0; j < TILES_N; ++j)
        if (live) add_c(p, tile.group, row, column + 8 * j + 2 * in_quad(), results[j]);

    // Narrow outputs trade pairs within a quad, so that each lane stores 16 bytes.
    constexpr int TRADED = ALIGNED && OUT != Float::f32 ? TILES_N / 4 * 4 : 0;
    u32 pairs[4];
#pragma unroll
    for (int j = 0; j < TILES_N; ++j) {
        if (j >= TRADED) {
            if (live) store_run(p, tile.group, row, column + 8 * j + 2 * in_quad(), results[j]);
            continue;
        }
        pairs[j % 4] = pack_pair<OUT>(results[j][0], results[j][1]);
        if (j % 4 == 3) {
            transpose_in_quad(pairs);
            const int first = column + 8 * (j - 3 + in_quad());
            u8* to = p.d + p.d_strides.offset(tile.group, row) + 2 * column_in_d(first);
            if (live && first < N) store(reinterpret_cast<Words<4>*>(to), {pairs[0], pairs[1], pairs[2], pairs[3]});
        }
    }
}
