// How the producers copy a weight's scales and zero points into the stages that stage.cuh lays out.

DEVICE void copy_word_around(u8* to, const u8* from, u32 bytes) {
    const u32 skew = u32(u64(from)) % 4;
    cp_async_part(to, from - skew, skew + bytes);
}

// SHARERS neighbouring lanes take neighbouring copies of a row, so that an instruction meets few lines of memory.
// A thread that HOLDS its rows finds them once for a job, as that work delays each stage and slows the consumers.
struct ScaleLoader {
    static constexpr bool HOLDS = {{ plan.holds_scale_rows }};
    static constexpr int SHARERS = {{ plan.scale_sharers }}, AT_ONCE = PRODUCER_THREADS / SHARERS;
    static constexpr int ROUNDS = ceil_div(ENTRIES, AT_ONCE), TURNS = ceil_div(COPIES, SHARERS);
    struct Row { const u8 *scales, *zeros; };

    const Weight& weight;
    const Tile& tile;
    u32 first_entry, first_copy;
    Row held[HOLDS ? ROUNDS : 1];

    DEVICE ScaleLoader(const Weight& weight, const Tile& tile, u32 thread)
        : weight(weight), tile(tile), first_entry(thread / SHARERS), first_copy(thread % SHARERS) {
#pragma unroll
        for (int round = 0; HOLDS && round < ROUNDS; ++round) held[round] = find_row(first_entry + round * AT_ONCE);
    }

    DEVICE Row find_row(u32 entry) const {
        const int row = weight_row(tile.column, entry * SCALE_SPAN);
        return {weight.row_scales(tile.batch.expert, row), weight.row_zeros(tile.batch.expert, row)};
    }

    // Calls visit(row, entry, copy) for this thread's copies of a stage.
    template <class Visit> DEVICE void for_each_copy(Visit visit) const {
        if (PRODUCER_THREADS % SHARERS && first_entry >= AT_ONCE) return;
#pragma unroll(TURNS <= 4 ? 4 : 1)
        for (int turn = 0; turn < TURNS; ++turn) {
            const u32 copy = first_copy + turn * SHARERS;
            if (COPIES % SHARERS && copy >= COPIES) break;
#pragma unroll(HOLDS || ROUNDS <= 2 ? ROUNDS : 1)
            for (int round = 0; round < ROUNDS; ++round) {
                const u32 entry = first_entry + round * AT_ONCE;
                if (ENTRIES % AT_ONCE && entry >= ENTRIES) break;
                visit(HOLDS ? held[round] : find_row(entry), entry, copy);
            }
        }
    }

    DEVICE void copy(StageScales& to, int stage) const {
        if constexpr (IN_STRETCHES) {
            const bool is_inside = HOLDS && stage * STRETCH + 4 * COPIES <= K / SCALE_DEPTH;
            return is_inside ? copy_stretches<false>(to, stage) : copy_stretches<true>(to, stage);
        }
        for_each_copy([&](const Row& row, u32 entry, u32 copy) {
            const u32 k = min(stage * STAGE_K + copy * COPY_K, u32(K - 1)) / COPY_K * COPY_K;
            copy_scales(to, row.scales + weight.scale_offset(k), entry, copy);
            if (HAS_ZEROS) copy_zeros(to, row.zeros + weight.zero_offset(k / ZERO_COPY_K * ZERO_COPY_K), entry, copy);
        });
    }

    // Copies that are TRIMMED to the end of their row take several times the instructions.
    template <bool TRIMMED> DEVICE void copy_stretches(StageScales& to, int stage) const {
        for_each_copy([&](const Row& row, u32 entry, u32 copy) {
            const u32 skew = u32(u64(row.scales)) % 4, word = (stage * STRETCH + skew * (STRETCH % 4 != 0)) / 4 + copy;
            const u32 bytes = TRIMMED ? clamp(int(K / SCALE_DEPTH + skew - 4 * word), 0, 4) : 4;
            cp_async_part(to.bytes + 4 * (entry * COPIES + copy), row.scales - skew + (bytes ? 4 * word : 0), bytes);
        });
    }

    static DEVICE void copy_scales(StageScales& to, const u8* from, u32 entry, u32 copy) {
        u8* place = to.bytes + (copy * ENTRIES + entry) * COPY_BYTES;
        if constexpr (IS_SKEWED) copy_word_around(place, from, UNIT_BYTES);
        else if constexpr (WIDE) cp_async_of_line(place, from);
        else cp_async<COPY_BYTES>(place, from);
    }

    // A whole copy of zero points may last as long as several of scales.
    static DEVICE void copy_zeros(StageScales& to, const u8* from, u32 entry, u32 copy) {
        constexpr int EVERY = ZERO_COPY_K / COPY_K;
        if (copy % EVERY) return;
        u8* place = to.bytes + ZEROS_AT + (copy / EVERY * ENTRIES + entry) * ZERO_COPY_BYTES;
        if constexpr (!WHOLE_ZEROS) copy_word_around(place, from, COPY_K / SCALE_DEPTH);
        else if constexpr (ZERO_COPY_BYTES == 16) cp_async_of_line(place, from);
        else cp_async<ZERO_COPY_BYTES>(place, from);
    }
};
