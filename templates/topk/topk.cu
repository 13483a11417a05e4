// The indices of each row's k largest scores, in ascending order. Scores become integers that rank alike, and three
// histograms find the k-th largest, a few bits at a time. A cluster shares a long row. Each warp takes a run of the
// row, and keeps it in registers if it fits; otherwise every pass reads it again.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/

constexpr int THREADS = {{ plan.threads }}, WARPS = THREADS / 32, CLUSTER = {{ plan.cluster }};
constexpr int BINS = 4 * THREADS, BITS = THREADS == 1024 ? 12 : 11, PASSES = 3;
constexpr int HELD = 32, CHUNK = 32 * HELD;  // the scores that a lane, and a warp, hold at once
constexpr int GROUP = 4;                     // a short run skips its empty registers, this many at a time
static_assert(BINS == 1 << BITS);

struct Params {
    const float* scores;
    const int *lengths, *starts;  // starts may be null
    int* out;
    i64 scores_stride, lengths_stride, starts_stride, out_stride;
    int rows, width, k;
};

// What is known of the k-th largest rank: its bits above `shift`. Of the ranks that begin so, `wanted` are chosen.
struct Threshold {
    u32 prefix, shift, wanted, candidates;
};

struct alignas(16) Shared {
    Words<4> bins[PASSES][THREADS + 1];  // from the largest ranks down, and then a spare one that is never read
    Words<4> bin_totals[PASSES][WARPS / 4];  // of each 128 bins
    Words<4> above[WARPS / 4], tied[WARPS / 4];  // each warp's ranks above the threshold, and those that begin like it
    Threshold found[PASSES];
};
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "TopkPlan.smem_bytes disagrees with Shared");

DEVICE u32& word(Words<4>* words, int index) { return reinterpret_cast<u32*>(words)[index]; }
DEVICE u32 total(const Words<4>& four) { return four.w[0] + four.w[1] + four.w[2] + four.w[3]; }

// NaN gets 0, and both zeros get the same rank.
DEVICE u32 rank_of(float score) {
    const u32 bits = as_bits(score);
    return score != score ? 0 : bits >> 31 ? 0u - bits : bits | 1u << 31;
}

// The blocks that share a row.
struct Crew {
    int size, index;

    DEVICE void sync() const {
        if (CLUSTER > 1 && size > 1) sync_cluster();
        else sync_block();
    }

    // The sums of four words over the first `blocks` blocks.
    DEVICE Words<4> add_up(const Words<4>* words, int blocks) const {
        if (CLUSTER == 1 || size == 1) return blocks ? *words : Words<4>{};
        Words<4> sums = {};
#pragma unroll 2  // more loads at once would push the ranks out of the registers
        for (int block = 0; block < CLUSTER; ++block) {
            const Words<4> part = load_cluster(words, block);
#pragma unroll
            for (int e = 0; e < 4; ++e) sums.w[e] += block < blocks ? part.w[e] : 0;
        }
        return sums;
    }
};

// A warp's run of a row. Register j of lane l has score 32 j + l of a chunk. Past the row's end they hold the rank 0,
// and are never chosen: they come last, and a row that is ranked at all has more than k scores.
struct Run {
    const float* scores;
    int begin, end;
    u32 ranks[HELD];

    DEVICE bool fits() const { return end - begin <= CHUNK; }

    DEVICE void load_chunk(int start) {
        const float* mine = scores + start + lane();
        const int left = end - start - lane();
#pragma unroll
        for (int j = 0; j < HELD; ++j) ranks[j] = 32 * j < left ? as_bits(load(mine + 32 * j)) : ~0u;
        for_each_held(start, [&](int j) { ranks[j] = rank_of(as_float(ranks[j])); });
    }

    template <class Visit> DEVICE void for_each_held(int start, Visit visit) const {
#pragma unroll
        for (int group = 0; group < HELD; group += GROUP) {
            if (start + 32 * group >= end) break;
#pragma unroll
            for (int j = group; j < group + GROUP; ++j) visit(j);
        }
    }

    // Bit i of lane l's result says whether score 32 l + i of the chunk passes.
    template <class Test> DEVICE u32 mark(int start, Test passes) const {
        u32 marks = 0;
        for_each_held(start, [&](int j) {
            const u32 votes = ballot(passes(ranks[j]));
            if (lane() == j) marks = votes;
        });
        return marks;
    }
};

// The warp's lanes hold 128 counts in order. Finds the one in which their running total reaches `wanted`.
struct Crossing {
    u32 index, before, count;

    DEVICE Crossing(const Words<4>& counts, u32 wanted) : index(4 * lane()), count(counts.w[0]) {
        const u32 through = prefix_sum(total(counts));
        before = through - total(counts);
#pragma unroll
        for (int e = 1; e < 4; ++e)
            if (before + count < wanted) before += count, count = counts.w[e], ++index;
        const int owner = popcount(ballot(through < wanted));
        index = shuffle(index, owner), before = shuffle(before, owner), count = shuffle(count, owner);
    }
};

// Learns the next bits of the threshold.
template <int PASS>
DEVICE Threshold refine(Shared& shared, const Crew& crew, Run& run, int warp, const Threshold& known) {
    constexpr int UNKNOWN = 32 - PASS * BITS, SHIFT = UNKNOWN > BITS ? UNKNOWN - BITS : 0;
    constexpr u32 LAST_BIN = (1u << (UNKNOWN - SHIFT)) - 1;
    const u32 highest = known.prefix << (UNKNOWN - SHIFT) | LAST_BIN;
#pragma unroll 1
    for (int start = run.begin; start < run.end; start += CHUNK) {
        if (PASS == 0 || !run.fits()) run.load_chunk(start);
        run.for_each_held(start, [&](int j) {
            // All other ranks are counted after the candidates, where they change nothing. A branch would cost more.
            const u32 bin = highest - (run.ranks[j] >> SHIFT);
            atomic_add_shared(reinterpret_cast<int*>(shared.bins[PASS]) + (PASS ? min(bin, u32(BINS)) : bin), 1);
        });
    }
    sync_block();
    const u32 in_warp = warp_sum(total(shared.bins[PASS][threadIdx.x]));
    if (lane() == 0) word(shared.bin_totals[PASS], warp) = in_warp;
    crew.sync();
    if (warp == 0) {
        // The later lanes repeat the totals, but the crossing comes before them.
        const Crossing coarse(crew.add_up(&shared.bin_totals[PASS][lane() % (WARPS / 4)], crew.size), known.wanted);
        const u32 wanted = known.wanted - coarse.before;
        // The remainder keeps the address inside the histogram even if the scores changed between passes.
        const Crossing fine(crew.add_up(&shared.bins[PASS][coarse.index % WARPS * 32 + lane()], crew.size), wanted);
        if (lane() == 0)
            shared.found[PASS] = {highest - (128 * coarse.index + fine.index), SHIFT, wanted - fine.before, fine.count};
    }
    sync_block();
    return shared.found[PASS];
}

// The sum of a count that every warp of the crew has published, over the warps before this one.
DEVICE u32 before_warp(const Crew& crew, Words<4>* counts, int warp) {
    const u32 in_earlier_blocks = total(crew.add_up(counts + lane() % (WARPS / 4), crew.index));
    return warp_sum((lane() < WARPS / 4 ? in_earlier_blocks : 0) + (lane() < warp ? word(counts, lane()) : 0));
}

DEVICE void write_chosen(Shared& shared, const Crew& crew, Run& run, int warp, const Threshold& threshold,
                         int* out, u32 k) {
    // Mostly every candidate is wanted, and then no ties need counting.
    const bool has_ties = threshold.wanted < threshold.candidates;
    const u32 lowest = threshold.prefix << threshold.shift;
    u32 above = 0, tied = 0;
    const auto mark_chunk = [&](int start) {
        if (!run.fits()) run.load_chunk(start);
        above = run.mark(start, [&](u32 rank) { return rank >= lowest; });
        if (has_ties) tied = run.mark(start, [&](u32 rank) { return rank == lowest; }), above ^= tied;
    };

    u32 count_above = 0, count_tied = 0;
#pragma unroll 1
    for (int start = run.begin; start < run.end; start += CHUNK)
        mark_chunk(start), count_above += popcount(above), count_tied += popcount(tied);
    count_above = warp_sum(count_above), count_tied = warp_sum(count_tied);
    if (lane() == 0) word(shared.above, warp) = count_above, word(shared.tied, warp) = count_tied;
    crew.sync();

    count_above = before_warp(crew, shared.above, warp);
    count_tied = has_ties ? before_warp(crew, shared.tied, warp) : 0;
#pragma unroll 1
    for (int start = run.begin; start < run.end; start += CHUNK) {
        if (!run.fits()) mark_chunk(start);
        const u32 own = popcount(above) | popcount(tied) << 16, through = prefix_sum(own), before = through - own;
        const u32 ties_before = min(count_tied + (before >> 16), threshold.wanted);
        u32 passed_over = tied;
        for (u32 taken = ties_before; passed_over && taken < threshold.wanted; ++taken) passed_over &= passed_over - 1;
        u32 at = count_above + (before & 0xffff) + ties_before;
        for (u32 chosen = above | (tied ^ passed_over); chosen && at < k; chosen &= chosen - 1)
            store(out + at++, start + 32 * lane() + trailing_ones(~chosen));
        const u32 in_chunk = shuffle(through, 31);
        count_above += in_chunk & 0xffff, count_tied += in_chunk >> 16;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) sm12x_topk(const __grid_constant__ Params p) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_index(), block = blockIdx.x % CLUSTER;
    griddep_wait();
    griddep_launch_dependents();

    for (int row = blockIdx.x / CLUSTER; row < p.rows; row += gridDim.x / CLUSTER) {
        int start = 0, length = load(p.lengths + row * p.lengths_stride);
        if (p.starts) {
            const int first = load(p.starts + row * p.starts_stride);
            if (first < 0 && length > 0) length += first;  // the part before column 0 is cut off
            start = clamp(first, 0, p.width);
        }
        length = clamp(length, 0, p.width - start);
        int* out = p.out + row * p.out_stride;
        if (length <= p.k) {
#pragma unroll 1
            for (int i = block * THREADS + threadIdx.x; i < p.k; i += CLUSTER * THREADS)
                store(out + i, i < length ? i : -1);
            continue;
        }
        // A row that one block can hold is left to it, since it then waits for no other.
        const Crew crew = {length > WARPS * CHUNK ? CLUSTER : 1, block};
        if (block >= crew.size) continue;

#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) shared.bins[pass][threadIdx.x] = {};
        sync_block();
        const u32 groups = ceil_div<u32>(length, WARPS * 32 * GROUP);
        const int each = (crew.size > 1 ? ceil_div<u32>(groups, CLUSTER) : groups) * 32 * GROUP;
        const int begin = (block * WARPS + warp) * each;
        Run run = {p.scores + row * p.scores_stride + start, begin, min(begin + each, length)};
        Threshold threshold = refine<0>(shared, crew, run, warp, {0, 32, u32(p.k), u32(length)});
        if (threshold.wanted < threshold.candidates) threshold = refine<1>(shared, crew, run, warp, threshold);
        if (threshold.wanted < threshold.candidates) threshold = refine<2>(shared, crew, run, warp, threshold);
        write_chosen(shared, crew, run, warp, threshold, out, p.k);
        if (CLUSTER > 1 && crew.size > 1) sync_cluster_relaxed();  // the others may still be reading this block
    }
}
