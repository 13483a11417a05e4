// Casts rows to FP8 with a scale for each DEPTH elements. A thread takes eight elements.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/

constexpr Float IN = Float::{{ plan.problem.in_type }};
constexpr int DEPTH = {{ plan.problem.depth }}, LANES = DEPTH / 8, THREADS = {{ plan.threads }};
constexpr bool UE8M0 = {{ plan.problem.ue8m0 }}, PACKED = {{ plan.problem.packed }};
constexpr bool ALIGNED = {{ plan.problem.aligned }};

struct Params {
    const u8* x;
    u8 *values, *scales;
    i64 x_stride, scale_row, scale_column;  // in bytes
    int rows, k;
    int blocks;  // scales in a row, with a packed row's padding
    float floor;  // a block's largest magnitude counts as at least this
};

extern "C" __global__ void __launch_bounds__(THREADS) sm12x_quantise(const __grid_constant__ Params p) {
    griddep_wait();
    griddep_launch_dependents();
    const u32 index = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
    const int row = index / p.blocks, block = index % p.blocks, column = block * DEPTH + threadIdx.x % LANES * 8;
    const bool live = row < p.rows && column < p.k;

    float x[8] = {};
    const u8* from = p.x + row * p.x_stride;
    if (live && ALIGNED) {
        constexpr int EACH = 16 / bytes_of(IN);
#pragma unroll
        for (int first = 0; first < 8; first += EACH) {
            const Words<4> run = load(reinterpret_cast<const Words<4>*>(from) + (column + first) / EACH);
#pragma unroll
            for (int e = 0; e < EACH; ++e)
                x[first + e] = IN == Float::f32 ? as_float(run.w[e % 4]) : widen<IN>(run.w[e / 2] >> e % 2 * 16);
        }
    } else if (live) {
#pragma unroll
        for (int e = 0; e < 8; ++e)
            if (column + e < p.k) x[e] = load_float<IN>(from, column + e);
    }

    // Compared as integers, so that a NaN wins and shows in the scale.
    u32 largest = as_bits(p.floor);
#pragma unroll
    for (int e = 0; e < 8; ++e) largest = max(largest, as_bits(x[e]) & 0x7fffffff);
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2) largest = max(largest, shuffle_xor(largest, mask));
    float scale = as_float(largest) / 448.0f;
    // Infinity and NaN stay as they are, which packs as UE8M0's NaN.
    if (UE8M0 && largest < 0x7f800000) scale = as_float((as_bits(scale) + 0x7fffff) >> 23 << 23);

    if (row < p.rows && threadIdx.x % LANES == 0) {
        u8* to = p.scales + row * p.scale_row;
        if constexpr (PACKED) store(to + block / 4 * p.scale_column + block % 4, u8(live ? as_bits(scale) >> 23 : 0));
        else store(reinterpret_cast<float*>(to + block * p.scale_column), scale);
    }
    if (!live) return;
    Words<2> cast = {};
#pragma unroll
    for (int e = 0; e < 8; e += 2) cast.w[e / 4] |= u32(cvt_e4m3x2(x[e] / scale, x[e + 1] / scale)) << e % 4 * 8;
    u8* to = p.values + i64(row) * p.k + column;
    if constexpr (ALIGNED) {
        store(reinterpret_cast<Words<2>*>(to), cast);
    } else {
#pragma unroll
        for (int e = 0; e < 8; ++e)
            if (column + e < p.k) store(to + e, u8(cast.w[e / 4] >> e % 4 * 8));
    }
}
