// Where the warps of a block meet to add up their sums, always in the same order.

using Sums = float[TOKEN_TILES][TILES][4];

DEVICE Words<4> as_words(const float (&x)[4]) { return {as_bits(x[0]), as_bits(x[1]), as_bits(x[2]), as_bits(x[3])}; }

DEVICE void add_words(float (&total)[4], const Words<4>& part) {
#pragma unroll
    for (int e = 0; e < 4; ++e) total[e] += as_float(part.w[e]);
}

// It has room for the sums of 32 tokens, so more take several rounds.
struct WarpSums {
    static constexpr int ROUND_TILES = clamp(TOKEN_TILES, 1, 4);
    Words<4> fragments[WARPS][ROUND_TILES][TILES][32];

    DEVICE void put(int warp, const Sums& sums, int first_token_tile = 0) {
#pragma unroll
        for (int at = 0; at < ROUND_TILES * TILES; ++at)
            if (const int j = first_token_tile + at / TILES; j < TOKEN_TILES)
                fragments[warp][at / TILES][at % TILES][lane()] = as_words(sums[j][at % TILES]);
    }

    // Adds one fragment of COUNT warps, from `first_warp` on. A barrier must lie between put() and this.
    template <int COUNT> DEVICE void add_up(float (&total)[4], int first_warp, int tile, int token_tile = 0) const {
#pragma unroll
        for (int w = 0; w < COUNT; ++w) add_words(total, fragments[first_warp + w][token_tile][tile][lane()]);
    }
};
