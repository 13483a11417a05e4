// Keys from the pages of a cache, shared out by a schedule.

constexpr int PAGE = {{ plan.page }}, PAGES = KEYS / PAGE;

// How many keys row t of a request sees.
DEVICE int visible_keys(const Params& p, int request, int t) {
    const int length = load(p.ends + (p.length_per_row ? request * p.next_n + t : request));
    return clamp(max(length, 0) - (p.length_per_row ? 0 : p.next_n - 1 - t), 0, p.key_limit);
}

DEVICE Range row_range(const Params& p, int row) { return {0, visible_keys(p, row / p.next_n, row % p.next_n)}; }

// A block reads its schedule, then lengths, then page ids, each only after the last. None of them changes from layer
// to layer, so L2 has dropped them. The blocks share out asking for them, a line a thread.
DEVICE void prefetch_indices(const Params& p, int thread) {
    const int line = thread * gridDim.x + blockIdx.x, requests = p.rows / p.next_n;
    if (line * 32 < 2 * (p.parts + 1)) prefetch_line(p.schedule + line * 32);
    if (line * 32 < (p.length_per_row ? p.rows : requests)) prefetch_line(p.ends + line * 32);
    const u32 lines_each = ceil_div(p.key_limit, 32 * PAGE);
    if (line < i64(requests) * lines_each)
        prefetch_line(p.table + line / lines_each * p.table_stride + line % lines_each * 32);
}

struct Position { int request, key; };

// The first worker starts at the beginning and the last ends at the end, so any schedule covers every key.
DEVICE Position worker_start(const Params& p, int worker, int requests) {
    const int request = load(p.schedule + 2 * worker), split = load(p.schedule + 2 * worker + 1);
    if (worker == 0) return {0, 0};
    if (worker == p.parts) return {requests, 0};
    return {clamp(request, 0, requests), clamp(split, 0, ceil_div(p.key_limit, KEYS)) * KEYS};
}

// Calls visit(item) for this block's share of the work. The whole warp calls it.
template <class Visit> DEVICE void for_each_item(const Params& p, Visit visit) {
    // Where a request's rows need several passes, neighbouring blocks take them and meet the same keys in L2.
    const int requests = p.rows / p.next_n, passes = ceil_div(p.next_n, QUERIES);
    for (int unit = blockIdx.x; unit < p.parts * passes; unit += gridDim.x) {
        const int t = unit % passes * QUERIES, rows = min(QUERIES, p.next_n - t);
        const Position from = worker_start(p, unit / passes, requests);
        const Position to = worker_start(p, unit / passes + 1, requests);
        const int last = min(to.request, requests - 1);
        // A lane for each request, so that empty ones cost next to nothing.
        for (int first = from.request; first <= last; first += 32) {
            const int request = first + lane(), begin = request == from.request ? from.key : 0;
            int end = 0;
            if (request <= last)
#pragma unroll
                for (int q = 0; q < QUERIES; ++q) end = max(end, visible_keys(p, request, t + min(q, rows - 1)));
            if (request == to.request) end = min(end, to.key);
            for (u32 left = ballot(begin < end); left; left &= left - 1) {
                const int owner = trailing_ones(~left), chosen = first + owner;
                visit(Item{chosen * p.next_n + t, rows, chosen, int(shuffle(begin, owner)), int(shuffle(end, owner))});
            }
        }
    }
}

DEVICE void load_keys(const Params& p, Shared& shared, Ring<STAGES>& ring, const Item& item) {
    const int* table = p.table + item.request * p.table_stride;
    // A page id for each lane. TMA turns one that is out of range into zeros, and reads nothing.
    const auto read_ids = [&](int key) {
        return key + lane() * PAGE < item.end ? load(table + key / PAGE + lane()) : -1;
    };
    const bool once = p.next_n <= QUERIES;  // otherwise other blocks read the same keys
    int next_ids = read_ids(item.begin);
    for (int first = item.begin; first < item.end; first += 32 * PAGE) {
        const int ids = next_ids, stages = min(32 / PAGES, ceil_div(item.end - first, KEYS));
        next_ids = read_ids(first + 32 * PAGE);
#pragma unroll 1
        for (int stage = 0; stage < stages; ++stage, ring.advance()) {
            ring.wait_empty();
            if (lane() == 0) mbarrier_arrive_expect_tx(ring.full(), KEYS * (ROW_BYTES + 4));
#pragma unroll
            for (int i = 0; i < PAGES; ++i) {
                const int id = shuffle(ids, stage * PAGES + i);
                if (lane() == 0) {
                    tma_load(shared.keys[ring.slot] + i * PAGE * ROW_BYTES, &p.keys, ring.full(), 0, 0, id, once);
                    tma_load(shared.key_scales[ring.slot] + i * PAGE, &p.key_scales, ring.full(), 0, 0, id, once);
                }
            }
        }
    }
}
