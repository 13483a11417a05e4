// Which K blocks a group has, where the groups lie one after another along K.

struct GroupAlongK {
    // Even a group with no depth starts at a block that exists.
    int start, count;
    int words_before;  // of packed 128-deep scales, in which each group starts a new one

    // The depths are clamped: they cannot be checked before the launch. The whole warp calls this.
    DEVICE GroupAlongK(const int* depths, int group, int block_depth, int all_blocks) {
        const auto blocks_of = [&](int g) { return clamp(load(depths + g) / block_depth, 0, all_blocks); };
        int blocks = 0, words = 0;
        for (int g = lane(); g < group; g += 32) {
            const int own = blocks_of(g);
            blocks = min(blocks + own, all_blocks), words = min(words + ceil_div(own, 4), all_blocks);
        }
        const int before = warp_sum(blocks);
        // The shuffles also keep these minima apart. Where NVRTC 13 joins them in one VIMNMX3, it drops a sign.
        count = shuffle(clamp(all_blocks - before, 0, blocks_of(group)), 0);
        start = shuffle(min(before, all_blocks - 1), 0);
        words_before = warp_sum(words);
    }
};
