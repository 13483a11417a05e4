// The tile kernel's range of K where the groups lie one after another along it, and `layout` has their depths.
// A group with no depth still takes one stage, which tells the consumers its tile, and is not multiplied.
/*% include "gemm/group_along_k.cuh" %*/

struct KRange {
    static constexpr bool IS_FIXED = false;
    static constexpr int MOST_BLOCKS = 1 << 30;

    int start = 0, count, first_word = 0;

    DEVICE KRange(const Gemm& p, const Tile& tile) {
        const GroupAlongK group(p.layout, tile.group, BF16 ? 64 : 128, p.k_count);
        start = group.start, count = group.count;
        first_word = min(group.words_before, p.k_words - ceil_div(end(), 4));
    }

    // Consumers need only the count, and reading the depths again would leave the tensor cores idle.
    DEVICE KRange(const Gemm&, const Tile&, const Notes& notes) : count(shuffle(notes.k_blocks, 0)) {}
    DEVICE void tell(Notes& notes) const { notes.k_blocks = count; }

    DEVICE int first() const { return 0; }
    DEVICE int end() const { return max(count, 1); }
    DEVICE int blocks_with_scales() const { return end(); }
    DEVICE bool is_empty() const { return count == 0; }

    DEVICE Place place(int block) const { return {STACKED ? block : start + block, 0, 0}; }

    template <class Source> DEVICE int scales_start() const {
        return Source::FOUR_BLOCKS_A_WORD ? 4 * first_word : start;
    }
};
