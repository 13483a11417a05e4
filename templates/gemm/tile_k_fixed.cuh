// The tile kernel's range of K where K is compiled in: all of it, or this block's share in a cluster.

struct KRange {
    static constexpr bool IS_FIXED = true;
    static constexpr int MOST_BLOCKS = ceil_div(K_BLOCKS, SPLIT);

    const Tile& tile;

    DEVICE KRange(const Gemm&, const Tile& tile) : tile(tile) {}

    DEVICE KRange(const Gemm& p, const Tile& tile, const Notes&) : KRange(p, tile) {}
    DEVICE void tell(Notes&) const {}

    DEVICE int first() const { return K_BLOCKS * int(blockIdx.x % SPLIT) / SPLIT; }
    DEVICE int end() const { return K_BLOCKS * int(blockIdx.x % SPLIT + 1) / SPLIT; }
    DEVICE int blocks_with_scales() const { return K_BLOCKS; }
    DEVICE bool is_empty() const { return false; }

    DEVICE Place place(int block) const { return {block, SHARED_ROWS ? 0 : tile.group, tile.group}; }

    // The number that block 0 has in a row of these scales.
    template <class Source> DEVICE int scales_start() const { return 0; }
};
