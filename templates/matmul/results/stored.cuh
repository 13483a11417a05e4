// Results that are stored as they are. The including file gives their type OUT, and ALIGNED_OUT: whether their rows
// start and end on 16-byte boundaries.
/*% include "matmul/results/finished.cuh" %*/

struct Results {
    u8* out;
    i64 stride;   // in bytes
    float limit;  // of the activation
};

DEVICE void store_own_columns(u8* row, int column, const float (&values)[OWN]) {
    const u32 twist = twist_of(quad());
    if constexpr (ALIGNED_OUT && OWN > 1 && OUT != Float::f32) {
        const u32 low = pack_pair<OUT>(values[0], values[1 % OWN]);
        const u32 high = pack_pair<OUT>(values[2 % OWN], values[OWN - 1]);
        Words<(OWN + 1) / 2> words;
#pragma unroll
        for (int w = 0; w < OWN / 2; ++w) words.w[w] = prmt(low, high, 0x3210 ^ 0x4444 * w ^ 0x2222 * twist);
        if (COLUMNS % BLOCK_COLUMNS == 0 || column < COLUMNS)
            store(reinterpret_cast<decltype(words)*>(row + 2 * column), words);
    } else {
#pragma unroll
        for (int c = 0; c < OWN; ++c)
            if (column + (c ^ twist) < COLUMNS) store_float<OUT>(row, column + (c ^ twist), values[c]);
    }
}

// Writes a warp's columns, eight tokens after eight. Stepping a pointer and a count leaves ptxas no offsets to work out
// early and hold in registers through the main loop.
struct TileWriter {
    u8* row;
    int left, column;  // the tokens from this lane's next on

    DEVICE TileWriter(const Results& to, const Tile& tile, int warp_n, int first_token = 0)
        : row(to.out + (tile.batch.first + first_token + 2 * in_quad()) * to.stride),
          left(tile.batch.rows - first_token - 2 * in_quad()),
          column(tile.column + first_own_column(warp_n, 0, quad())) {}

    DEVICE void write_next(const Results& to, const Weight& weight, const TileFactors& factors,
                           const float (&sums)[TILES][4]) {
#pragma unroll
        for (int at = 0; at < 2 * GROUPS; ++at) {
            const int group = at / 2, parity = at % 2;
            float values[OWN];
            finish_group(values, to, weight, factors, sums, group, parity);
            if (parity < left) store_own_columns(row + parity * to.stride, column + group * 8 * OWN, values);
        }
        row += 8 * to.stride, left -= 8;
    }
};

DEVICE void write_tile(const Results& to, const Weight& weight, const TileFactors& factors, const Tile& tile,
                       int warp_n, const Sums& sums, u8*) {
    TileWriter writer(to, tile, warp_n);
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) {
        if (8 * j >= tile.batch.rows) break;
        writer.write_next(to, weight, factors, sums[j]);
    }
}
