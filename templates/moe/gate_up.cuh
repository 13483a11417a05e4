// A block's share of one expert's first half, on up to eight tokens. An MMA tile holds eight gate rows and their eight
// up rows, so that one lane has both. With no gate it has 16 columns.

constexpr int WIDTH = GATED ? N / 2 : N, TILE_COLUMNS = GATED ? 8 : 16, ACROSS = N / (16 * TILES);
static_assert(WARPS == WARPS_K && TOKEN_TILES == 1 && N % (16 * TILES) == 0);

// For each place below `count`, it reads the token at token_at(place) and writes to row row_at(place) of `hidden`.
// That is bf16 [rows, WIDTH], since fp16 could overflow where the layer's result does not.
template <class TokenAt, class RowAt>
DEVICE void gate_up(const Weight& weight, int expert, int across, int count, TokenAt token_at, RowAt row_at, u8* hidden,
                    float limit, int warp, WarpSums& shared) {
    const int column = across * TILE_COLUMNS * TILES + quad();
    const auto row_of = [&](int tile, int part) {
        return INTERLEAVED ? 2 * (column + 8 * tile) + part : column + TILE_COLUMNS * tile + part * (GATED ? WIDTH : 8);
    };
    // The first warps finish the tiles. They ask for the factors now, so as not to wait later.
    constexpr int EACH = ceil_div(TILES, WARPS);
    RowFactors factors[EACH][2];
#pragma unroll
    for (int at = 0; at < 2 * EACH; ++at)
        if (warp < TILES)
            factors[at / 2][at % 2] =
                weight.load_factors(expert, row_of(warp + at / 2 * WARPS, at % 2), GATED ? at % 2 : 0);
    const u8* const tokens[1] = {token_at(min(quad(), count - 1))};

    Sums sums = {};
    add_product(sums, weight, expert, row_of, tokens, warp, [] {});
    shared.put(warp, sums);
    sync_block();
    if (warp >= TILES) return;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        const int tile = warp + i * WARPS;
        float total[4] = {};
        shared.add_up<WARPS>(total, 0, tile);
#pragma unroll
        for (int parity = 0; parity < 2; ++parity) {
            const float gate = weight.finish(factors[i][0]).of(total[parity]);
            const float up = weight.finish(factors[i][1]).of(total[2 + parity]);
            const int place = 2 * in_quad() + parity;
            if (place >= count) break;
            const int at = row_at(place) * WIDTH + column + TILE_COLUMNS * tile;
            store_float<Float::bf16>(hidden, at, GATED ? activate(gate, up, limit) : activate(gate));
            if (!GATED) store_float<Float::bf16>(hidden, at + 8, activate(up));
        }
    }
}
