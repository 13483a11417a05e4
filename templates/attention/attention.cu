// Sparse attention in which all heads share the keys, and a value is the first 512 dimensions of its key.
// A block takes one row, some of its heads and a run of its keys, which it gathers tile by tile. Its four warps
// serve HEADS heads.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/
/*% include "attention/results.cuh" %*/

enum class Layout { v32, v4, v41, bf16 };
constexpr Layout LAYOUT = Layout::{{ plan.layout }};
constexpr int DIM = {{ plan.dim }}, KEY_BYTES = {{ plan.key_bytes }}, PIECE_BYTES = {{ plan.alignment }};
constexpr int HEADS = {{ plan.heads }}, STAGES = {{ plan.stages }};
// Whether indices are positions in a request rather than slots. The queries' tails then lie apart too.
constexpr bool LOGICAL = {{ plan.logical | lower }};
constexpr int KEYS = 32, THREADS = 128;
constexpr int ROUND = 4;  // the tiles whose keys are located at once, one by each warp
static_assert(STAGES <= ROUND);

/*% include "attention/gather.cuh" %*/
/*% include "attention/operands.cuh" %*/
/*% include "attention/softmax.cuh" %*/
/*% include "attention/products.cuh" %*/

struct Params {
    Cache first, second;
    Results results;
    const u8* q;
    i64 q_request, q_query, q_head;  // in bytes
    // With several splits or a projection, each split leaves its results here: [rows][heads][splits].
    Softmax* split_softmax;
    float* split_sums;
    u32 units, head_blocks, splits;
    float scale;
    BlockTable table;
    const u8* tails;
    i64 tails_request, tails_head;  // in bytes
};

// What a block does of one row.
struct Unit {
    u32 index, row, split, head_block;

    static DEVICE Unit numbered(const Params& p, u32 index) {
        return {index, index / p.head_blocks / p.splits, index / p.head_blocks % p.splits, index % p.head_blocks};
    }

    DEVICE int first_head() const { return head_block * HEADS; }

    // Heads past the last repeat it, and are not written.
    DEVICE const u8* query(const Params& p, u32 request, u32 query, int head) const {
        return p.q + request * p.q_request + query * p.q_query +
               min(first_head() + head, p.results.heads - 1) * p.q_head;
    }

    DEVICE const u8* tail(const Params& p, int head) const {
        return p.tails + row * p.tails_request + min(first_head() + head, p.results.heads - 1) * p.tails_head;
    }

    // Of this split, or of a later one. The splits share out the tiles within the lengths, whatever the widths.
    DEVICE int first_tile(const Params& p, const Lists& lists, int later = 0) const {
        return lists.tiles() * (split + later) / p.splits;
    }

    DEVICE i64 split_index(const Params& p, int head) const {
        return (i64(row) * p.results.heads + head) * p.splits + split;
    }
};

struct Shared {
    Core::Room room;
    Tile tiles[STAGES];
    Sources sources[2 * ROUND];
    u32 indices[ROUND * KEYS];  // of the next round
    // These wait here during the loop over the tiles, which needs every register.
    Lists lists;
    Unit unit;
    int begin;
    bool has_tiles;
    PageList pages;
};
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "AttentionPlan.smem_bytes disagrees with Shared");

DEVICE void attend(const Tile& tile, u32 counting, Core::Room& room, Core& core, RunningSoftmax& softmax) {
    core.write_dots(room, tile);
    sync_block();
    if (softmax.has_heads()) {
        RunningSoftmax::Weights weights;
        softmax.add_tile<Core>(weights, room.exchange, counting);
        Core::write_weights(room, weights);
    }
    sync_block();
    core.add_values(room, tile);
}

DEVICE void write_row(const Params& p, const Unit& unit, Core& core, const RunningSoftmax& softmax,
                      float (&normalisers)[HEADS]) {
    const Results& results = p.results;
    if (softmax.has_heads() && softmax.leads()) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const int own = 2 * softmax.head_pair() + h, head = min(unit.first_head() + own, results.heads - 1);
            normalisers[own] = Results::normaliser(softmax.heads[h], results.sink_of(head));
            if (head == unit.first_head() + own) results.write_statistics(unit.row, head, softmax.heads[h]);
        }
    }
    sync_block();
    core.sums.rescale(normalisers);
#pragma unroll
    for (int i = 0; i < 2 * HEAD_TILES; ++i) {
        const int head = unit.first_head() + i / 2 * 8 + 2 * in_quad() + i % 2;
        u8* out = results.out_of(unit.row, head);
        core.for_each_pair(i / 2, i % 2, [&](int dimension, float x, float y) {
            if (head < results.heads) store(reinterpret_cast<u32*>(out + 2 * dimension), cvt_bf16x2(x, y));
        });
    }
}

// The merge skips the sums of a split that has no weight, so one with no tiles leaves them unwritten.
DEVICE void write_split(const Params& p, const Unit& unit, const Core& core, const RunningSoftmax& softmax,
                        bool has_tiles) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const int head = unit.first_head() + 2 * softmax.head_pair() + h;
        if (softmax.has_heads() && softmax.leads() && head < p.results.heads)
            store(p.split_softmax + unit.split_index(p, head), softmax.heads[h]);
    }
    if (!has_tiles) return;
#pragma unroll
    for (int i = 0; i < 2 * HEAD_TILES; ++i) {
        const int head = unit.first_head() + i / 2 * 8 + 2 * in_quad() + i % 2;
        float* sums = p.split_sums + unit.split_index(p, head) * VALUE_DIM;
        core.for_each_pair(i / 2, i % 2, [&](int dimension, float x, float y) {
            if (head < p.results.heads) store(reinterpret_cast<Words<2>*>(sums + dimension), {as_bits(x), as_bits(y)});
        });
    }
}

// In a decode step there are at least as many rows as requests, so together the blocks bring the whole table to L2.
DEVICE void prefetch_table(const Params& p, const Unit& unit) {
    const u32 entry = 32 * (threadIdx.x * p.splits + unit.split);
    if (unit.row < p.table.height && entry < p.table.width)
        prefetch_line(p.table.pages + unit.row * p.table.pages_stride + entry);
    if (threadIdx.x == 0) prefetch_line(p.table.requests + unit.row * p.table.requests_stride);
}

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_attention(const __grid_constant__ Params p) {
    Shared& shared = shared_memory<Shared>();
    const int own_warp = warp_index();
    Core::Room& room = shared.room;

    // The grid is never larger than the number of units.
    u32 index = blockIdx.x;
    do {
        // Asking anew keeps the compiler from holding addresses across units. For each layout, the other way spills.
        const int warp = LAYOUT == Layout::v4 ? own_warp : warp_index();
        Unit unit = Unit::numbered(p, index);
        const u32 request = unit.row / p.results.queries, query = unit.row % p.results.queries;
        Lists lists = {p.first.list(request, query), p.second.list(request, query), p.first.width, p.second.width};
        const u8* queries[HEAD_TILES];
#pragma unroll
        for (int j = 0; j < HEAD_TILES; ++j) queries[j] = unit.query(p, request, query, 8 * j + quad());
        // A guess that the lengths will be the widths.
        if (const auto likely = lists.place(unit.first_tile(p, lists) + warp); likely.exists)
            prefetch_line(likely.index);
        if constexpr (LOGICAL) prefetch_table(p, unit);
        griddep_wait();
        griddep_launch_dependents();

        const int lengths[2] = {p.first.length(request), p.second.length(request)};
        const u32 owner = LOGICAL ? load(p.table.requests + unit.row * p.table.requests_stride) : 0;
        Core core = { {warp % 4} };
#pragma unroll
        for (int j = 0; j < HEAD_TILES; ++j)
            core.queries.load_tile(j, queries[j], LOGICAL ? unit.tail(p, 8 * j + quad()) : queries[j] + 2 * VALUE_DIM);
        lists.first_length = clamp(lengths[0], 0, p.first.width);
        lists.second_length = clamp(lengths[1], 0, p.second.width);
        const int begin = unit.first_tile(p, lists), tiles = shuffle(unit.first_tile(p, lists, 1) - begin, 0);

        // A round's indices are loaded during the round before.
        if (warp < ROUND) {
            u32 first = lists.look_up(begin + warp);
            lists.look_up_ahead(shared.indices[threadIdx.x], begin + warp + ROUND);
            if constexpr (LOGICAL) first = p.table.list(owner).slot(p.first, first);
            shared.sources[warp].locate(begin + warp < lists.first_tiles() ? p.first : p.second, first);
        }
        if (threadIdx.x == 0) shared.lists = lists, shared.unit = unit, shared.begin = begin, shared.has_tiles = tiles;
        if (LOGICAL && threadIdx.x == 0) shared.pages = p.table.list(owner);
        sync_block();
#pragma unroll
        for (int s = 0; s < STAGES - 1; ++s) {
            if (s < tiles) copy_tile(shared.tiles[s], shared.sources[s]);
            cp_async_commit();
        }
        core.prepare_queries(room, p.scale * LOG2_E);

        RunningSoftmax softmax;
#pragma unroll 1
        for (u32 tile = 0, stage = 0; tile < tiles; ++tile, stage = stage + 1 < STAGES ? stage + 1 : 0) {
            cp_async_wait<STAGES - 2>();
            sync_block();  // this tile is in, and every warp is done with the one before
            const u32 counting = shared.sources[tile % (2 * ROUND)].counting;
            if (const u32 next = tile + STAGES - 1; next < tiles)
                copy_tile(shared.tiles[stage ? stage - 1 : STAGES - 1], shared.sources[next % (2 * ROUND)]);
            if (const u32 own = tile + ROUND + warp; tile % ROUND == 0 && warp < ROUND && own < tiles) {
                const Lists kept = shared.lists;
                const int in_row = shared.begin + own;
                const Cache& cache = in_row < kept.first_tiles() ? p.first : p.second;
                const u32 listed = shared.indices[threadIdx.x];
                shared.sources[own % (2 * ROUND)].locate(cache, LOGICAL ? shared.pages.slot(cache, listed) : listed);
                kept.look_up_ahead(shared.indices[threadIdx.x], in_row + ROUND);
            }
            cp_async_commit();
            if (counting) attend(shared.tiles[stage], counting, room, core, softmax);
        }

        cp_async_wait<0>();  // indices past the last tile may still be on their way
        softmax.finish();
        unit = shared.unit, index = unit.index;
        const bool has_tiles = shared.has_tiles;
        sync_block();
        if (LOGICAL ? !p.split_sums : p.splits == 1) write_row(p, unit, core, softmax, room.exchange.rescales);
        else write_split(p, unit, core, softmax, has_tiles);
    } while ((index += gridDim.x) < p.units);
}
