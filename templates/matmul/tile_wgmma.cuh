// The tiled product's Hopper core, for FP8 weights. They are widened in registers, and wgmma reads the tokens from
// shared memory itself. So k keeps its order, and a lane picks its pairs of weights one by one.
/*% include "common/hopper.cuh" %*/

static_assert(BITS == 8 && X == Float::bf16 && STAGE_K == 128 && SCALE_DEPTH == 128 && WGMMA_N == BLOCK_M);

// Where a token's 16-byte piece lies in a stage: in one of two swizzled tiles, each 64 elements deep.
DEVICE u32 place_of_piece(u32 token, u32 piece) { return piece / 8 * BLOCK_M * 128 + swizzled<128>(token, piece % 8); }

// While one warpgroup waits for its MMAs the other widens, which is enough to keep up with memory.
DEVICE void multiply_rows(Sums& sums, const Shared& shared, Ring<STAGES>& ring, int warp, int) {
#pragma unroll 1
    for (int stage = 0; stage < K_STAGES; ++stage, ring.advance()) {
        ring.wait_full();
        fence_proxy_async();  // cp.async wrote the tokens as ordinary stores do
        const u32 tokens = wgmma_descriptor(shared.tokens[ring.slot]);
#pragma unroll
        for (int i = 0; i < TILES; ++i) {
            u32 weights[8][4];
            float scales[2] = {1.0f, 1.0f}, product[BLOCK_M / 8][4];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const u32 row = tile_row_of(warp, i, half), own = swizzled<128>(row, 0) + 2 * in_quad();
#pragma unroll
                for (int at = 0; at < 16; ++at) {
                    const u8* pair = shared.weights[ring.slot] + (own ^ at / 2 * 16) + at % 2 * 8;
                    weights[at / 2][at % 2 * 2 + half] = widen_fp8_pair(*reinterpret_cast<const u16*>(pair));
                }
                const u8* entry = shared.scales[ring.slot] + row / SCALE_SPAN * ENTRY_BYTES;
                if (SCALE != ScaleType::none) scales[half] = decode_scale(*reinterpret_cast<const RawScale*>(entry));
            }
            wgmma_start_from_registers(product, weights, tokens);
            wgmma_wait<0>(product);
            if (i == TILES - 1) ring.release();
#pragma unroll
            for (int at = 0; at < BLOCK_M / 2; ++at)
                sums[i][at / 4][at % 4] = fmaf(product[at / 4][at % 4], scales[at % 4 / 2], sums[i][at / 4][at % 4]);
        }
    }
}
