// The running softmax of a block's heads, between the two products. A thread takes two heads and a few pairs of keys.

// What the products and the softmax pass to each other. Each dot product comes in PARTS parts.
template <int PARTS> struct alignas(16) Exchange {
    Words<4> dots[PARTS][HEADS / 2][KEYS / 2];  // two keys by two heads at each place
    Words<4> factors[HEADS];                    // from each part to a score
    float rescales[HEADS];                      // what the sums so far must be multiplied by

    // The order within a row avoids bank conflicts.
    DEVICE Words<4>& at(int part, int head_pair, int place) {
        return dots[part][head_pair][place ^ ((head_pair & 1) | (head_pair & 2) << 1)];
    }

    // Takes a warp's fragments.
    DEVICE void write(int part, int place, const float (&tiles)[HEAD_TILES][4]) {
#pragma unroll
        for (int j = 0; j < HEAD_TILES; ++j)
            at(part, 4 * j + in_quad(), place) = {as_bits(tiles[j][0]), as_bits(tiles[j][1]),
                                                  as_bits(tiles[j][2]), as_bits(tiles[j][3])};
    }
};

struct RunningSoftmax {
    static constexpr int LANES = HEADS == 32 ? 8 : 16, PAIRS = KEYS / 2 / LANES;  // lanes that share two heads
    // The anchor moves only when a score passes it by this much, so that most tiles need no rescaling. With more
    // room, a key that outweighs all others would often miss the weight of exactly 1, which bf16 does not round.
    static constexpr float HEADROOM = 1;

    using Weights = float[PAIRS][4];  // each for two keys by two heads

    Softmax heads[2];  // `sum` and `top` cover this lane's keys alone until finish()

    DEVICE RunningSoftmax() { heads[0] = heads[1] = {NO_ANCHOR, 0, -infinity()}; }

    static DEVICE int head_pair() { return threadIdx.x / LANES; }
    static DEVICE int place(int i) { return threadIdx.x % LANES + i * LANES; }
    static DEVICE bool has_heads() { return HEADS > 8 || head_pair() < HEADS / 2; }
    static DEVICE bool leads() { return threadIdx.x % LANES == 0; }

    static DEVICE float largest_of_lanes(float value) {
#pragma unroll
        for (int step = 1; step < LANES; step *= 2) value = fmaxf(value, shuffle_xor(value, step));
        return value;
    }

    // From a tile's dot products to this thread's weights. Bit i of `counting` says whether key i counts.
    template <class Core, int PARTS>
    DEVICE void add_tile(Weights& weights, Exchange<PARTS>& exchange, u32 counting) {
        const Words<4> factors[2] = {exchange.factors[2 * head_pair()], exchange.factors[2 * head_pair() + 1]};
        float scores[PAIRS][4] = {};
#pragma unroll
        for (int i = 0; i < PAIRS; ++i) {
            const int pair = Core::pair_at(i);
#pragma unroll
            for (int part = 0; part < PARTS; ++part) {
                const Words<4> dots = exchange.at(part, head_pair(), place(i));
#pragma unroll
                for (int e = 0; e < 4; ++e) scores[i][e] += as_float(dots.w[e]) * as_float(factors[e % 2].w[part]);
            }
#pragma unroll
            for (int e = 0; e < 4; ++e) {
                if (!(counting >> 2 * pair & 1 << e / 2)) scores[i][e] = -infinity();
                heads[e % 2].top = fmaxf(heads[e % 2].top, scores[i][e]);
            }
        }

        float rescales[2] = {1, 1};
        if (ballot(heads[0].top > heads[0].anchor + HEADROOM || heads[1].top > heads[1].anchor + HEADROOM)) {
#pragma unroll
            for (int h = 0; h < 2; ++h)
                if (const float top = largest_of_lanes(heads[h].top); top > heads[h].anchor + HEADROOM)
                    rescales[h] = exp2_approx(heads[h].anchor - top), heads[h].anchor = top;
        }
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            if (leads()) exchange.rescales[2 * head_pair() + h] = rescales[h];
            heads[h].sum *= rescales[h];
#pragma unroll
            for (int i = 0; i < PAIRS; ++i) {
                weights[i][h] = exp2_approx(scores[i][h] - heads[h].anchor);
                weights[i][h + 2] = exp2_approx(scores[i][h + 2] - heads[h].anchor);
                heads[h].sum += weights[i][h] + weights[i][h + 2];
            }
        }
    }

    DEVICE void finish() {
#pragma unroll
        for (Softmax& head : heads) {
            head.top = largest_of_lanes(head.top);
#pragma unroll
            for (int step = 1; step < LANES; step *= 2) head.sum += shuffle_xor(head.sum, step);
        }
    }
};
