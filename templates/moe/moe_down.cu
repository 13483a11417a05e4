// The second half of an expert layer on a few tokens. A block gives some columns of one token: its warps share the
// token's slots, and their weighted sums are added in a fixed order. An expert that tokens share is read for each.
/*% include "matmul/weight.cuh" %*/
/*% include "matmul/stream.cuh" %*/
/*% include "moe/routing.cuh" %*/
/*% include "moe/down.cuh" %*/

static_assert(sizeof(WarpSums) == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with WarpSums");

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_moe_down(const __grid_constant__ Params p) {
    WarpSums& shared = shared_memory<WarpSums>();
    const int warp = warp_index(), warp_k = warp % WARPS_K;
    const int token = blockIdx.x % p.tokens, column = blockIdx.x / p.tokens * 16 * TILES + quad();
    const auto row_of = [&](int tile, int half) { return column + 16 * tile + 8 * half; };
    // Only `hidden` must wait for the first half. So the first weights arrive while that still runs.
    griddep_inputs_are_final();
    griddep_launch_dependents();

    // Lane j looks up choice j.
    const int experts = p.routing.expert_of(p.routing.id_of(token * TOP_K + min(lane(), TOP_K - 1)));

    // Every column of the MMA holds the same token, so each lane of a quad keeps just one of its two rows.
    const int own_half = in_quad() % 2;
    Sums weighted = {};
#pragma unroll 1
    for (int first = 0; first < TOP_K; first += WARPS / WARPS_K) {
        const int choice = first + warp / WARPS_K, slot = token * TOP_K + choice;
        const int expert = shuffle(experts, choice % 32);
        if (choice >= TOP_K || expert < 0) continue;
        RowFactors factors[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) factors[tile] = p.weight.load_factors(expert, row_of(tile, own_half));

        const u8* const hidden[1] = {p.hidden + slot * (2 * K)};
        const u32 weight_bits = p.routing.weight_bits_of(token, choice);
        Sums sums = {};
        add_product(sums, p.weight, expert, row_of, hidden, warp_k, [] { griddep_wait(); });
        const float weight = decode_any_float(weight_bits, p.routing.weights_type);
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
            if (warp_index() % WARPS_K) factors[tile].bias_bits = 0;  // only one of the warps that share K adds it
            const float sum = own_half ? sums[0][tile][2] : sums[0][tile][0];
            weighted[0][tile][0] += weight * p.weight.finish(sum, factors[tile]);
        }
    }
    griddep_wait();
    // Asking for the warp's index again frees its register meanwhile.
    shared.put(warp_index(), weighted);
    sync_block();
    for (int tile = warp_index(); tile < TILES; tile += WARPS) {
        float total[4] = {};
        shared.add_up<WARPS>(total, 0, tile);
        if (in_quad() < 2)
            store_float<OUT>(p.out + token * p.out_stride, row_of(tile, own_half), total[0] * p.output_scale);
    }
}
