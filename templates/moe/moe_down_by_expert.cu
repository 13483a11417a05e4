// The second half of an expert layer on enough tokens that some share an expert. A block gives some columns of all
// tokens. Its warps take the experts in turn, so each is read once, and then each token's slots are added in order.
/*% include "moe/down.cuh" %*/

constexpr int MAX_SLOTS = {{ plan.max_slots }}, COLUMNS = 8 * HALVES;
// The shared expert has further slots: PARTS for each token, which share its K.
constexpr int PARTS = {{ plan.shared.warps_k if plan.shared else 0 }}, ALL_SLOTS = {{ plan.all_slots }};
static_assert(WARPS_K == 1);

// Up to eight slots of one expert are a batch, which is known by its first slot.
struct Shared {
    float products[ALL_SLOTS][COLUMNS];  // of each slot, times its weight
    alignas(16) int experts[MAX_SLOTS];
    float weights[ALL_SLOTS];
    u16 members[MAX_SLOTS][8], counts[MAX_SLOTS], batches[MAX_SLOTS];
    alignas(16) int batch_count;
};
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with Shared");

// The batches come in any order, which changes no sum.
DEVICE void find_batches(const Params& p, Shared& shared) {
    for (int slot = threadIdx.x; slot < MAX_SLOTS; slot += THREADS) {
        const int real = min(slot, p.tokens * TOP_K - 1);
        const u32 weight_bits = p.routing.weight_bits_of(real / TOP_K, real % TOP_K);
        const int expert = p.routing.expert_of(p.routing.id_of(real));
        shared.experts[slot] = slot == real ? expert : -1;
        shared.weights[slot] = decode_any_float(weight_bits, p.routing.weights_type);
    }
/*% if plan.shared %*/
    for (int at = THREADS - 1 - threadIdx.x; at < p.tokens * PARTS; at += THREADS)
        shared.weights[MAX_SLOTS + at] = as_float(load_from_l2(p.shared.weights + at / PARTS));
/*% endif %*/
    if (threadIdx.x == 0) shared.batch_count = 0;
    sync_block();
    for (int slot = threadIdx.x; slot < MAX_SLOTS; slot += THREADS) {
        const int expert = shared.experts[slot];
        if (expert < 0) continue;
        // A bit for each slot of the same expert.
        u32 same[ceil_div(MAX_SLOTS, 32)] = {};
        int before = 0, after = 0;
#pragma unroll
        for (int other = 0; other < MAX_SLOTS; ++other)
            if (shared.experts[other] == expert) same[other / 32] |= 1u << other % 32;
#pragma unroll
        for (int word = 0; word < ceil_div(MAX_SLOTS, 32); ++word) {
            const u32 earlier = same[word] & u32((1ull << clamp(slot - 32 * word, 0, 32)) - 1);
            before += popcount(earlier), same[word] ^= earlier;
        }
        if (before % 8) continue;
#pragma unroll
        for (int word = 0; word < ceil_div(MAX_SLOTS, 32); ++word)
#pragma unroll 1
            for (u32 left = same[word]; left && after < 8; left &= left - 1)
                shared.members[slot][after++] = 32 * word + trailing_ones(~left);
        shared.counts[slot] = after;
        shared.batches[atomic_add_shared(&shared.batch_count, 1)] = slot;
    }
    sync_block();
}

// Multiplies the rows hidden_at(place) for each place below `count`, which give the products of slot_at(place).
template <class AnyWeight, class HiddenAt, class SlotAt>
DEVICE void multiply_batch(Shared& shared, const AnyWeight& weight, int expert, int count, HiddenAt hidden_at,
                           SlotAt slot_at, int warp_k) {
    const auto row_of = [&](int tile, int half) { return int(blockIdx.x) * COLUMNS + 16 * tile + 8 * half + quad(); };
    decltype(weight.load_factors(0, 0)) factors[TILES][2];
#pragma unroll
    for (int at = 0; at < HALVES; ++at)
        factors[at / 2][at % 2] = weight.load_factors(expert, row_of(at / 2, at % 2));

    const u8* const hidden[1] = {hidden_at(min(quad(), count - 1))};
    Sums sums = {};
    add_product(sums, weight, expert, row_of, hidden, warp_k, [] { griddep_wait(); });
#pragma unroll
    for (int parity = 0; parity < 2; ++parity) {
        if (2 * in_quad() + parity >= count) break;
        const int slot = slot_at(2 * in_quad() + parity);
#pragma unroll
        for (int at = 0; at < HALVES; ++at) {
            const float product = weight.finish(factors[at / 2][at % 2]).of(sums[0][at / 2][at % 2 * 2 + parity]);
            shared.products[slot][8 * at + quad()] = shared.weights[slot] * product;
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_moe_down_by_expert(const __grid_constant__ Params p) {
    Shared& shared = shared_memory<Shared>();
    // Only `hidden` must wait for the first half. So the first weights arrive while that still runs.
    griddep_inputs_are_final();
    griddep_launch_dependents();
    find_batches(p, shared);

    const int batch_count = warp_index() < ROUTED_WARPS ? shared.batch_count : 0;
#pragma unroll 1
    for (int batch = warp_index(); batch < batch_count; batch += ROUTED_WARPS) {
        const int first = shared.batches[batch];
        const auto slot_at = [&](int place) { return shared.members[first][place]; };
        const auto hidden_at = [&](int place) { return p.hidden + slot_at(place) * (2 * K); };
        multiply_batch(shared, p.weight, shared.experts[first], shared.counts[first], hidden_at, slot_at, 0);
    }
/*% if plan.shared %*/
    // Each further warp has one part of the shared expert's K, and eight tokens.
    const int own = warp_index() - ROUTED_WARPS, part = own % PARTS, first = own / PARTS * 8;
    if (own >= 0 && first < p.tokens) {
        const auto slot_at = [&](int place) { return MAX_SLOTS + (first + place) * PARTS + part; };
        const auto hidden_at = [&](int place) { return p.shared.hidden_of(first + place); };
        multiply_batch(shared, p.shared.weight, 0, min(p.tokens - first, 8), hidden_at, slot_at, part);
    }
/*% endif %*/
    griddep_wait();
    sync_block();
    for (int at = threadIdx.x; at < p.tokens * COLUMNS; at += THREADS) {
        const int token = at / COLUMNS, column = at % COLUMNS;
        float total = 0;
        // Every addition is made: NVRTC 13 may read zeros too soon if an instruction that can be skipped replaces them.
        const auto add = [&](int slot, bool is_live) {
            total += as_float(select_bits(-u32(is_live), as_bits(shared.products[slot][column]), 0));
        };
#pragma unroll
        for (int choice = 0; choice < TOP_K; ++choice)
            add(token * TOP_K + choice, shared.experts[token * TOP_K + choice] >= 0);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const int slot = MAX_SLOTS + token * PARTS + part;
            add(slot, !(shared.weights[slot] < 0));
        }
        store_float<OUT>(p.out + token * p.out_stride, blockIdx.x * COLUMNS + column, total * p.output_scale);
    }
}
