// Tokens whose rows a list names, which all producer threads copy in pieces of 16 bytes.
/*% include "matmul/tokens/scales.cuh" %*/

struct Tokens {
    static constexpr bool ARE_GATHERED = true;
    const u8* values;
    i64 stride;  // in bytes
    const int* rows;
    TokenScales scales;

    DEVICE int row_of(int place) const { return load(rows + place); }
    DEVICE void prefetch_map() const {}
    DEVICE int tma_bytes() const { return 0; }
};

struct TokenLoader {
    static constexpr int PIECES = TokenBoxes::WIDTH / 16, AT_ONCE = PRODUCER_THREADS / PIECES;
    static constexpr int EACH = ceil_div(BLOCK_M, AT_ONCE);
    int rows[EACH], first;

    DEVICE TokenLoader(const Tokens& from, const Batch& batch, int thread) : first(thread / PIECES) {
#pragma unroll
        for (int i = 0; i < EACH; ++i) rows[i] = from.row_of(batch.first + min(first + i * AT_ONCE, batch.rows - 1));
    }

    // The places of tokens that do not exist keep what they held, and their sums are dropped.
    DEVICE void copy(TokenBoxes& to, Mbarrier*, const Tokens& from, const Batch& batch, int stage, int) const {
        const u32 own = lane() % PIECES * 16, start = stage * TokenBoxes::ROW_BYTES + own;
        u8* place = to.bytes + TokenBoxes::place(first, own);
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            if (first + i * AT_ONCE >= batch.rows) break;
            const u8* row = from.values + start + rows[i] * from.stride;
#pragma unroll
            for (int box = 0; box < TokenBoxes::COUNT; ++box) {
                // Quantised rows are padded to whole stages.
                const bool real = QUANTISED || K % STAGE_K == 0 || start + box * TokenBoxes::WIDTH < 2 * K;
                cp_async<16>(place + i * AT_ONCE * TokenBoxes::WIDTH + box * TokenBoxes::BOX_BYTES,
                             real ? row + box * TokenBoxes::WIDTH : from.values, real);
            }
        }
    }
};
