// Several linear layers on the same few tokens, and a norm before them. Each weight has blocks of its own, and a
// namespace for its format's constants. Each block makes the norm for itself, while L2 fetches its first weights.
/*% include "matmul/common.cuh" %*/

/*% for part in plan.parts %*/
namespace part{{ loop.index0 }} {
/*% with plan = part, is_nested = true, shares_tokens = plan.norm is not none %*/
/*% include "linear/streamed.cuh" %*/
/*% endwith %*/
}

/*% endfor %*/
constexpr Float TOKEN = part0::X;
constexpr int THREADS = part0::THREADS, TOKEN_K = part0::K, PIECES = ceil_div(TOKEN_K, 8 * THREADS);
/*% include "matmul/tokens/normed.cuh" if plan.norm else "matmul/tokens/pieces.cuh" %*/

struct Params {
/*% for part in plan.parts %*/
    part{{ loop.index0 }}::Product product{{ loop.index0 }};
/*% endfor %*/
/*% if plan.norm %*/
    Norm norm;
    Rows normed;  // it may start at null
/*% else %*/
    Rows x;
/*% endif %*/
    int m;
};

struct Shared {
    union {
/*% for part in plan.parts %*/
        part{{ loop.index0 }}::WarpSums sums{{ loop.index0 }};
/*% endfor %*/
    };
/*% if plan.norm %*/
    // The piece behind each row puts the next row in other banks.
    Words<4> tokens[{{ plan.norm_rows }}][TOKEN_K / 8 + 1];
    float warp_squares[{{ plan.norm_rows }}][32];
/*% endif %*/
};
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with Shared");

// Calls visit(product, block, sums) for this block's weight, with the block's number among that weight's.
template <class Visit> DEVICE void for_own_weight(const Params& p, Shared& shared, Visit visit) {
/*% for first, end in plan.block_ranges %*/
    if (blockIdx.x < {{ end }}) return visit(p.product{{ loop.index0 }}, blockIdx.x - {{ first }}, shared.sums{{ loop.index0 }});
/*% endfor %*/
}

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_linear_joined(const __grid_constant__ Params p) {
    Shared& shared = shared_memory<Shared>();
/*% if plan.norm %*/
    if (blockIdx.x == 0) p.norm.prefetch();
/*% endif %*/
    for_own_weight(p, shared, [](const auto& product, int block, auto&) { product.prefetch(block); });
    griddep_wait();
    griddep_launch_dependents();
/*% if plan.norm %*/
    constexpr int ROWS = {{ plan.norm_rows }};
    Words<4> pieces[ROWS][PIECES];
    p.norm.fill(pieces, 0, p.m, blockIdx.x == 0, shared.warp_squares);
#pragma unroll
    for (int at = 0; at < ROWS * PIECES; ++at) {
        const int row = at / PIECES, column = column_of_piece(at % PIECES);
        if (row >= p.m || column >= TOKEN_K) continue;
        shared.tokens[row][column / 8] = pieces[row][at % PIECES];
        if (blockIdx.x == 0 && p.normed.start) store(p.normed.piece(row, column), pieces[row][at % PIECES]);
    }
    sync_block();
    const Rows x = {reinterpret_cast<u8*>(shared.tokens), sizeof(shared.tokens[0])};
/*% else %*/
    const Rows x = p.x;
/*% endif %*/
    for_own_weight(p, shared, [&](const auto& product, int block, auto& sums) {
        product.run(block, sums, x.start, x.stride, p.m);
    });
}
