// The tiled product's mma.sync core: adds up a tile's stages in a warp's sums, and releases them.

// Where a token's 16-byte piece lies in a stage, such that runs of any length meet no bank conflict.
DEVICE u32 place_of_piece(u32 token, u32 piece) {
    return 2 * STAGE_K * token + 16 * (piece ^ piece / 8 % 2 * 2 ^ token % 2 * 5);
}

template <int TOKEN_TILES> DEVICE void multiply(Sums& sums, const Shared& shared, Ring<STAGES>& ring, int warp) {
    // Beside many sums, ptxas spills if it may work on two runs at once.
    constexpr int UNROLL = TILES * TOKEN_TILES > 12 ? 1 : 4;
#pragma unroll 1
    for (int stage = 0; stage < K_STAGES; ++stage, ring.advance()) {
        ring.wait_full();
#pragma unroll UNROLL
        for (u32 first_k = 0; first_k < STAGE_K; first_k += 4 * RUN_K) {
            const u32 k = first_k + in_quad() * RUN_K, byte = k * BITS / 8;
            Run runs[1][TILES][2];
#pragma unroll
            for (int at = 0; at < 2 * TILES; ++at) {
                const u32 row = tile_row_of(warp, at / 2, at % 2);
                const u8* values = shared.weights[ring.slot] + swizzled<STAGE_ROW_BYTES>(row, byte / 16) + byte % 16;
                const u8* entry = shared.scales[ring.slot] + row / SCALE_SPAN * ENTRY_BYTES;
                Run& run = runs[0][at / 2][at % 2];
                run.values = *reinterpret_cast<const Words<RUN_WORDS>*>(values);
                if (SCALE != ScaleType::none) run.scale = reinterpret_cast<const RawScale*>(entry)[k / RUN_SCALE_DEPTH];
            }
            const auto token_piece = [&](int j, int piece) {
                const u8* own = shared.tokens[ring.slot] + place_of_piece(quad(), k / 8 + piece);
                return *reinterpret_cast<const Words<4>*>(own + 8 * j * 2 * STAGE_K);
            };
            // With more tokens, widening is too small a share to be worth a second copy of the loop.
            if (MAY_HAVE_SMALL_SCALES && TOKEN_TILES <= 2 && has_small_scales(runs))
                multiply_run<TOKEN_TILES, true>(sums, runs[0], token_piece);
            else multiply_run<TOKEN_TILES>(sums, runs[0], token_piece);
        }
        ring.release();
    }
}

// Each height has its own loop, as a branch between two MMAs would leave the tensor cores idle.
template <int TOKEN_TILES = 1>
DEVICE void multiply_rows(Sums& sums, const Shared& shared, Ring<STAGES>& ring, int warp, int rows) {
    if constexpr (8 * TOKEN_TILES < BLOCK_M) {
        constexpr int NEXT = TOKEN_TILES + (TOKEN_TILES == 1 || (TOKEN_TILES >= 6 && TOKEN_TILES < 10) ? 1 : 2);
        if (rows > 8 * TOKEN_TILES) return multiply_rows<NEXT>(sums, shared, ring, warp, rows);
    }
    multiply<TOKEN_TILES>(sums, shared, ring, warp);
}
