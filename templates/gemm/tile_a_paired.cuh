// The tile kernel's loader of A on Hopper, where each block of a pair loads half of the rows for both.

// Each half is whole groups of eight rows, as the swizzle needs. The tensor map's box is one half.
DEVICE int a_rows_loaded(const Gemm& p) { return ceil_div(p.height, 16) * 16; }

DEVICE void start_loading_a(const TensorMap* map, u8* to, Mbarrier* full, const Tile& tile, const Place& at,
                            int rows) {
    const int half = blockIdx.x % 2 * (rows / 2);
    if constexpr (A_TRANSPOSED) {
        for (int m = half; m < half + BLOCK_M / 2; m += 64)
            tma_load_pair(to + m * 128, map, full, 2 * (tile.row + m), at.block * 64, at.a_matrix);
    } else {
        tma_load_pair(to + half * 128, map, full, at.block * 128, tile.row + half, at.a_matrix);
    }
}
