// Tokens that get a residual and an RMSNorm on their way to the product.
/*% include "matmul/tokens/pieces.cuh" %*/

constexpr Float NORM_WEIGHT = Float::{{ plan.norm.weight_type }};
constexpr int WEIGHT_PIECES = bytes_of(NORM_WEIGHT) / 2;
static_assert(8 * PIECES * THREADS >= TOKEN_K);

struct Norm {
    Rows x, residual, residual_out;  // the last two may start at null
    const Words<4>* weight;
    float eps, offset;

    // The weight was last read a whole step ago, so L2 is asked for it before the kernel's wait.
    DEVICE void prefetch() const {
        if (threadIdx.x == 0) prefetch_l2(weight, TOKEN_K * bytes_of(NORM_WEIGHT));
    }

    // The whole block calls this for the `count` rows from `first` on. Pieces past the end hold zeros. Of the blocks
    // that have the same rows, one `writes` the residual.
    template <int ROWS>
    DEVICE void fill(Words<4> (&pieces)[ROWS][PIECES], int first, int count, bool writes,
                     float (&warp_squares)[ROWS][32]) const {
        Words<4> added[ROWS][PIECES] = {}, factors[PIECES][WEIGHT_PIECES] = {};
#pragma unroll
        for (int at = 0; at < ROWS * PIECES; ++at) {
            const int r = at / PIECES, i = at % PIECES, column = column_of_piece(i);
            pieces[r][i] = {};
            if (r >= count || column >= TOKEN_K) continue;
            pieces[r][i] = load(x.piece(first + r, column));
            if (residual.start) added[r][i] = load(residual.piece(first + r, column));
#pragma unroll
            for (int w = 0; r == 0 && w < WEIGHT_PIECES; ++w)
                factors[i][w] = load(weight + column / 8 * WEIGHT_PIECES + w);
        }

#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            float squares = 0;
#pragma unroll
            for (int i = 0; i < PIECES; ++i) {
                Words<4>& piece = pieces[r][i];
#pragma unroll
                for (int w = 0; w < 4; ++w)
                    piece.w[w] = TOKEN == Float::bf16 ? add_bf16x2(piece.w[w], added[r][i].w[w])
                                                      : add_f16x2(piece.w[w], added[r][i].w[w]);
                if (writes && residual_out.start && r < count && column_of_piece(i) < TOKEN_K)
                    store(residual_out.piece(first + r, column_of_piece(i)), piece);
                float eight[8];
                unpack_piece<TOKEN>(eight, piece);
#pragma unroll
                for (int e = 0; e < 8; ++e) squares = fmaf(eight[e], eight[e], squares);
            }
            squares = warp_total(squares);
            if (lane() == 0) warp_squares[r][threadIdx.x / 32] = squares;
        }
        sync_block();

#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            float squares = 0;
#pragma unroll
            for (int warp = 0; warp < THREADS / 32; ++warp) squares += warp_squares[r][warp];
            const float shrink = rsqrt_approx(squares * (1.0f / TOKEN_K) + eps);
#pragma unroll
            for (int i = 0; i < PIECES; ++i) {
                if (column_of_piece(i) >= TOKEN_K) continue;
                float eight[8];
                unpack_piece<TOKEN>(eight, pieces[r][i]);
#pragma unroll
                for (int e = 0; e < 8; ++e) {
                    const float factor = NORM_WEIGHT == Float::f32 ? as_float(factors[i][e / 4 % WEIGHT_PIECES].w[e % 4])
                                                                   : widen<TOKEN>(factors[i][0].w[e / 2] >> e % 2 * 16);
                    eight[e] = eight[e] * shrink * (factor + offset);
                }
                pieces[r][i] = packed_piece(eight);
            }
        }
    }
};
