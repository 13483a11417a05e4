// Either half of an expert layer on many tokens, batch by batch as the sort has listed them. The first half gathers
// its tokens and applies the activation. Both write a row for each live slot, in the sort's order.
/*% include "matmul/weight.cuh" %*/
/*% include "matmul/results/activation.cuh" %*/

constexpr Float OUT = Float::bf16, BIAS = Float::f32;  // fp16 could overflow where the layer's result does not
constexpr bool ALIGNED_OUT = true;
/*% include "matmul/tile_shape.cuh" %*/
/*% include "matmul/stage.cuh" %*/
/*% include "matmul/tokens/gathered.cuh" if plan.activation else "matmul/tokens/plain.cuh" %*/
/*% include "matmul/results/quantised.cuh" if plan.exchange_bytes else "matmul/results/stored.cuh" %*/

struct Params {
    TensorMap first_half, second_half;
    Tokens tokens;
    Weight weight;
    Results results;
    const Batch* batches;
    const int* batch_count;
    Ahead ahead;
    int experts;
    bool read_once;  // few experts have a second batch
};

struct Job {
    Tile tile;
    static constexpr int first = 0, end = K_STAGES;
};

DEVICE u32 count_jobs(const Params& p) { return load(p.batch_count) * ACROSS; }

DEVICE Job find_job(const Params& p, u32 index, u32 count) {
    return {find_tile(index, count / ACROSS, [&](int at) { return load(p.batches + at); })};
}

// Most experts have one batch. Where some have none, the first experts' weights still serve the first jobs.
DEVICE bool guess_job(const Params& p, Job& job) {
    if (blockIdx.x >= p.experts * ACROSS) return false;
    job = {find_tile(blockIdx.x, p.experts, [](int at) { return Batch{at}; })};
    return true;
}

DEVICE void write_job(const Params& p, const Job& job, const TileFactors& factors, int warp_n, const Sums& sums,
                      u8* memory) {
    write_tile(p.results, {p.weight, factors}, job.tile, warp_n, sums, memory);
}

/*% include "matmul/tile.cuh" %*/

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_moe_tile(const __grid_constant__ Params p) {
    run_tiles(p);
}
