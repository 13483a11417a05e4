// Joins the splits of each row's attention, and multiplies the result by its head's weight, which spares a launch.
// A cluster takes one head of a few rows. Each block joins an eighth of the dimensions, fetches the others' from their
// shared memory, and makes an eighth of the outputs. Outputs take the MMA's rows, and the quads' rows its columns.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/
/*% include "attention/results.cuh" %*/

constexpr int THREADS = {{ plan.threads }}, CLUSTER = {{ plan.cluster }}, EACH = {{ plan.splits_per_lane }};
constexpr int OUTPUTS = {{ plan.outputs }} / CLUSTER, TILES = OUTPUTS / 16;  // of a block
constexpr int WARPS = THREADS / 32, COLUMNS = 8;
static_assert(CLUSTER * WARPS * 16 == VALUE_DIM && COLUMNS * OUTPUTS <= 2 * THREADS);

/*% include "attention/merge.cuh" %*/

struct Params {
    Results results;
    const Softmax* split_softmax;  // [rows][heads][splits]
    const float* split_sums;
    const u8* weight;              // bf16 [heads][outputs][VALUE_DIM]
    i64 weight_head, weight_row;   // in bytes
    u32 units, rows, splits;
    u32 ways;  // how many quads share the splits of the same row: a power of two
};

struct Shared {
    Words<4> joined[2][COLUMNS][4];  // the block's 64 dimensions in bf16, as two runs of 32
    float products[WARPS][COLUMNS][OUTPUTS + 4];  // the padding avoids bank conflicts
};
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "ProjectPlan.smem_bytes disagrees with Shared");

extern "C" __global__ void __launch_bounds__(THREADS) sm12x_attention_project(const __grid_constant__ Params p) {
    Shared& shared = shared_memory<Shared>();
    const u32 rank = blockIdx.x % CLUSTER, warp = threadIdx.x / 32, way = quad() & (p.ways - 1);
    const int way_bits = popcount(p.ways - 1);
    griddep_inputs_are_final();

    // The grid has whole clusters, and never more than there are units.
    u32 unit = blockIdx.x / CLUSTER;
    do {
        const u32 head = unit % p.results.heads, first_row = unit / p.results.heads * (COLUMNS >> way_bits);
        // A warp multiplies 128 dimensions, of which a lane has eight in each run of 32.
        const u8* own_weights = p.weight + head * p.weight_head + (rank * OUTPUTS + quad()) * p.weight_row;
        Words<4> weights[2 * TILES][4];
#pragma unroll
        for (int i = 0; i < 2 * TILES; ++i)
#pragma unroll
            for (int run = 0; run < 4; ++run)
                weights[i][run] = load_once(reinterpret_cast<const Words<4>*>(own_weights + 8 * i * p.weight_row) +
                                            16 * warp + 4 * run + in_quad());
        // Rows past the last repeat it, and are not written.
        const u32 own_row = min(first_row + (quad() >> way_bits), p.rows - 1);
        const i64 split = (i64(own_row) * p.results.heads + head) * p.splits + way;
        const float* own_sums = p.split_sums + split * VALUE_DIM + 16 * (rank * WARPS + warp) + 4 * in_quad();
        griddep_wait();
        griddep_launch_dependents();

        Splits splits;
        splits.fetch(p.split_softmax + split, own_sums, way, p.ways, p.splits);
        float sums[4];
        splits.join(sums, -infinity(), 4, 4 * p.ways);
        auto* own_run = reinterpret_cast<Words<2>*>(shared.joined[warp / 2][quad()]);
        own_run[warp % 2 * 4 + in_quad()] = {cvt_bf16x2(sums[0], sums[1]), cvt_bf16x2(sums[2], sums[3])};
        sync_cluster();

        Words<4> values[4];
#pragma unroll
        for (int run = 0; run < 4; ++run)
            values[run] = load_cluster(&shared.joined[run % 2][quad()][in_quad()], 2 * warp + run / 2);
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
            float products[4] = {};
#pragma unroll
            for (int step = 0; step < 8; ++step) {
                const int run = step / 2, w = step % 2 * 2;
                const Words<4> upper = weights[2 * tile][run], lower = weights[2 * tile + 1][run];
                const u32 a[4] = {upper.w[w], lower.w[w], upper.w[w + 1], lower.w[w + 1]};
                const u32 b[2] = {values[run].w[w], values[run].w[w + 1]};
                mma_bf16(products, a, b);
            }
#pragma unroll
            for (int e = 0; e < 4; ++e)
                shared.products[warp][2 * in_quad() + e % 2][16 * tile + quad() + e / 2 * 8] = products[e];
        }
        sync_block();

        if (const u32 at = 2 * threadIdx.x; at < COLUMNS * OUTPUTS) {
            const u32 column = at / OUTPUTS, output = at % OUTPUTS, row = first_row + (column >> way_bits);
            float pair[2] = {};
#pragma unroll
            for (int e = 0; e < 2 * WARPS; ++e) pair[e % 2] += shared.products[e / 2][column][output + e % 2];
            u8* out = p.results.out + row * p.results.out_request + head * p.results.out_head;
            if (!(column & (p.ways - 1)) && row < p.rows)
                store(reinterpret_cast<u32*>(out + 2 * (rank * OUTPUTS + output)), cvt_bf16x2(pair[0], pair[1]));
        }
        sync_cluster_relaxed();  // the others may still be reading this block
    } while ((unit += gridDim.x / CLUSTER) < p.units);
}
