// Either half of an expert layer on many tokens, batch by batch as the sort has listed them. The first half gathers
// its tokens and applies the activation. Both write a row for each live slot, in the sort's order.
/*% include "matmul/weight.cuh" %*/
/*% include "moe/activation.cuh" %*/

constexpr Float OUT = X, BIAS = Float::f32;
constexpr bool ALIGNED_OUT = true, GATED = ACTIVATION != Activation::none;

struct Params {
    TensorMap first_half, second_half;
    Weight weight;
    const u8* x;
    u8* out;
    i64 x_stride, out_stride;  // in bytes
    const Batch* batches;
    const int *batch_count, *token_of_row;
    float limit;
};

DEVICE int count_batches(const Params& p) { return load(p.batch_count); }
DEVICE Batch find_batch(const Params& p, int index) { return load(p.batches + index); }
DEVICE int token_of(const Params& p, int row) { return GATED ? load(p.token_of_row + row) : row; }

/*% include "matmul/tile.cuh" %*/

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_moe_tile(const __grid_constant__ Params p) {
    run_tiles(p);
}
