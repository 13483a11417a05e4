// Adds up the parts of the tiles that linear_tile.cu has cut along K, in order. A block takes eight tokens of a tile.
/*% include "matmul/weight.cuh" %*/
/*% include "linear/jobs.cuh" %*/

struct Params {
    Weight weight;
    Results results;
    Cuts cuts;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS_N) sm12x_linear_finish(const __grid_constant__ Params p) {
    const u32 token_tiles = p.cuts.batch_rows / 8, cut = blockIdx.x / token_tiles, j = blockIdx.x % token_tiles;
    const Tile tile = p.cuts.tile(p.cuts.whole_tiles + cut);
    const int warp_n = warp_index();
    griddep_launch_dependents();
    griddep_wait();
    if (int(8 * j) >= tile.batch.rows) return;

    TileFactors factors;
    factors.load(p.weight, tile, warp_n);
    constexpr int AT_ONCE = 4;
    float total[TILES][4] = {};
#pragma unroll 1
    for (int first = 0; first < p.cuts.splits; first += AT_ONCE) {
        Words<4> parts[AT_ONCE * TILES] = {};
#pragma unroll
        for (int at = 0; at < AT_ONCE * TILES; ++at)
            if (const int part = first + at / TILES; part < p.cuts.splits)
                parts[at] = load_once(p.cuts.fragments(cut * p.cuts.splits + part, j, warp_n) + at % TILES * 32);
#pragma unroll
        for (int at = 0; at < AT_ONCE * TILES; ++at) add_words(total[at % TILES], parts[at]);
    }
    TileWriter(p.results, tile, warp_n, 8 * j).write_next(p.results, {p.weight, factors}, total);
}
