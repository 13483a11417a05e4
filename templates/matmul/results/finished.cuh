// What both kinds of results start from. The including file gives BIAS, the type that a bias is rounded to, and
// activation.cuh.

// Makes a lane's results of its sums.
struct TileFinish {
    RowFinish rows[TILES][2];

    DEVICE TileFinish(const Weight& weight, const TileFactors& factors) {
#pragma unroll
        for (int at = 0; at < 2 * TILES; ++at) {
            RowFinish& row = rows[at / 2][at % 2] = weight.finish<BIAS>(factors.rows[at / 2][at % 2]);
            settle(row.gain), settle(row.bias);
        }
    }

    // Those in one group for token 2 in_quad() + parity. Value c is for the lane's column c ^ twist_of(quad()).
    DEVICE void group(float (&values)[OWN], const float (&sums)[TILES][4], int group, int parity, float limit) const {
#pragma unroll
        for (int c = 0; c < GROUP; ++c) {
            const int i = group * GROUP + c;
            const float top = rows[i][0].of(sums[i][parity]), bottom = rows[i][1].of(sums[i][2 + parity]);
            if constexpr (GATED) values[c] = activate(top, bottom, limit);
            else values[2 * c] = activate(top), values[2 * c + 1] = activate(bottom);
        }
    }
};
