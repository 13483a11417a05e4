// A linear layer on tokens that stay in 16 bits, through a ring in shared memory.
/*% include "matmul/weight.cuh" %*/
/*% include "linear/jobs.cuh" %*/
/*% include "matmul/stage.cuh" %*/
/*% include "matmul/tokens/plain.cuh" %*/

struct Params {
    TensorMap first_half, second_half;
    Tokens tokens;
    Weight weight;
    Results results;
    Cuts cuts;
    Ahead ahead;
    int jobs;
    bool read_once;  // no other block reads the same weights
};

struct Job {
    Tile tile;
    int first, end;
    int part;  // negative for a whole tile
};

DEVICE u32 count_jobs(const Params& p) { return p.jobs; }

DEVICE Job find_job(const Params& p, u32 index, u32) {
    const Cuts& cuts = p.cuts;
    const int part = int(index) - cuts.whole_tiles;
    if (WARPS_K > 1 || part < 0) return {cuts.tile(index), 0, K_STAGES, -1};
    const u32 splits = cuts.splits, own = part % splits;
    const int first = own * K_STAGES / splits, end = (own + 1) * K_STAGES / splits;
    return {cuts.tile(cuts.whole_tiles + part / splits), first, end, part};
}

DEVICE bool guess_job(const Params& p, Job& job) {
    job = find_job(p, blockIdx.x, p.jobs);
    return true;
}

DEVICE void write_job(const Params& p, const Job& job, const TileFactors& factors, int warp_n, const Sums& sums,
                      u8* memory) {
    if (job.part < 0) return write_tile(p.results, {p.weight, factors}, job.tile, warp_n, sums, memory);
    Words<4>* first = p.cuts.fragments(job.part, 0, warp_n);
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) {
        if (8 * j >= job.tile.batch.rows) break;
#pragma unroll
        for (int i = 0; i < TILES; ++i) store(first + (j * WARPS_N * TILES + i) * 32, as_words(sums[j][i]));
    }
}

/*% include "matmul/tile.cuh" %*/

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_linear_tile(const __grid_constant__ Params p) {
    run_tiles(p);
}
