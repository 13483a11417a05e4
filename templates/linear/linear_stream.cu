// A linear layer on up to 16 tokens that stay in 16 bits.
/*% include "linear/streamed.cuh" %*/

struct Params {
    Product product;
    const u8* x;
    i64 x_stride;  // in bytes
    int m;
};

static_assert(sizeof(WarpSums) == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with WarpSums");

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_linear_stream(const __grid_constant__ Params p) {
    p.product.prefetch(blockIdx.x);
    griddep_wait();
    griddep_launch_dependents();
    p.product.run(blockIdx.x, shared_memory<WarpSums>(), p.x, p.x_stride, p.m);
}
