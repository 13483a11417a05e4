// Tokens that are the activation of an earlier product's results: its gate columns and its up columns.
/*% include "matmul/tokens/pieces.cuh" %*/
/*% include "matmul/results/activation.cuh" %*/

constexpr Float IN = Float::{{ plan.in_type }};

struct Gate {
    Rows x;
    float limit;

    // The pieces of a row from column `first` on. Those past the end hold zeros.
    DEVICE void fill(Words<4> (&pieces)[PIECES], int row, int first) const {
        Words<4> loaded[PIECES][2] = {};
#pragma unroll
        for (int at = 0; at < (1 + GATED) * PIECES; ++at)
            if (const int part = at / PIECES, column = first + column_of_piece(at % PIECES); column < TOKEN_K)
                loaded[at % PIECES][part] =
                    load(x.piece(row, INTERLEAVED ? 2 * column + 8 * part : column + part * TOKEN_K));
#pragma unroll
        for (int i = 0; i < PIECES; ++i) {
            float both[2][8], eight[8];
            unpack_piece<IN>(both[0], loaded[i][0]), unpack_piece<IN>(both[1], loaded[i][1]);
#pragma unroll
            for (int e = 0; e < 8; ++e)
                eight[e] = INTERLEAVED ? activate(both[e / 4][2 * e % 8], both[e / 4][2 * e % 8 + 1], limit)
                           : GATED     ? activate(both[0][e], both[1][e], limit)
                                       : activate(both[0][e]);
            pieces[i] = packed_piece(eight);
        }
    }
};
