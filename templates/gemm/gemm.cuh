// What the two GEMM kernels share: the problem, their arguments and the way out to d.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/
/*% include "common/mma.cuh" %*/
/*% include "common/any_float.cuh" %*/

enum class Grouping { dense, batched, masked, indexed, psum, k_grouped, k_sliced };

constexpr int N = {{ plan.gemm.n }}, K = {{ plan.gemm.k }};
constexpr Grouping GROUPING = Grouping::{{ plan.gemm.grouping }};
// The host knows every tile. Other groupings learn theirs from device data, which is not ready before griddep_wait().
constexpr bool REGULAR = GROUPING != Grouping::masked && GROUPING != Grouping::indexed && GROUPING != Grouping::psum;
constexpr Float OUT = Float::{{ plan.gemm.out_type }};
constexpr bool ACCUMULATE = {{ plan.gemm.accumulate }}, ALIGNED = {{ plan.gemm.aligned }};
constexpr bool FP4 = {{ plan.gemm.b_type == "e2m1" }}, BF16 = {{ plan.gemm.b_type == "bf16" }};
constexpr bool A_FP4 = {{ plan.gemm.a_fp4 }}, NVFP4 = {{ plan.gemm.is_nvfp4 }}, WHOLE_ROWS = {{ plan.gemm.whole_rows }};

// A K block is 128 elements, or 64 of bf16.
constexpr int K_BLOCKS = ceil_div(K, BF16 ? 64 : 128), A_BLOCK_BYTES = A_FP4 ? 64 : 128, B_BLOCK_BYTES = FP4 ? 64 : 128;
constexpr int A_ROW_BYTES = BF16 ? 2 * K : A_FP4 ? K / 2 : K, B_ROW_BYTES = BF16 ? 2 * K : FP4 ? K / 2 : K;

/*% include "gemm/scales.cuh" %*/

/*% for name, format in [("ScalesA", plan.gemm.sfa), ("ScalesB", plan.gemm.sfb)] %*/
/*% if format %*/
using {{ name }} = Scales<ScaleType::{{ format.type }}, {{ format.rows }}, {{ format.depth }}>;
/*% else %*/
using {{ name }} = Scales<ScaleType::none, 128, 128>;
/*% endif %*/
/*% endfor %*/

// In bytes. Where all groups share one matrix, its group stride is 0.
struct Strides {
    i64 group, row;
    DEVICE i64 offset(int g, int r) const { return g * group + r * row; }
};

struct Gemm {
    const u8 *a, *b, *sfa, *sfb, *c;
    u8* d;
    const int* layout;  // masked_m or grouped_layout
    Strides a_strides, b_strides, c_strides, d_strides;
    ScaleStrides sfa_strides, sfb_strides;
    int m, groups, alignment;
    int band;      // tiles are walked in bands this many tiles tall, whose rows stay in L2
    int prefetch;  // K blocks of its first weights that a block asks L2 for while the kernel before it still runs
    int height;    // of the tile kernel's tiles: its BLOCK_M, or less to share the rows evenly
    int c_type;    // a Float. Where it is not d's, as for a bias, c is rounded to d's type
    int k_count;   // k_grouped: the K blocks of all groups. k_sliced: the slices
    int k_words;   // k_grouped: the words in a row of packed 128-deep scales, in which each group starts a new one
    const u8 *global_a, *global_b;  // NVFP4's float32 scale for each row, or null for 1. Their strides may be 0
    Strides global_a_strides, global_b_strides;
    const TensorMap* group_maps;  // of A and B, for each stacked group
};

/*% include "gemm/scheduler.cuh" %*/
/*% include "common/reduce.cuh" %*/

// Where a column of the product lies in d, which may have a gap in the middle of each head.
DEVICE int column_in_d(int column) {
/*% if plan.gemm.heads %*/
    constexpr int LEFT = {{ plan.gemm.heads.left }}, RIGHT = {{ plan.gemm.heads.right }};
    constexpr int GAP = {{ plan.gemm.heads.gap }};
    return column + (column + RIGHT) / (LEFT + RIGHT) * GAP;
/*% else %*/
    return column;
/*% endif %*/
}

template <int COUNT> DEVICE void add_c(const Gemm& p, int group, int row, int column, float (&values)[COUNT]) {
    if constexpr (ACCUMULATE) {
        const u8* c = p.c + p.c_strides.offset(group, row);
#pragma unroll
        for (int e = 0; e < COUNT; ++e)
            if (column + e < N) values[e] += round_to<OUT>(load_any_float(c, column + e, p.c_type));
    }
}

// Stores COUNT (2 or 4) results, from a column that is a multiple of COUNT.
template <int COUNT> DEVICE void store_run(const Gemm& p, int group, int row, int column, float (&values)[COUNT]) {
    u8* d = p.d + p.d_strides.offset(group, row);
    if constexpr (ALIGNED) {
        constexpr int WORDS = COUNT * bytes_of(OUT) / 4;
        Words<WORDS> run;
#pragma unroll
        for (int w = 0; w < WORDS; ++w) {
            if constexpr (OUT == Float::f32) run.w[w] = as_bits(values[w]);
            else run.w[w] = pack_pair<OUT>(values[2 * w], values[2 * w + 1]);
        }
        if (column < N) store(reinterpret_cast<Words<WORDS>*>(d + column_in_d(column) * bytes_of(OUT)), run);
    } else {
#pragma unroll
        for (int e = 0; e < COUNT; ++e)
            if (column + e < N) store_float<OUT>(d, column_in_d(column + e), values[e]);
    }
}

// The same for finished sums, which still lack c.
template <int COUNT> DEVICE void write_run(const Gemm& p, int group, int row, int column, float (&values)[COUNT]) {
    add_c(p, group, row, column, values);
    store_run(p, group, row, column, values);
}
