// Tokens whose rows follow one another, which TMA loads.
/*% include "matmul/tokens/scales.cuh" %*/

struct Tokens {
    static constexpr bool ARE_GATHERED = false;
    TensorMap map;
    int box_rows;
    TokenScales scales;

    DEVICE int row_of(int place) const { return place; }
    DEVICE void prefetch_map() const { prefetch_tensor_map(&map); }
    DEVICE int tma_bytes() const { return box_rows * TokenBoxes::ROW_BYTES; }
};

struct TokenLoader {
    DEVICE TokenLoader(const Tokens&, const Batch&, int) {}

    // The last producer warp asks for them, while the first asks for the weights.
    DEVICE void copy(TokenBoxes& to, Mbarrier* full, const Tokens& from, const Batch& batch, int stage,
                     int warp) const {
        if (warp != PRODUCER_THREADS / 32 - 1 || !elect()) return;
#pragma unroll
        for (int box = 0; box < TokenBoxes::COUNT; ++box)
            tma_load(to.bytes + box * TokenBoxes::BOX_BYTES, &from.map, full,
                     stage * TokenBoxes::ROW_BYTES + box * TokenBoxes::WIDTH, batch.first, 0);
    }
};
