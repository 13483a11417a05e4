// How a tile's rows, tokens and K are dealt out to the warps that multiply. The including file gives GATED and
// INTERLEAVED: whether a column of the result takes a gate row and an up row, and whether those alternate.

constexpr int BLOCK_M = {{ plan.block_m }}, TOKEN_TILES = BLOCK_M / 8, TILES = {{ plan.tiles }};
constexpr int WARPS_N = {{ plan.warps_n }}, WARPS_K = {{ plan.warps_k }}, WARPS = WARPS_N * WARPS_K;
constexpr int BLOCK_N = 16 * TILES * WARPS_N, HALF = BLOCK_N / 2;
constexpr int COLUMNS = GATED ? N / 2 : N, BLOCK_COLUMNS = GATED ? HALF : BLOCK_N;
/*% include "matmul/warp_sums.cuh" %*/

// Tokens that meet one matrix, and give the rows of the result from `first` on.
struct alignas(16) Batch { int expert, first, rows, unused; };

// A batch, and the BLOCK_COLUMNS columns of its result from `column` on.
struct Tile {
    Batch batch;
    int column;
};

constexpr u32 ACROSS = ceil_div(COLUMNS, BLOCK_COLUMNS);

// A band of batches goes through all columns before the next does, so that L2 holds its tokens.
template <class FindBatch> DEVICE Tile find_tile(u32 index, u32 batches, FindBatch find_batch) {
    constexpr u32 BAND = 8;
    const u32 top = index / (BAND * ACROSS) * BAND, height = min(BAND, batches - top), inside = index - top * ACROSS;
    return {find_batch(top + inside % height), int(inside / height * BLOCK_COLUMNS)};
}

// A tile's first half holds gate rows and its second their up rows, or else both hold neighbouring rows.
DEVICE int weight_row(int column, int tile_row) {
    if constexpr (GATED) {
        const int own = min(column + tile_row % HALF, COLUMNS - 1), part = tile_row / HALF;
        return INTERLEAVED ? 2 * own + part : own + part * COLUMNS;
    } else {
        return min(column + tile_row, N - 1);
    }
}

// From each GROUP of MMA tiles a lane gets OWN neighbouring columns, which it can store at once. Quads take theirs in
// different orders, so that the eight rows that a warp reads together lie in different banks.
constexpr int GROUP = TILES % 2 ? 1 : 2, GROUPS = TILES / GROUP, OWN = GATED ? GROUP : 2 * GROUP;

DEVICE u32 bank_of(u32 quad) { return 0x73516240 >> 4 * quad & 7; }
DEVICE u32 twist_of(u32 quad) { return bank_of(quad) % OWN; }

DEVICE u32 first_own_column(int warp_n, int group, u32 quad) {
    return (warp_n * GROUPS + group) * 8 * OWN + 8 * twist_of(quad) + bank_of(quad) / OWN * OWN;
}

// The tile's row that a quad puts on one half of MMA tile i.
DEVICE u32 tile_row_of(int warp_n, int i, int half, u32 quad) {
    const u32 own = GATED ? i % GROUP : i % GROUP * 2 + half;
    return first_own_column(warp_n, i / GROUP, quad) + (own ^ twist_of(quad)) + (GATED ? half * HALF : 0);
}

// The global scales and biases of a lane's rows.
struct TileFactors {
    RowFactors rows[TILES][2];

    DEVICE void load(const Weight& weight, const Tile& tile, int warp_n) {
#pragma unroll
        for (int at = 0; at < 2 * TILES; ++at) {
            const int row = weight_row(tile.column, tile_row_of(warp_n, at / 2, at % 2, quad()));
            rows[at / 2][at % 2] = weight.load_factors(tile.batch.expert, row, GATED ? at % 2 : 0);
        }
    }
};
