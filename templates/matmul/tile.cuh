// The product for many tokens. In each block, producer warps fill a ring in shared memory and consumer warps multiply.
// A consumer has rows of its own and all the tile's tokens, so a weight is widened once.
//
// The including file has chosen the tokens and the results, and gives:
//   Params                     with the tensor maps `first_half` and `second_half`, `weight`, `tokens`, `results`
//                              and `ahead`
//   count_jobs(), find_job()   which tell the work. A Job has a `tile`, and the stages `first` to `end` of its K
//   guess_job()                which tells the block's likely first job without reading memory, if it can
//   write_job()                which takes a warp's sums
/*% include "matmul/scale_loader.cuh" %*/

constexpr int STAGES = {{ plan.stages }}, THREADS = 32 * WARPS + PRODUCER_THREADS;

struct Shared {
    TokenBoxes tokens[STAGES];
    WeightBoxes weights[STAGES];
    StageScales scales[STAGES];
    RingBarriers<STAGES> barriers;
    Mbarrier may_begin;  // the kernel before this one has ended
    // The memory in which results change hands lies behind this.
};
constexpr int EXCHANGE_BYTES = {{ plan.exchange_bytes }};
static_assert(sizeof(Shared) + EXCHANGE_BYTES == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with Shared");

// What a consumer warp knows of its job.
struct Consumer {
    const Shared& shared;
    const Weight& weight;
    const Job& job;
    Ring<STAGES>& ring;
    int warp_n, warp_k;

    DEVICE RowScales scales_of(int i, int half) const {
        RowScales row;
        row.point_at(weight, job.tile, tile_row_of(warp_n, i, half, quad()));
        return row;
    }
};

// Finds the scales of a lane's rows, for each MMA tile and half.
struct TileScales {
    RowScales rows[TILES][2];

    DEVICE TileScales(const Consumer& own) {
#pragma unroll
        for (int at = 0; at < 2 * TILES; ++at) rows[at / 2][at % 2] = own.scales_of(at / 2, at % 2);
    }

    // One vote on this serves a whole stage, since each branch keeps the work on its two sides from overlapping.
    DEVICE u32 all_bits(const Consumer& own) const {
        u32 bits = 0;
#pragma unroll
        for (int at = 0; Format::HAS_QUICK && at < 2 * TILES; ++at)
            bits |= rows[at / 2][at % 2].all_bits(own.shared.scales[own.ring.slot]);
        return bits;
    }
};

// Scales that are BY_ROW can wait for a job's last stage.
template <int COUNT> DEVICE void scale_by_tokens(Sums& sums, const StageScales& staged) {
#pragma unroll
    for (int at = 0; at < COUNT * TILES * 4; ++at)
        sums[at / 4 / TILES][at / 4 % TILES][at % 4] *= as_float(staged.of_tokens(at / 4 / TILES).w[at % 2]);
}

// The core gives multiply<COUNT>(sums, consumer), which adds up a job's stages for COUNT x 8 tokens and releases them.
/*% include "matmul/cores/" ~ plan.core ~ ".cuh" %*/

// Calls visit(job) for this block's jobs. With LOOKS_AHEAD, each is looked up one job early, which takes registers.
template <bool LOOKS_AHEAD, class Visit> DEVICE void for_each_job(const Params& p, Visit visit) {
    const u32 count = count_jobs(p);
    if (blockIdx.x >= count) return;
    Job next = find_job(p, blockIdx.x, count);
#pragma unroll 1
    for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
        const Job job = next;
        if (!LOOKS_AHEAD) visit(job);
        if (index + gridDim.x < count) next = find_job(p, index + gridDim.x, count);
        if (LOOKS_AHEAD) visit(job);
    }
}

// Calls visit(map, byte, place) for each of a stage's boxes, which starts at that byte of its rows.
template <class Visit> DEVICE void for_each_box(const Params& p, int stage, Visit visit) {
#pragma unroll
    for (int box = 0; box < WeightBoxes::COUNT; ++box) {
        const int byte = stage * WeightBoxes::ROW_BYTES + box * WeightBoxes::WIDTH;
        visit(p.first_half, byte, box * WeightBoxes::BOX_BYTES);
        if constexpr (GATED) visit(p.second_half, byte, box * WeightBoxes::BOX_BYTES + HALF * WeightBoxes::WIDTH);
    }
}

DEVICE void load_weights(const Params& p, WeightBoxes& to, Mbarrier* full, const Tile& tile, int stage) {
    // Where rows start inside a line of memory, the next stage needs the rest of that line.
    const bool read_once = p.read_once && ROW_BYTES % 128 == 0;
    for_each_box(p, stage, [&](const TensorMap& map, int byte, int place) {
        tma_load(to.bytes + place, &map, full, byte, tile.column, tile.batch.expert, read_once);
    });
}

// Rows that end halfway through 16 bytes are beyond TMA, so all producers copy them in pieces of 8.
constexpr bool RAGGED = ROW_BYTES % 16 != 0;

DEVICE void copy_ragged_weights(const Weight& weight, WeightBoxes& to, const Tile& tile, int stage, int thread) {
    constexpr u32 PIECES = WeightBoxes::ROW_BYTES / 8, WIDTH = WeightBoxes::WIDTH;
#pragma unroll 1
    for (u32 at = thread; at < BLOCK_N * PIECES; at += PRODUCER_THREADS) {
        const u32 row = at / PIECES, own = at % PIECES * 8, byte = stage * WeightBoxes::ROW_BYTES + own;
        const u8* from = weight.row_values(tile.batch.expert, weight_row(tile.column, row));
        cp_async<8>(to.bytes + WeightBoxes::place(row, own % WIDTH, own - own % WIDTH),
                    from + (byte < ROW_BYTES ? byte : 0), byte < ROW_BYTES);
    }
}

// Memory would idle during the small kernels before this one. So one warp asks L2 for the first stages meanwhile. It
// keeps to memory's pace, since requests that are still queued when the wait ends would delay the loads.
DEVICE void prefetch_while_waiting(const Params& p, Shared& shared, const Job& job) {
#pragma unroll 1
    for (int stage = job.first; stage < min(job.end, job.first + p.ahead.stages); ++stage) {
        if (!RAGGED && elect())
            for_each_box(p, stage, [&](const TensorMap& map, int byte, int) {
                tma_prefetch(&map, byte, job.tile.column, job.tile.batch.expert);
            });
#pragma unroll 1
        for (int entry = lane(); HAS_SCALES && entry < ENTRIES; entry += 32) {
            const int expert = job.tile.batch.expert, row = weight_row(job.tile.column, entry * SCALE_SPAN);
            prefetch_line(p.weight.row_scales(expert, row) + p.weight.scale_offset(stage * STAGE_K));
            if (HAS_ZEROS) prefetch_line(p.weight.row_zeros(expert, row) + p.weight.zero_offset(stage * STAGE_K));
        }
        if (ballot(mbarrier_wait_for(&shared.may_begin, 0, p.ahead.cycles))) return;
    }
}

DEVICE void produce(const Params& p, Shared& shared, int warp) {
    const int thread = threadIdx.x - 32 * WARPS;
    Ring<STAGES> ring{shared.barriers};
    for_each_job<true>(p, [&](const Job& job) {
        const Batch& batch = job.tile.batch;
        const TokenLoader tokens(p.tokens, batch, thread);
        const ScaleLoader scales(p.weight, job.tile, thread);
        static_assert(!QUANTISED || BLOCK_M <= PRODUCER_THREADS);
        const int scaled_row = QUANTISED ? p.tokens.row_of(batch.first + min(thread, batch.rows - 1)) : 0;
#pragma unroll 1
        for (int stage = job.first; stage < job.end; ++stage, ring.advance()) {
            ring.wait_empty();
            if (warp == 0 && elect()) {
                mbarrier_arrive_expect_tx(ring.full(), !RAGGED * sizeof(WeightBoxes) + p.tokens.tma_bytes());
                if (!RAGGED) load_weights(p, shared.weights[ring.slot], ring.full(), job.tile, stage);
            }
            if (RAGGED) copy_ragged_weights(p.weight, shared.weights[ring.slot], job.tile, stage, thread);
            tokens.copy(shared.tokens[ring.slot], ring.full(), p.tokens, batch, stage, warp);
            scales.copy(shared.scales[ring.slot], stage);
            if (QUANTISED && thread < BLOCK_M)
                p.tokens.scales.copy(shared.scales[ring.slot], thread, scaled_row, stage);
            cp_async_arrive(ring.full());
        }
    });
    griddep_launch_dependents();
    // A thread must not exit while its copies are in flight.
    cp_async_commit();
    cp_async_wait<0>();
}

/*% if plan.warps_k > 1 %*/
// Warps that share K add up their sums in the ring's memory, so such a block has just one job.
DEVICE void write_shared_sums(const Params& p, Shared& shared, const Consumer& own, const TileFinish& finish,
                              const Sums& sums) {
    static_assert(sizeof(WarpSums) <= sizeof(shared.tokens) + sizeof(shared.weights));
    WarpSums& parts = reinterpret_cast<WarpSums&>(shared);
    const Tile& tile = own.job.tile;
#pragma unroll
    for (int first = 0; first < TOKEN_TILES; first += WarpSums::ROUND_TILES) {
        sync_named(1, 32 * WARPS);
        parts.put(own.warp_n * WARPS_K + own.warp_k, sums, first);
        sync_named(1, 32 * WARPS);
        for (int j = own.warp_k; j < WarpSums::ROUND_TILES && 8 * (first + j) < tile.batch.rows; j += WARPS_K) {
            float total[TILES][4] = {};
#pragma unroll
            for (int i = 0; i < TILES; ++i) parts.add_up<WARPS_K>(total[i], own.warp_n * WARPS_K, i, j);
            TileWriter(p.results, tile, own.warp_n, 8 * (first + j)).write_next(p.results, finish, total);
        }
    }
}
/*% endif %*/

// Each height has a loop of its own, as a branch between two MMAs would leave the tensor cores idle.
DEVICE void multiply_batch(Sums& sums, const Consumer& own) {
/*% for height in plan.heights[:-1] %*/
    if (own.job.tile.batch.rows <= {{ height }}) return multiply<{{ height }} / 8>(sums, own);
/*% endfor %*/
    multiply<TOKEN_TILES>(sums, own);
}

DEVICE void consume(const Params& p, Shared& shared, int warp) {
    Ring<STAGES> ring{shared.barriers};
    // The producers have brought a job's batch into L1 by the time that the consumers look it up.
    for_each_job<false>(p, [&](const Job& job) {
        const Consumer own{shared, p.weight, job, ring, warp % WARPS_N, WARPS_K > 1 ? warp / WARPS_N : 0};
        // The factors are asked for early, unless the sums leave them no registers.
        constexpr bool EARLY = {{ plan.loads_factors_early }};
        TileFactors factors;
        if (EARLY) factors.load(p.weight, job.tile, own.warp_n);
        Sums sums = {};
        multiply_batch(sums, own);
        // The batch adds nothing, but stops ptxas from working out the columns early and holding them in registers.
        const int warp_n = own.warp_n + (job.tile.batch.rows >> 31);
        if (!EARLY) factors.load(p.weight, job.tile, warp_n);
/*% if plan.warps_k > 1 %*/
        write_shared_sums(p, shared, own, {p.weight, factors}, sums);
/*% else %*/
        write_job(p, job, factors, warp_n, sums, reinterpret_cast<u8*>(&shared + 1));
/*% endif %*/
        sync_warp();
    });
}

DEVICE void run_tiles(const Params& p) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_index();
    if (threadIdx.x == 0) {
        if (!RAGGED) prefetch_tensor_map(&p.first_half);
        p.tokens.prefetch_map();
        if (GATED && !RAGGED) prefetch_tensor_map(&p.second_half);
        mbarrier_init(&shared.may_begin, 1);
        shared.barriers.init(PRODUCER_THREADS / 32, WARPS);
    }
    sync_block();
    if (Job job; warp == 0 && guess_job(p, job)) prefetch_while_waiting(p, shared, job);
    griddep_wait();
    if (threadIdx.x == 32 * WARPS - 1) mbarrier_arrive(&shared.may_begin);
    if (warp >= WARPS) {
/*% if plan.registers %*/
        setmaxnreg_dec<{{ plan.registers[0] }}>();
/*% endif %*/
        produce(p, shared, warp - WARPS);
    } else {
/*% if plan.registers %*/
        setmaxnreg_inc<{{ plan.registers[1] }}>();
/*% endif %*/
        consume(p, shared, warp);
    }
}
