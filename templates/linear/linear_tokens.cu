// Makes a linear layer's tokens, by a norm or by a gate, and writes them in 16 bits, quantised, or both ways. A block
// takes a row, or a chunk of one if nothing depends on the whole.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/

constexpr Float TOKEN = Float::{{ plan.x_type }};
constexpr int THREADS = {{ plan.threads }}, TOKEN_K = {{ plan.k }}, PIECES = {{ plan.pieces }};
constexpr int CHUNK = 8 * THREADS * PIECES, CHUNKS = ceil_div(TOKEN_K, CHUNK);
/*% include "matmul/tokens/normed.cuh" if plan.norm else "matmul/tokens/activated.cuh" %*/
/*% if plan.tokens %*/
/*% set form = plan.tokens %*/
/*% include "quantise/rows.cuh" %*/
/*% endif %*/

struct Params {
    {{ "Norm" if plan.norm else "Gate" }} source;
    Rows out;  // it may start at null
/*% if plan.tokens %*/
    QuantisedRows quantised;
    int scale_stride;  // from one block's scales to the next one's, which lie side by side for all rows
/*% endif %*/
};

struct Shared {
    float warp_squares[1][32];
    u32 warp_maxima[32];
};
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with Shared");

/*% if plan.tokens %*/
DEVICE void quantise(const Params& p, Shared& shared, const Words<4> (&pieces)[PIECES], int row, int first) {
    constexpr bool BY_ROW = {{ form.by_row }};
    float values[PIECES][8], scale = 0;
    u32 largest[PIECES], of_row = 0;
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
        unpack_piece<TOKEN>(values[i], pieces[i]);
        of_row = max(of_row, largest[i] = largest_magnitude(values[i]));
    }
    if constexpr (BY_ROW) {
        of_row = largest_among<32>(of_row);
        if (lane() == 0) shared.warp_maxima[threadIdx.x / 32] = of_row;
        sync_block();
        scale = scale_for(largest_among<32>(shared.warp_maxima[min(lane(), THREADS / 32 - 1)]));
        if (threadIdx.x == 0) store(p.quantised.scales + row, scale);
    }
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
        const int column = first + column_of_piece(i);
        const bool is_live = column < p.quantised.k;
        if (!BY_ROW) scale = scale_for(largest_among<16>(largest[i]));
        if (!BY_ROW && is_live && column % 128 == 0)
            store(p.quantised.scales + i64(column / 128) * p.scale_stride + row, scale);
        p.quantised.write_values(row, column, values[i], scale, is_live);
    }
}
/*% endif %*/

extern "C" __global__ void __launch_bounds__(THREADS) sm12x_linear_tokens(const __grid_constant__ Params p) {
    Shared& shared = shared_memory<Shared>();
    const int row = blockIdx.x / CHUNKS, first = blockIdx.x % CHUNKS * CHUNK;
    Words<4> pieces[1][PIECES];
    // The product then asks L2 for its first weights while this kernel runs.
    griddep_launch_dependents();
/*% if plan.norm %*/
    if (row == 0) p.source.prefetch();
    griddep_wait();
    p.source.fill(pieces, row, 1, true, shared.warp_squares);
/*% else %*/
    griddep_wait();
    p.source.fill(pieces[0], row, first);
/*% endif %*/
#pragma unroll
    for (int i = 0; i < PIECES; ++i)
        if (const int column = first + column_of_piece(i); p.out.start && column < TOKEN_K)
            store(p.out.piece(row, column), pieces[0][i]);
/*% if plan.tokens %*/
    quantise(p, shared, pieces[0], row, first);
/*% endif %*/
}
