// Joins the splits of each row's attention, and applies the sink.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/
/*% include "attention/results.cuh" %*/

constexpr int THREADS = {{ plan.threads }}, EACH = {{ plan.splits_per_lane }};

/*% include "attention/merge.cuh" %*/

struct Params {
    Results results;
    const Softmax* split_softmax;  // [rows][heads][splits]
    const float* split_sums;
    u32 lanes, splits;  // the lanes that have work
    u32 ways;           // how many lanes share the splits of the same dimensions: a power of two
};

extern "C" __global__ void __launch_bounds__(THREADS) sm12x_attention_merge(const __grid_constant__ Params p) {
    const u32 across = 32 / p.ways, warps_per_head = VALUE_DIM / 4 / across, way = lane() / across;

    // The lanes make whole blocks, and the grid is never larger than they need.
    u32 thread = blockIdx.x * THREADS + threadIdx.x;
    do {
        const u32 row_head = thread / 32 / warps_per_head;
        const u32 row = row_head / p.results.heads, head = row_head % p.results.heads;
        const int dimension = 4 * (thread / 32 % warps_per_head * across + lane() % across);
        u8* out = p.results.out_of(row, head) + 2 * dimension;
        const float* own_sums = p.split_sums + (i64(row_head) * p.splits + way) * VALUE_DIM + dimension;
        const Softmax* own_softmax = p.split_softmax + i64(row_head) * p.splits + way;
        griddep_wait();
        griddep_launch_dependents();

        Splits splits;
        splits.fetch(own_softmax, own_sums, way, p.ways, p.splits);
        float sums[4];
        const Softmax whole = splits.join(sums, p.results.sink_of(head), across, 32);

        if (way) continue;
        store(reinterpret_cast<Words<2>*>(out), {cvt_bf16x2(sums[0], sums[1]), cvt_bf16x2(sums[2], sums[3])});
        if (dimension == 0) p.results.write_statistics(row, head, whole);
    } while ((thread += gridDim.x * THREADS) < p.lanes);
}
