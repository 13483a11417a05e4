// What both kinds of results start from. The including file gives BIAS, the type that a bias is rounded to, and
// activation.cuh.

// A lane's results in one group for token 2 in_quad() + parity. Value c is for its column c ^ twist_of(quad()).
template <class AnyResults>
DEVICE void finish_group(float (&values)[OWN], const AnyResults& to, const Weight& weight, const TileFactors& factors,
                         const float (&sums)[TILES][4], int group, int parity) {
#pragma unroll
    for (int c = 0; c < GROUP; ++c) {
        const int i = group * GROUP + c;
        const float top = weight.finish<BIAS>(sums[i][parity], factors.rows[i][0]);
        const float bottom = weight.finish<BIAS>(sums[i][2 + parity], factors.rows[i][1]);
        if constexpr (GATED) values[c] = activate(top, bottom, to.limit);
        else values[2 * c] = activate(top), values[2 * c + 1] = activate(bottom);
    }
}
