// Results that are stored as they are. The including file gives their type OUT, and ALIGNED_OUT: whether their rows
// start and end on 16-byte boundaries.
/*% include "matmul/results/finished.cuh" %*/

struct Results {
    u8* out;
    i64 stride;   // in bytes
    float limit;  // of the activation
};

// Writes a warp's columns, eight tokens after eight. Stepping a pointer and a count leaves ptxas no offsets to work out
// early and hold in registers through the main loop.
struct TileWriter {
    u8* place;            // of this lane's first column, for its next token
    int tokens, columns;  // how many there are from that place on

    DEVICE TileWriter(const Results& to, const Tile& tile, int warp_n, int first_token = 0) {
        const int token = first_token + 2 * in_quad(), column = tile.column + first_own_column(warp_n, 0, quad());
        place = to.out + (tile.batch.first + token) * to.stride + column * bytes_of(OUT);
        tokens = tile.batch.rows - token, columns = COLUMNS - column;
        settle(place);
    }

    // Values are settled before their stores, which then need no branch around them.
    DEVICE void write_group(u8* row, int first, float (&values)[OWN], bool is_live) const {
        const u32 twist = twist_of(quad());
        if constexpr (ALIGNED_OUT && OWN > 1 && OUT != Float::f32) {
            const u32 low = pack_pair<OUT>(values[0], values[1 % OWN]);
            const u32 high = pack_pair<OUT>(values[2 % OWN], values[OWN - 1]);
            Words<(OWN + 1) / 2> words;
#pragma unroll
            for (int w = 0; w < OWN / 2; ++w)
                settle(words.w[w] = prmt(low, high, 0x3210 ^ 0x4444 * w ^ 0x2222 * twist));
            if (is_live && (COLUMNS % BLOCK_COLUMNS == 0 || first < columns))
                store(reinterpret_cast<decltype(words)*>(row + 2 * first), words);
        } else {
#pragma unroll
            for (int c = 0; c < OWN; ++c) {
                settle(values[c]);
                const int column = first + (c ^ twist);
                if (is_live && column < columns) store_float<OUT>(row, column, values[c]);
            }
        }
    }

    DEVICE void write_next(const Results& to, const TileFinish& finish, const float (&sums)[TILES][4]) {
#pragma unroll
        for (int at = 0; at < 2 * GROUPS; ++at) {
            const int group = at / 2, parity = at % 2;
            float values[OWN];
            finish.group(values, sums, group, parity, to.limit);
            u8* row = place + parity * to.stride;
            settle(row);  // the compiler would otherwise store a lane's words one by one
            write_group(row, group * 8 * OWN, values, parity < tokens);
        }
        place += 8 * to.stride, tokens -= 8;
    }
};

DEVICE void write_tile(const Results& to, const TileFinish& finish, const Tile& tile, int warp_n, const Sums& sums,
                       u8*) {
    TileWriter writer(to, tile, warp_n);
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) {
        if (8 * j >= tile.batch.rows) break;
        writer.write_next(to, finish, sums[j]);
    }
}
