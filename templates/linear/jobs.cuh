// How a linear layer's tiles are shared out. Where whole tiles would leave SMs idle, the last ones are cut along K.
// Each part then leaves its float32 sums in scratch, and linear_finish.cu adds them in order.

constexpr Float OUT = Float::{{ plan.out_type }}, BIAS = OUT;
constexpr bool ALIGNED_OUT = {{ plan.aligned }};
/*% include "matmul/results/activation.cuh" %*/
/*% include "matmul/tile_shape.cuh" %*/
/*% include "matmul/results/stored.cuh" %*/

struct Cuts {
    Words<4>* parts;  // [cut tiles, splits, batch_rows / 8, WARPS_N, TILES, 32]
    int m, batch_rows, batches;
    int whole_tiles, splits;

    DEVICE Tile tile(u32 index) const {
        return find_tile(index, batches, [&](int at) {
            return Batch{0, at * batch_rows, min(batch_rows, m - at * batch_rows)};
        });
    }

    // A lane's first fragment for the tokens from 8 j on, in the part with this number.
    DEVICE Words<4>* fragments(u32 part, int j, int warp_n) const {
        return parts + ((part * u32(batch_rows / 8) + j) * WARPS_N + warp_n) * TILES * 32 + lane();
    }
};
