// The second half of an expert layer on a few tokens. A block gives some columns of one token: its warps share the
// token's slots, and their weighted sums are added in a fixed order. An expert that several tokens have is read for
// each, by neighbouring blocks, so that all but one find it in L2.
/*% include "moe/down.cuh" %*/

static_assert(sizeof(WarpSums) == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with WarpSums");

// Every column of the MMA holds the same token, so each lane of a quad keeps just one of its two rows.
DEVICE int own_half() { return in_quad() % 2; }

// Adds this warp's share of one expert's result. WARPS_ALONG warps share K. The router's weight is not yet decoded.
template <int WARPS_ALONG, class AnyWeight, class RowOf>
DEVICE void add_expert(Sums& weighted, const AnyWeight& weight, int expert, RowOf row_of, const u8* hidden_row,
                       int warp_k, u32 weight_bits, int weight_type) {
    decltype(weight.load_factors(0, 0)) factors[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) factors[tile] = weight.load_factors(expert, row_of(tile, own_half()));
    const u8* const hidden[1] = {hidden_row};
    Sums sums = {};
    add_product(sums, weight, expert, row_of, hidden, warp_k, [] { griddep_wait(); });
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
        if (warp_index() % WARPS_ALONG) factors[tile].bias_bits = 0;  // only one of the warps that share K adds it
        const float sum = own_half() ? sums[0][tile][2] : sums[0][tile][0];
        weighted[0][tile][0] += decode_any_float(weight_bits, weight_type) * weight.finish(factors[tile]).of(sum);
    }
}

template <class RowOf> DEVICE void add_routed(Sums& weighted, const Params& p, int token, int warp, RowOf row_of) {
    // Lane j looks up choice j.
    const int experts = p.routing.expert_of(p.routing.id_of(token * TOP_K + min(lane(), TOP_K - 1)));
#pragma unroll 1
    for (int first = 0; first < TOP_K; first += ROUTED_WARPS / WARPS_K) {
        const int choice = first + warp / WARPS_K, slot = token * TOP_K + choice;
        const int expert = shuffle(experts, choice % 32);
        if (choice >= TOP_K || expert < 0) continue;
        add_expert<WARPS_K>(weighted, p.weight, expert, row_of, p.hidden + slot * (2 * K), warp % WARPS_K,
                            p.routing.weight_bits_of(token, choice), p.routing.weights_type);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_moe_down(const __grid_constant__ Params p) {
    WarpSums& shared = shared_memory<WarpSums>();
    const int warp = warp_index(), token = blockIdx.x % p.tokens, column = blockIdx.x / p.tokens * 16 * TILES + quad();
    const auto row_of = [&](int tile, int half) { return column + 16 * tile + 8 * half; };
    // Only `hidden` must wait for the first half. So the first weights arrive while that still runs.
    griddep_inputs_are_final();
    griddep_launch_dependents();

    Sums weighted = {};
/*% if plan.shared %*/
    if (warp >= ROUTED_WARPS) {
        const u32 bits = load_from_l2(p.shared.weights + token);
        add_expert<1>(weighted, p.shared.weight, 0, row_of, p.shared.hidden_of(token), warp - ROUTED_WARPS, bits,
                      int(Float::f32));
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile)
            if (as_float(bits) < 0) weighted[0][tile][0] = 0;
    } else
/*% endif %*/
        add_routed(weighted, p, token, warp, row_of);
    griddep_wait();
    // Asking for the warp's index again frees its register meanwhile.
    shared.put(warp_index(), weighted);
    sync_block();
    for (int tile = warp_index(); tile < TILES; tile += WARPS) {
        float total[4] = {};
        shared.add_up<WARPS>(total, 0, tile);
        if (in_quad() < 2)
            store_float<OUT>(p.out + token * p.out_stride, row_of(tile, own_half()), total[0] * p.output_scale);
    }
}
