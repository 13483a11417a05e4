// From a token's logits to its experts and their weights, by one warp. The choice is exact: of equal keys the lower
// expert wins, and a NaN beats all, so that it shows in the token's result.

enum class Scoring { softmax, sigmoid, sqrtsoftplus };

/*% set choice = plan.choice %*/
constexpr Scoring SCORING = Scoring::{{ choice.scoring }};
constexpr bool RENORMALIZES = {{ choice.renormalize }}, BY_TABLE = {{ choice.by_table }};
constexpr bool HAS_BIAS = {{ choice.bias_type is not none }};
constexpr Float CHOICE_BIAS = Float::{{ choice.bias_type or "f32" }};
constexpr int EXPERTS = {{ choice.experts }}, GROUPS = {{ choice.groups }}, TOP_GROUPS = {{ choice.top_groups }};
// GROUP_LANES neighbouring lanes share a group, and take its experts in turn.
constexpr int GROUP_SIZE = EXPERTS / GROUPS, GROUP_LANES = {{ choice.group_lanes }};
constexpr int LANE_EXPERTS = ceil_div(GROUP_SIZE, GROUP_LANES);
/*% include "expert_block/pending.cuh" %*/

DEVICE int own_expert(int i) { return lane() / GROUP_LANES * GROUP_SIZE + lane() % GROUP_LANES + i * GROUP_LANES; }
DEVICE bool is_expert(int i) {
    return lane() < GROUPS * GROUP_LANES && lane() % GROUP_LANES + i * GROUP_LANES < GROUP_SIZE;
}

// A lane that has no such expert may still load.
DEVICE int any_expert(int i) { return is_expert(i) ? own_expert(i) : 0; }

// The value is worked out first: NVRTC 13 may read zeros too soon if an instruction that can be skipped replaces them.
template <class T> DEVICE T or_zero(bool is_kept, T value) { return is_kept ? value : 0; }

// Keys are in the order of their values. No value has the key 0, which marks what cannot be chosen.
DEVICE u32 key_of(float value) {
    const u32 bits = as_bits(value + 0.0f);  // the sum turns -0 into 0
    return value != value ? ~0u : bits ^ (u32(int(bits) >> 31) | 1u << 31);
}
DEVICE float value_of(u32 key) { return as_float(key ^ (u32(int(~key) >> 31) | 1u << 31)); }

// Only a softmax uses the fields: its scores are exp(logit - shift) * factor.
struct Scorer {
    float shift = 0, factor = 1;

    DEVICE float operator()(float logit) const {
        if constexpr (SCORING == Scoring::softmax) return exp_approx(logit - shift) * factor;
        if constexpr (SCORING == Scoring::sigmoid) return sigmoid(logit);
        // Near 1 the logarithm is too coarse, so a series takes its place.
        const float e = exp_approx(-fabsf(logit));
        const float series = e * (1.0f + e * (-0.5f + e * (0.33333333f - 0.25f * e)));
        const float logarithm = 0.69314718f * log2_approx(1.0f + e);
        const float softplus = fmaxf(logit, 0.0f) + (e < 0.0625f ? series : logarithm);
        return softplus * rsqrt_approx(fmaxf(softplus, 1e-30f));
    }
};

using LaneLogits = float[LANE_EXPERTS];
using LaneKeys = u32[LANE_EXPERTS];

DEVICE Scorer scorer_for(const LaneLogits& logits) {
    Scorer scorer;
    if constexpr (SCORING == Scoring::softmax) {
        u32 largest = 0;
        float sum = 0;
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; ++i) largest = max(largest, or_zero(is_expert(i), key_of(logits[i])));
        scorer.shift = value_of(warp_max(largest));
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; ++i) sum += or_zero(is_expert(i), scorer(logits[i]));
        scorer.factor = rcp_approx(warp_total(sum));
    }
    return scorer;
}

// A group counts by its best expert or, with a bias, by the sum of its best two.
DEVICE void keep_best_groups(LaneKeys& keys) {
    u32 first = 0, second = 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) second = max(second, min(first, keys[i])), first = max(first, keys[i]);
#pragma unroll
    for (int mask = 1; mask < GROUP_LANES; mask *= 2) {
        const u32 other = shuffle_xor(first, mask);
        if (HAS_BIAS) second = max(max(second, shuffle_xor(second, mask)), min(first, other));
        first = max(first, other);
    }
    const u32 own = HAS_BIAS ? key_of(value_of(first) + value_of(second)) : first;
    int ahead = 0;
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
        const u32 other = shuffle(own, group * GROUP_LANES);
        ahead += group < lane() / GROUP_LANES ? other >= own : other > own;
    }
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) keys[i] = ahead < TOP_GROUPS ? keys[i] : 0;
}

// Lane j gets the expert with the j-th best key, for j below `count`. Other lanes get -1.
DEVICE int best_experts(LaneKeys& keys, int count) {
    int chosen = -1;
#pragma unroll 1
    for (int round = 0; round < count; ++round) {
        u32 best[LANE_EXPERTS], places[LANE_EXPERTS];
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; ++i) best[i] = keys[i], places[i] = i;
#pragma unroll
        for (int step = 1; step < LANE_EXPERTS; step *= 2)
#pragma unroll
            for (int i = 0; i + step < LANE_EXPERTS; i += 2 * step) {
                places[i] = best[i + step] > best[i] ? places[i + step] : places[i];
                best[i] = max(best[i], best[i + step]);
            }
        const int expert = ~warp_max(best[0] == warp_max(best[0]) ? ~u32(own_expert(places[0])) : 0);
        chosen = lane() == round ? expert : chosen;
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; ++i) keys[i] = expert - own_expert(0) == i * GROUP_LANES ? 0 : keys[i];
    }
    return chosen;
}

struct Chooser {
    const float* logits;  // [tokens, EXPERTS]
    const u8* bias;
    int* ids;  // [tokens, TOP_K], as the router's kernel has left them
    float* weights;
    float scale;

    DEVICE void load_logits(LaneLogits& own, int token) const {
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; ++i)
            own[i] = load(logits + i64(token) * EXPERTS + any_expert(i));
    }

    // Lane j gets choice j, for j below `count`. With no bias the logits are the keys, as every score grows with them.
    DEVICE int choose(int token, int count) const {
        LaneLogits own, biases;
        load_logits(own, token);
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; ++i)
            biases[i] = HAS_BIAS ? load_float<CHOICE_BIAS>(bias, any_expert(i)) : 0.0f;
        const Scorer score = HAS_BIAS ? scorer_for(own) : Scorer();
        LaneKeys keys;
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; ++i)
            keys[i] = or_zero(is_expert(i), key_of(HAS_BIAS ? score(own[i]) + biases[i] : own[i]));
        if constexpr (TOP_GROUPS < GROUPS) keep_best_groups(keys);
        return best_experts(keys, count);
    }

    // Lane j gives the id of choice j, and gets its weight.
    DEVICE float weigh(int token, int id) const {
        const float logit = load(logits + i64(token) * EXPERTS + max(id, 0));
        Scorer score;
        if constexpr (SCORING == Scoring::softmax && RENORMALIZES) {
            score.shift = value_of(warp_max(or_zero(id >= 0, key_of(logit))));
        } else if constexpr (SCORING == Scoring::softmax) {
            LaneLogits own;
            load_logits(own, token);
            score = scorer_for(own);
        }
        const float weight = or_zero(id >= 0, score(logit));
        return scale * (RENORMALIZES ? weight / (warp_total(weight) + 1e-20f) : weight);
    }

    // Writes a token's ids and weights. The ids go first, since other blocks may be waiting for them.
    DEVICE void publish(int token) const {
        int id = lane() < TOP_K ? load_from_l2(ids + token * TOP_K + lane()) : -1;
        if constexpr (!BY_TABLE) {
            const int chosen = choose(token, TOP_K);
            if (id == PENDING) store(ids + token * TOP_K + lane(), id = chosen);
        }
        const float weight = weigh(token, id);
        if (lane() < TOP_K) store(weights + token * TOP_K + lane(), id < 0 ? 0.0f : weight);
    }
};
