// The product for many tokens. Blocks are persistent. In each, producer warps fill a ring with weights by TMA and
// with tokens and scales by cp.async, and the consumer warps multiply. Each of those has rows of its own and all the
// tokens, so a weight is widened once. A token's sum has one order, whatever else is in its tile.
//
// The including file gives:
//   Params              with the tensor maps `first_half` and `second_half`, `weight`, `x`, `out` and their strides
//   OUT, ALIGNED_OUT    the output's type, and whether its rows are aligned to 16 bytes
//   count_batches(), find_batch() and token_of(), which tell the work
//   BIAS                the type that a bias is rounded to
//   GATED, INTERLEAVED  whether a column of the output takes a gate row and an up row, and whether those alternate
//   activate()          which then joins the two, under Params' `limit`
/*% include "common/ring.cuh" %*/

constexpr int BLOCK_M = {{ plan.block_m }}, TILES = {{ plan.tiles }}, CONSUMERS = {{ plan.warps }};
constexpr int STAGES = {{ plan.stages }}, THREADS = {{ plan.threads }}, PRODUCER_THREADS = THREADS - 32 * CONSUMERS;
constexpr int BLOCK_N = 16 * TILES * CONSUMERS, HALF = BLOCK_N / 2;
constexpr int COLUMNS = GATED ? N / 2 : N, BLOCK_COLUMNS = GATED ? HALF : BLOCK_N;
constexpr int STAGE_K = {{ plan.stage_k }}, STAGE_ROW_BYTES = STAGE_K * BITS / 8, K_STAGES = ceil_div(K, STAGE_K);

// A tile's first half holds gate rows and its second their up rows, or else both hold neighbouring rows.
DEVICE int weight_row(int column, int tile_row) {
    if constexpr (GATED) {
        const int own = min(column + tile_row % HALF, COLUMNS - 1), part = tile_row / HALF;
        return INTERLEAVED ? 2 * own + part : own + part * COLUMNS;
    } else {
        return min(column + tile_row, N - 1);
    }
}

// A lane gives OWN neighbouring columns of the output. Under wgmma, quads take theirs in different orders, so that the
// eight rows that a warp reads at once lie in different banks.
constexpr int OWN = GATED ? TILES : 2 * TILES;
DEVICE int first_own_column(int warp) { return (8 * warp + quad()) * OWN; }
DEVICE int twist() { return {{ plan.wgmma }} ? quad() * OWN / 8 : 0; }

// The tile's row that a lane puts on one half of MMA tile i.
DEVICE int tile_row_of(int warp, int i, int half) {
    return first_own_column(warp) + (GATED ? half * HALF + (i ^ twist()) : (2 * i + half) ^ twist());
}

// SCALE_SPAN rows of a tile share an entry of scales. Those of COPY_K elements are copied at once.
constexpr int SCALE_SPAN = {{ plan.scale_span }}, SCALE_ENTRIES = BLOCK_N / SCALE_SPAN;
constexpr int ENTRY_BYTES = ceil_div(STAGE_K, RUN_SCALE_DEPTH) * RUN_SCALE_BYTES;
constexpr int COPY_K = {{ plan.whole_scales }} ? 128 : RUN_SCALE_DEPTH;
constexpr int COPY_BYTES = COPY_K / RUN_SCALE_DEPTH * RUN_SCALE_BYTES;

struct Shared {
    u8 weights[STAGES][BLOCK_N * STAGE_ROW_BYTES];
    u8 tokens[STAGES][BLOCK_M * STAGE_K * 2];
    alignas(16) u8 scales[STAGES][ceil_div(SCALE_ENTRIES * ENTRY_BYTES, 16) * 16];
    RingBarriers<STAGES> barriers;
};
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with Shared");

using Sums = float[TILES][BLOCK_M / 8][4];

// The core gives place_of_piece() and multiply_rows().
/*% include "matmul/tile_wgmma.cuh" if plan.wgmma else "matmul/tile_mma.cuh" %*/

// Calls visit(batch, column) for this block's tiles. A band of batches goes through all columns before the next does,
// so that L2 holds its tokens. Each batch is looked up one tile ahead.
template <class Visit> DEVICE void for_each_tile(const Params& p, Visit visit) {
    constexpr u32 BAND = 8, ACROSS = ceil_div(COLUMNS, BLOCK_COLUMNS);
    const u32 batches = count_batches(p), count = batches * ACROSS;
    Batch batch;
    int column;
    const auto look_up = [&](u32 index) {
        const u32 top = index / (BAND * ACROSS) * BAND, height = min(BAND, batches - top);
        const u32 inside = index - top * ACROSS;
        batch = find_batch(p, top + inside % height), column = inside / height * BLOCK_COLUMNS;
    };
    if (blockIdx.x < count) look_up(blockIdx.x);
    for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
        const Batch now = batch;
        const int now_column = column;
        if (index + gridDim.x < count) look_up(index + gridDim.x);
        visit(now, now_column);
    }
}

DEVICE void copy_scales(const Weight& weight, u8* entry, const u8* row, int stage) {
#pragma unroll
    for (int i = 0; i < ceil_div(STAGE_K, COPY_K); ++i) {
        const u8* from = row + weight.scale_offset(min(stage * STAGE_K + i * COPY_K, (K - 1) / COPY_K * COPY_K));
        if constexpr (COPY_BYTES >= 4) cp_async<COPY_BYTES>(entry + i * COPY_BYTES, from);
        else reinterpret_cast<RawScale*>(entry)[i] = load(reinterpret_cast<const RawScale*>(from));
    }
}

DEVICE void produce(const Params& p, Shared& shared, int warp) {
    constexpr int PIECES = STAGE_K / 8, AT_ONCE = PRODUCER_THREADS / PIECES, EACH = ceil_div(BLOCK_M, AT_ONCE);
    constexpr int ENTRIES_EACH = ceil_div(SCALE_ENTRIES, PRODUCER_THREADS);
    const int thread = threadIdx.x - 32 * CONSUMERS, piece = thread % PIECES, first_token = thread / PIECES;
    Ring<STAGES> ring{shared.barriers};
    for_each_tile(p, [&](const Batch& batch, int column) {
        int tokens[EACH];
#pragma unroll
        for (int i = 0; i < EACH; ++i)
            tokens[i] = token_of(p, batch.first + min(first_token + i * AT_ONCE, batch.rows - 1));
        const u8* scale_rows[ENTRIES_EACH];
#pragma unroll
        for (int i = 0; i < ENTRIES_EACH; ++i)
            scale_rows[i] =
                p.weight.row_scales(batch.expert, weight_row(column, (thread + i * PRODUCER_THREADS) * SCALE_SPAN));
#pragma unroll 1
        for (int stage = 0; stage < K_STAGES; ++stage, ring.advance()) {
            ring.wait_empty();
            if (warp == 0 && elect()) {
                u8* to = shared.weights[ring.slot];
                const int byte = stage * STAGE_ROW_BYTES;
                mbarrier_arrive_expect_tx(ring.full(), BLOCK_N * STAGE_ROW_BYTES);
                tma_load(to, &p.first_half, ring.full(), byte, column, batch.expert);
                tma_load(to + HALF * STAGE_ROW_BYTES, &p.second_half, ring.full(), byte, column + (GATED ? 0 : HALF),
                         batch.expert);
            }
            // The places of tokens that do not exist keep what they held, and their sums are dropped.
            const int k = stage * STAGE_K + 8 * piece;
            const bool real = K % STAGE_K == 0 || k < K;
#pragma unroll
            for (int i = 0; i < EACH; ++i)
                if (const int token = first_token + i * AT_ONCE; token < batch.rows)
                    cp_async<16>(shared.tokens[ring.slot] + place_of_piece(token, piece),
                                 p.x + tokens[i] * p.x_stride + (real ? 2 * k : 0), real);
#pragma unroll
            for (int i = 0; i < ENTRIES_EACH; ++i)
                if (const int entry = thread + i * PRODUCER_THREADS; SCALE != ScaleType::none && entry < SCALE_ENTRIES)
                    copy_scales(p.weight, shared.scales[ring.slot] + entry * ENTRY_BYTES, scale_rows[i], stage);
            cp_async_arrive(ring.full());
            ring.publish();
        }
    });
    griddep_launch_dependents();
    // A thread must not exit while its copies are in flight.
    for (int slot = 0; slot < STAGES; ++slot, ring.advance()) ring.wait_empty();
}

DEVICE void untwist(float (&values)[OWN]) {
#pragma unroll
    for (int bit = 1; bit < OWN; bit *= 2)
#pragma unroll
        for (int i = 0; i < OWN; ++i)
            if (const float kept = values[i]; !(i & bit) && twist() & bit)
                values[i] = values[i | bit], values[i | bit] = kept;
}

// Writes a lane's neighbouring columns of one row.
template <int COUNT> DEVICE void write_columns(u8* row, int column, const float (&values)[COUNT]) {
    constexpr int WORDS = COUNT * bytes_of(OUT) / 4, AT_ONCE = clamp(WORDS, 1, 4);
    if constexpr (ALIGNED_OUT && WORDS > 0 && COLUMNS % COUNT == 0) {
#pragma unroll
        for (int first = 0; first < WORDS; first += AT_ONCE) {
            Words<AT_ONCE> words;
#pragma unroll
            for (int w = first; w < first + AT_ONCE; ++w) {
                if constexpr (OUT == Float::f32) words.w[w - first] = as_bits(values[w]);
                else words.w[w - first] = pack_pair<OUT>(values[2 * w], values[2 * w + 1]);
            }
            if (column < COLUMNS)
                store(reinterpret_cast<Words<AT_ONCE>*>(row + column * bytes_of(OUT) + 4 * first), words);
        }
    } else {
#pragma unroll
        for (int e = 0; e < COUNT; ++e)
            if (column + e < COLUMNS) store_float<OUT>(row, column + e, values[e]);
    }
}

// A template, so that the branch for the activation is dropped where there is none.
template <class AnyParams>
DEVICE void consume_tile(const AnyParams& p, const Shared& shared, Ring<STAGES>& ring, const Batch& batch, int column,
                         int warp) {
    const Weight& weight = p.weight;
    RowFactors factors[TILES][2];
#pragma unroll
    for (int at = 0; at < 2 * TILES; ++at) {
        const int row = weight_row(column, tile_row_of(warp, at / 2, at % 2));
        factors[at / 2][at % 2] = weight.load_factors(batch.expert, row, GATED ? at % 2 : 0);
    }
    Sums sums = {};
    multiply_rows(sums, shared, ring, warp, batch.rows);

    u8* first_row = p.out + (batch.first + 2 * in_quad()) * p.out_stride;
#pragma unroll
    for (int j = 0; j < BLOCK_M / 8; ++j) {
        if (8 * j >= batch.rows) break;
#pragma unroll
        for (int parity = 0; parity < 2; ++parity) {
            float values[OWN];
#pragma unroll
            for (int i = 0; i < TILES; ++i) {
                const float top = weight.finish<BIAS>(sums[i][j][parity], factors[i][0]);
                const float bottom = weight.finish<BIAS>(sums[i][j][2 + parity], factors[i][1]);
                if constexpr (GATED) values[i] = activate(top, bottom, p.limit);
                else values[2 * i] = top, values[2 * i + 1] = bottom;
            }
            untwist(values);
            if (8 * j + 2 * in_quad() + parity < batch.rows)
                write_columns(first_row + (8 * j + parity) * p.out_stride, column + first_own_column(warp), values);
        }
    }
}

DEVICE void run_tiles(const Params& p) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_index();
    if (threadIdx.x == 0) {
        prefetch_tensor_map(&p.first_half), prefetch_tensor_map(&p.second_half);
        // Each producer arrives twice: for its copies, and for its ordinary stores.
        shared.barriers.init(2 * PRODUCER_THREADS / 32, CONSUMERS);
    }
    sync_block();
    griddep_wait();
    if (warp >= CONSUMERS) {
/*% if plan.registers %*/
        setmaxnreg_dec<{{ plan.registers[0] }}>();
/*% endif %*/
        produce(p, shared, warp - CONSUMERS);
    } else {
/*% if plan.registers %*/
        setmaxnreg_inc<{{ plan.registers[1] }}>();
/*% endif %*/
        Ring<STAGES> ring{shared.barriers};
        for_each_tile(p, [&](const Batch& batch, int column) {
            consume_tile(p, shared, ring, batch, column, warp);
            sync_warp();
        });
    }
}
