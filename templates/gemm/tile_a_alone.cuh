// The tile kernel's loader of A for a block that loads all of its own tile.

DEVICE int a_rows_loaded(const Gemm& p) { return p.height; }

DEVICE void start_loading_a(const TensorMap* map, u8* to, Mbarrier* full, const Tile& tile, const Place& at, int) {
    if constexpr (A_TRANSPOSED) {
        for (int m = 0; m < BLOCK_M; m += 64)
            tma_load(to + m * 128, map, full, 2 * (tile.row + m), at.block * 64, at.a_matrix);
    } else {
        tma_load(to, map, full, at.block * A_BLOCK_BYTES, tile.row, at.a_matrix);
    }
}
