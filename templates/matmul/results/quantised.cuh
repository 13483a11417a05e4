// Results that are quantised for the next product. A tile's columns are whole blocks of each token. A block's scale
// needs all its columns, so they change hands through shared memory, 16 tokens at a time.
/*% include "matmul/results/finished.cuh" %*/
/*% set form = plan.tokens %*/
/*% include "quantise/rows.cuh" %*/

static_assert(BLOCK_COLUMNS % 128 == 0 && GROUPS == 1 && WARPS_N == 8 && WARPS_K == 1 && BLOCK_M % 16 == 0);

struct Results {
    QuantisedRows rows;
    float limit;  // of the activation
};

using Exchange = float[16][BLOCK_COLUMNS + 4];  // the padding spreads tokens over the banks
static_assert(sizeof(Exchange) == {{ plan.exchange_bytes }}, "the plan's exchange_bytes disagrees with Exchange");

DEVICE void write_tile(const Results& to, const TileFinish& finish, const Tile& tile, int warp_n, const Sums& sums,
                       u8* memory) {
    Exchange& exchange = *reinterpret_cast<Exchange*>(memory);
    const int own_token = 2 * warp_n + lane() / 16, own_column = lane() % 16 * 8;
#pragma unroll
    for (int first = 0; first < BLOCK_M; first += 16) {
        if (first >= tile.batch.rows) break;
        float values[4][OWN];
#pragma unroll
        for (int at = 0; at < 4; ++at) finish.group(values[at], sums[first / 8 + at / 2], 0, at % 2, to.limit);
        sync_named(1, 32 * WARPS);
#pragma unroll
        for (int at = 0; at < 4 * OWN; ++at) {
            const int c = at % OWN, token = at / OWN / 2 * 8 + 2 * in_quad() + at / OWN % 2;
            exchange[token][first_own_column(warp_n, 0, quad()) + (c ^ twist_of(quad()))] = values[at / OWN][c];
        }
        sync_named(1, 32 * WARPS);

#pragma unroll
        for (int block = 0; block < BLOCK_COLUMNS; block += 128) {
            if (block && tile.column + block >= COLUMNS) break;
            // The columns past the end are the next product's padding, which must be zeros.
            const int column = block + own_column;
            const bool is_real = COLUMNS % 128 == 0 || tile.column + column < COLUMNS;
            float x[8];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const Words<4> four = *reinterpret_cast<const Words<4>*>(&exchange[own_token][column + 4 * half]);
#pragma unroll
                for (int e = 0; e < 4; ++e) x[4 * half + e] = is_real ? as_float(four.w[e]) : 0.0f;
            }
            to.rows.write_block(tile.batch.first + first + own_token, tile.column + column, x,
                                first + own_token < tile.batch.rows);
        }
    }
}
