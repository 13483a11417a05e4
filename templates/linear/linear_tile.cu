// A linear layer on many tokens that stay in 16 bits.
/*% include "matmul/weight.cuh" %*/

constexpr Float OUT = Float::{{ plan.out_type }}, BIAS = OUT;
constexpr bool ALIGNED_OUT = {{ plan.aligned }}, GATED = false, INTERLEAVED = false;

struct Params {
    TensorMap first_half, second_half;
    Weight weight;
    const u8* x;
    u8* out;
    i64 x_stride, out_stride;  // in bytes
    int m, batch_rows;
};

DEVICE int count_batches(const Params& p) { return ceil_div(p.m, p.batch_rows); }

DEVICE Batch find_batch(const Params& p, int index) {
    return {0, index * p.batch_rows, min(p.batch_rows, p.m - index * p.batch_rows)};
}

DEVICE int token_of(const Params&, int row) { return row; }

/*% include "matmul/tile.cuh" %*/

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_linear_tile(const __grid_constant__ Params p) {
    run_tiles(p);
}
