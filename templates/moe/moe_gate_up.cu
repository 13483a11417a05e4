// The first half of an expert layer on a few tokens, with no sort. There are blocks for every slot, but only those of
// an expert's first slot work, on up to eight of its slots; then those of its ninth, and so on.
// An MMA tile holds eight gate rows and their eight up rows, so that one lane has both. With no gate it has 16 columns.
/*% include "matmul/weight.cuh" %*/
/*% include "matmul/stream.cuh" %*/
/*% include "moe/routing.cuh" %*/
/*% include "matmul/results/activation.cuh" %*/

constexpr int WIDTH = GATED ? N / 2 : N, TILE_COLUMNS = GATED ? 8 : 16, ACROSS = N / (16 * TILES);
// One token's experts differ, so its slots need not look for each other.
constexpr int MAX_TOKENS = {{ plan.max_tokens }}, ROUNDS = MAX_TOKENS == 1 ? 0 : ceil_div(MAX_TOKENS * TOP_K, 32);
static_assert(WARPS == WARPS_K && TOKEN_TILES == 1 && N % (16 * TILES) == 0);

struct Params {
    Weight weight;
    Routing routing;
    const u8* x;
    u8* hidden;    // bf16 [slots, WIDTH], since fp16 could overflow where the layer's result does not
    i64 x_stride;  // in bytes
    int slots;
    float limit;
};

struct Shared {
    WarpSums sums;
    int slots[WARPS][8];
};
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with Shared");

// Lists the slots that this block works on, and returns how many they are. Each warp finds them for itself, which is
// sooner done than a barrier.
DEVICE int find_slots(const Params& p, int own_slot, int id, const int (&ids)[ROUNDS + 1], int (&found)[8]) {
    int before = 0, count = 0;
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) {
        const int slot = 32 * i + lane();
        const bool is_own = ids[i] == id && slot >= own_slot && slot < p.slots;
        const u32 from_own_on = ballot(is_own);
        const int place = count + popcount(from_own_on & ((1u << lane()) - 1));
        if (is_own && place < 8) found[place] = slot;
        before += popcount(ballot(ids[i] == id && slot < own_slot));
        count += popcount(from_own_on);
    }
    sync_warp();
    return before % 8 ? 0 : min(count, 8);
}

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_moe_gate_up(const __grid_constant__ Params p) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_index(), own_slot = blockIdx.x / ACROSS;
    const int column = blockIdx.x % ACROSS * TILE_COLUMNS * TILES + quad();
    // The ids of all slots, a round for each 32, and then that of this block's own.
    const int* places[ROUNDS + 1];
#pragma unroll
    for (int i = 0; i <= ROUNDS; ++i) {
        places[i] = p.routing.find_id(i < ROUNDS ? min(32 * i + lane(), p.slots - 1) : own_slot);
        if (warp == 0 && blockIdx.x % ACROSS == 0) prefetch_line(places[i]);
    }
    griddep_wait();
    // Only now, because the second half reads the ids and its weights before its own wait.
    griddep_launch_dependents();

    int ids[ROUNDS + 1];
#pragma unroll
    for (int i = 0; i <= ROUNDS; ++i) ids[i] = p.routing.read_id(places[i]);
    const int expert = p.routing.expert_of(ids[ROUNDS]);
    const int count = ROUNDS ? find_slots(p, own_slot, ids[ROUNDS], ids, shared.slots[warp]) : 1;
    if (expert < 0 || count == 0) return;
    const auto slot_at = [&](int place) { return ROUNDS ? shared.slots[warp][place] : own_slot; };

    const auto row_of = [&](int tile, int part) {
        return INTERLEAVED ? 2 * (column + 8 * tile) + part : column + TILE_COLUMNS * tile + part * (GATED ? WIDTH : 8);
    };
    // The first warps finish the tiles. They ask for the factors now, so as not to wait later.
    constexpr int EACH = ceil_div(TILES, WARPS);
    RowFactors factors[EACH][2];
#pragma unroll
    for (int at = 0; at < 2 * EACH; ++at)
        if (warp < TILES)
            factors[at / 2][at % 2] =
                p.weight.load_factors(expert, row_of(warp + at / 2 * WARPS, at % 2), GATED ? at % 2 : 0);
    const u8* const tokens[1] = {p.x + u32(slot_at(min(quad(), count - 1))) / TOP_K * p.x_stride};

    Sums sums = {};
    add_product(sums, p.weight, expert, row_of, tokens, warp, [] {});
    shared.sums.put(warp, sums);
    sync_block();
    if (warp >= TILES) return;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        const int tile = warp + i * WARPS;
        float total[4] = {};
        shared.sums.add_up<WARPS>(total, 0, tile);
#pragma unroll
        for (int parity = 0; parity < 2; ++parity) {
            const float gate = p.weight.finish(total[parity], factors[i][0]);
            const float up = p.weight.finish(total[2 + parity], factors[i][1]);
            const int place = 2 * in_quad() + parity;
            if (place >= count) break;
            const int at = slot_at(place) * WIDTH + column + TILE_COLUMNS * tile;
            store_float<Float::bf16>(p.hidden, at, GATED ? activate(gate, up, p.limit) : activate(gate));
            if (!GATED) store_float<Float::bf16>(p.hidden, at + 8, activate(up));
        }
    }
}
