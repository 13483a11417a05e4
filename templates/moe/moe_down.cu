// The second half of an expert layer on a few tokens. A block gives some columns of one token: its warps share the
// token's slots, and their weighted sums are added in a fixed order. An expert that tokens share is read for each.
/*% include "linear/weight.cuh" %*/
/*% include "linear/stream.cuh" %*/
/*% include "moe/routing.cuh" %*/
/*% include "moe/down.cuh" %*/

static_assert(sizeof(WarpSums) == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with WarpSums");

// Asks L2 for a block's rows of one expert, if they follow one another with no gap.
DEVICE void prefetch_rows(const Weight& weight, int expert, int row) {
    if (expert < 0 || weight.row_stride != ROW_BYTES) return;
    if (elect()) prefetch_l2(weight.row_values(expert, row), 16 * TILES * ROW_BYTES);
    if (SCALES_VALUES)
        for (u32 byte = 128 * lane(); byte < 16 * TILES * K / SCALE_DEPTH; byte += 128 * 32)
            prefetch_line(weight.row_scales(expert, row) + byte);
}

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
    if ({{ plan.prefetches }} && warp_k == 0)
        for (int choice = warp / WARPS_K; choice < TOP_K; choice += WARPS / WARPS_K)
            prefetch_rows(p.weight, shuffle(experts, choice), column - quad());

    // Every column of the MMA holds the same token, so only the even elements of a fragment are kept.
    Sums weighted = {};
#pragma unroll 1
    for (int first = 0; first < TOP_K; first += WARPS / WARPS_K) {
        const int choice = first + warp / WARPS_K, slot = token * TOP_K + choice;
        const int expert = shuffle(experts, choice % 32);
        if (choice >= TOP_K || expert < 0) continue;
        RowFactors factors[TILES][2];
#pragma unroll
        for (int at = 0; at < 2 * TILES; ++at)
            factors[at / 2][at % 2] = p.weight.load_factors(expert, row_of(at / 2, at % 2));

        const u8* const hidden[1] = {p.hidden + slot * (2 * K)};
        const u32 weight_bits = p.routing.weight_bits_of(token, choice);
        Sums sums = {};
        add_product(sums, p.weight, expert, row_of, hidden, warp_k, [] { griddep_wait(); });
        const float weight = decode_any_float(weight_bits, p.routing.weights_type);
#pragma unroll
        for (int at = 0; at < 2 * TILES; ++at) {
            RowFactors& own = factors[at / 2][at % 2];
            if (warp_k) own.bias_bits = 0;  // only one of the warps that share K adds it
            weighted[at / 2][0][at % 2 * 2] += weight * p.weight.finish(sums[at / 2][0][at % 2 * 2], own);
        }
    }
    griddep_wait();
    shared.put(warp, weighted);
    sync_block();
    for (int tile = warp; tile < TILES; tile += WARPS) {
        float total[4] = {};
        shared.add_up<WARPS>(total, 0, tile);
        if (in_quad() < 2)
            store_float<X>(p.out + token * p.out_stride, row_of(tile, in_quad()),
                           (in_quad() ? total[2] : total[0]) * p.output_scale);
    }
}
