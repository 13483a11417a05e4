// The tile kernel's range of K where the groups lie one after another along it, and `layout` has their depths.
// A group with no depth still takes one stage, which tells the consumers its tile, and is not multiplied.

struct KRange {
    static constexpr bool IS_FIXED = false;
    static constexpr int MOST_BLOCKS = 1 << 30;

    int start, count, first_word;

    // Values from the device are clamped: they cannot be checked before the launch. The whole warp calls this.
    DEVICE KRange(const Gemm& p, const Tile& tile) {
        constexpr int DEPTH = BF16 ? 64 : 128;
        const auto blocks_of = [&](int group) { return clamp(load(p.layout + group) / DEPTH, 0, p.k_count); };
        int blocks = 0, words = 0;
        for (int group = lane(); group < tile.group; group += 32) {
            const int own = blocks_of(group);
            blocks = min(blocks + own, p.k_count), words = min(words + ceil_div(own, 4), p.k_count);
        }
        const int before = warp_sum(blocks);
        // The shuffles also keep these minima apart. Where NVRTC 13 joins them in one VIMNMX3, it drops a sign.
        count = shuffle(clamp(p.k_count - before, 0, blocks_of(tile.group)), 0);
        start = shuffle(min(before, p.k_count - 1), 0);
        first_word = min(int(warp_sum(words)), p.k_words - ceil_div(end(), 4));
    }

    DEVICE int first() const { return 0; }
    DEVICE int end() const { return max(count, 1); }
    DEVICE int blocks_with_scales() const { return end(); }
    DEVICE bool is_empty() const { return count == 0; }

    DEVICE Place place(int block) const { return {start + block, 0, 0}; }

    template <class Source> DEVICE int scales_start() const {
        return Source::FOUR_BLOCKS_A_WORD ? 4 * first_word : start;
    }
};
