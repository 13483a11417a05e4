// The tile kernel's range of K where each group adds up the products of a run of matrices, the slices, with no scales.
// A group with no slice still takes one stage, which tells the consumers its tile, and is not multiplied.

struct KRange {
    static constexpr bool IS_FIXED = false;
    static constexpr int MOST_BLOCKS = 1 << 30;

    int first_slice, slices;

    DEVICE KRange(const Gemm& p, const Tile& tile) {
        const int each = p.k_count / p.groups, spare = p.k_count % p.groups;
        first_slice = min(tile.group * each + min(tile.group, spare), p.k_count - 1);
        slices = each + (tile.group < spare);
    }

    DEVICE KRange(const Gemm& p, const Tile& tile, const Notes&) : KRange(p, tile) {}
    DEVICE void tell(Notes&) const {}

    DEVICE int first() const { return 0; }
    DEVICE int end() const { return max(slices * K_BLOCKS, 1); }
    DEVICE int blocks_with_scales() const { return end(); }
    DEVICE bool is_empty() const { return slices == 0; }

    DEVICE Place place(int block) const {
        const int slice = first_slice + block / K_BLOCKS;
        return {block % K_BLOCKS, slice, slice};
    }

    template <class Source> DEVICE int scales_start() const { return 0; }
};
