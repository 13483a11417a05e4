// The first half of an expert layer on a few tokens, with no sort. There are ACROSS blocks for every slot, but only
// those of an expert's first slot work, on up to eight of its slots; then those of its ninth, and so on.

// One token's experts differ, so its slots need not look for each other.
constexpr int MAX_TOKENS = {{ plan.max_tokens }}, ROUNDS = MAX_TOKENS == 1 ? 0 : ceil_div(MAX_TOKENS * TOP_K, 32);

// The ids of all slots, a round for each 32, and then that of the block's own.
using SlotIds = int[ROUNDS + 1];

struct SlotMemory {
    WarpSums sums;
    int slots[WARPS][8];
};

struct Slots {
    Weight weight;
    Routing routing;
    const u8* x;
    u8* hidden;
    i64 x_stride;  // in bytes
    int count;
    float limit;

    // The slot whose id a lane keeps in this round.
    DEVICE int looked_at(int round, int block) const {
        return round < ROUNDS ? min(32 * round + lane(), count - 1) : block / ACROSS;
    }

    // Lists the slots that this block works on, and returns how many they are. Each warp finds them for itself, which
    // is sooner done than a barrier.
    DEVICE int find(int own_slot, const SlotIds& ids, int (&found)[8]) const {
        int before = 0, own = 0;
#pragma unroll
        for (int i = 0; i < ROUNDS; ++i) {
            const int slot = 32 * i + lane();
            const bool is_own = ids[i] == ids[ROUNDS] && slot >= own_slot && slot < count;
            const u32 from_own_on = ballot(is_own);
            const int place = own + popcount(from_own_on & ((1u << lane()) - 1));
            if (is_own && place < 8) found[place] = slot;
            before += popcount(ballot(ids[i] == ids[ROUNDS] && slot < own_slot));
            own += popcount(from_own_on);
        }
        sync_warp();
        return before % 8 ? 0 : min(own, 8);
    }

    DEVICE void run(int block, int warp, const SlotIds& ids, SlotMemory& shared) const {
        const int own_slot = block / ACROSS, expert = routing.expert_of(ids[ROUNDS]);
        const int found = ROUNDS ? find(own_slot, ids, shared.slots[warp]) : 1;
        if (expert < 0 || found == 0) return;
        const auto slot_at = [&](int place) { return ROUNDS ? shared.slots[warp][place] : own_slot; };
        const auto token_at = [&](int place) { return x + u32(slot_at(place)) / TOP_K * x_stride; };
        gate_up(weight, expert, block % ACROSS, found, token_at, slot_at, hidden, limit, warp, shared.sums);
    }
};
