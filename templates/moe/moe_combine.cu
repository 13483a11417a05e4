// Adds up each token's slots with their weights, in float32 and in the router's order. A thread takes eight columns.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/
/*% include "common/any_float.cuh" %*/
/*% include "moe/routing.cuh" %*/

constexpr Float X = Float::{{ plan.x_type }};
constexpr int THREADS = {{ plan.threads }}, AT_ONCE = clamp(TOP_K, 1, 8);

struct Params {
    Routing routing;
    const int* row_of_slot;
    const Words<4>* rows;  // bf16 [slots, pieces]
    u8* out;
    i64 out_stride;            // in bytes
    int pieces, token_blocks;  // of eight columns in a row, and the blocks that share a token
    float output_scale;
/*% if plan.adds_shared %*/
    const Words<4>* shared_rows;  // the shared expert's result, as bf16 [tokens, pieces]
    const float* shared_weights;  // a negative one skips the token
/*% endif %*/
};

DEVICE void add_row(float (&sums)[8], float weight, const Words<4>& values) {
#pragma unroll
    for (int e = 0; e < 8; ++e) sums[e] = fmaf(weight, widen<Float::bf16>(values.w[e / 2] >> e % 2 * 16), sums[e]);
}

extern "C" __global__ void __launch_bounds__(THREADS) sm12x_moe_combine(const __grid_constant__ Params p) {
    const int token = blockIdx.x / p.token_blocks, piece = blockIdx.x % p.token_blocks * THREADS + threadIdx.x;
    griddep_wait();
    griddep_launch_dependents();
    if (piece >= p.pieces) return;

    float sums[8] = {};
#pragma unroll 1
    for (int first = 0; first < TOP_K; first += AT_ONCE) {
        int rows[AT_ONCE];
        u32 weights[AT_ONCE];
        Words<4> values[AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const int choice = min(first + i, TOP_K - 1);
            rows[i] = first + i < TOP_K ? load(p.row_of_slot + token * TOP_K + choice) : -1;
            weights[i] = p.routing.weight_bits_of(token, choice);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (rows[i] >= 0) values[i] = load_once(p.rows + i64(rows[i]) * p.pieces + piece);
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            // The weight of a skipped slot may be NaN.
            add_row(sums, rows[i] >= 0 ? decode_any_float(weights[i], p.routing.weights_type) : 0.0f, values[i]);
        }
    }
/*% if plan.adds_shared %*/
    const Words<4> shared = load_once(p.shared_rows + i64(token) * p.pieces + piece);
    if (const float weight = load(p.shared_weights + token); !(weight < 0)) add_row(sums, weight, shared);
/*% endif %*/
    Words<4> result;
#pragma unroll
    for (int w = 0; w < 4; ++w)
        result.w[w] = pack_pair<X>(sums[2 * w] * p.output_scale, sums[2 * w + 1] * p.output_scale);
    store(reinterpret_cast<Words<4>*>(p.out + token * p.out_stride) + piece, result);
}
