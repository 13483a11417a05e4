// Joins the splits of a row's attention, always in the same order. A lane takes four dimensions of up to EACH splits,
// so that all its loads are in flight at once, and `ways` lanes share the splits of the same dimensions.

struct Splits {
    Softmax parts[EACH];
    Words<4> part_sums[EACH];

    // The pointers are those of split `way`, which is this lane's first of `count`.
    DEVICE void fetch(const Softmax* softmax, const float* sums, u32 way, u32 ways, u32 count) {
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            parts[i] = {NO_ANCHOR, 0, -infinity()}, part_sums[i] = {};
            if (way + i * ways < count) {
                parts[i] = load(softmax + i * ways);
                part_sums[i] = load(reinterpret_cast<const Words<4>*>(sums + i * ways * VALUE_DIM));
            }
        }
    }

    // The lanes that share dimensions lie `apart` from each other, within runs of `run` lanes. Each gets the whole
    // softmax, and in `sums` the attention's result.
    DEVICE Softmax join(float (&sums)[4], float sink, int apart, int run) const {
        Softmax whole = {NO_ANCHOR, 0, -infinity()};
#pragma unroll
        for (const Softmax& part : parts)
            whole.anchor = fmaxf(whole.anchor, part.anchor), whole.top = fmaxf(whole.top, part.top);
#pragma unroll 1
        for (int step = apart; step < run; step *= 2) {
            whole.anchor = fmaxf(whole.anchor, shuffle_xor(whole.anchor, step));
            whole.top = fmaxf(whole.top, shuffle_xor(whole.top, step));
        }
        // A split with no weight may have left its sums unwritten. The first is masked rather than skipped, since
        // NVRTC 13 may read zeros too soon where an instruction that can be skipped replaces them.
        const float first_weight = exp2_approx(parts[0].anchor - whole.anchor);
        const u32 mask = -u32(parts[0].sum != 0);
        whole.sum = parts[0].sum * first_weight;
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[e] = as_float(part_sums[0].w[e] & mask) * first_weight;
#pragma unroll
        for (int i = 1; i < EACH; ++i) {
            if (parts[i].sum == 0) continue;
            const float weight = exp2_approx(parts[i].anchor - whole.anchor);
            whole.sum += parts[i].sum * weight;
#pragma unroll
            for (int e = 0; e < 4; ++e) sums[e] += as_float(part_sums[i].w[e]) * weight;
        }
#pragma unroll 1
        for (int step = apart; step < run; step *= 2) {
            whole.sum += shuffle_xor(whole.sum, step);
#pragma unroll
            for (float& sum : sums) sum += shuffle_xor(sum, step);
        }
#pragma unroll
        for (float& sum : sums) sum *= Results::normaliser(whole, sink);
        return whole;
    }
};
