// What the Hopper cores share. wgmma takes the weights from registers and reads the tokens from shared memory itself,
// so k keeps its order.
/*% include "common/hopper.cuh" %*/

static_assert(WARPS_K == 1 && WARPS_N % 4 == 0 && TokenBoxes::WIDTH == 128);

// Waits for the next stage, and returns the descriptor of its tokens.
DEVICE u32 wait_for_tokens(const Consumer& own) {
    own.ring.wait_full();
    if (Tokens::ARE_GATHERED) fence_proxy_async();  // cp.async gathered the tokens as ordinary stores would
    return wgmma_descriptor(own.shared.tokens[own.ring.slot].bytes);
}

// The descriptor for the stage's MMA number `step`, each 32 bytes deep.
DEVICE u32 tokens_at(u32 descriptor, int step) {
    return descriptor + step / 4 * TokenBoxes::BOX_BYTES / 16 + step % 4 * 2;
}

// A lane's eight values among the 32 of a row from `k` on, as they are stored: elements 2 in_quad() and the next of
// each eight.
DEVICE Words<BITS / 4> pick_values(const WeightBoxes& boxes, u32 row, u32 k) {
    Words<BITS / 4> picked;
    if constexpr (BITS == 4) {
        const auto all = *reinterpret_cast<const Words<4>*>(boxes.bytes + WeightBoxes::place(row, 0, k / 2));
        const u32 own = 0x40 + 0x11 * in_quad();
        picked.w[0] = prmt(prmt(all.w[0], all.w[1], own), prmt(all.w[2], all.w[3], own), 0x5410);
    } else {
#pragma unroll
        for (int w = 0; w < BITS / 4; ++w) {
            const u8* piece = boxes.bytes + WeightBoxes::place(row, in_quad() * BITS / 4, k * BITS / 8 + 16 * w);
            if constexpr (BITS == 16) picked.w[w] = *reinterpret_cast<const u32*>(piece);
            else
                picked.w[w] = *reinterpret_cast<const u16*>(piece) |
                              u32(*reinterpret_cast<const u16*>(piece + 8)) << 16;
        }
    }
    return picked;
}

// A lane's values of one MMA tile for STEPS MMAs, as they are stored.
template <int STEPS> struct Picked {
    Words<BITS / 4> values[STEPS / 2][2];

    DEVICE void load(const Consumer& own, int i, u32 k) {
#pragma unroll
        for (int at = 0; at < STEPS; ++at)
            values[at / 2][at % 2] = pick_values(own.shared.weights[own.ring.slot],
                                                 tile_row_of(own.warp_n, i, at % 2, quad()), k + at / 2 * 32);
    }

    // The fragments are not yet scaled.
    DEVICE void widen(u32 (&a)[STEPS][4]) const {
#pragma unroll
        for (int at = 0; at < STEPS; ++at) {
            u32 pairs[4];
            Format::widen_eight<false>(pairs, values[at / 2][at % 2].w);
#pragma unroll
            for (int p = 0; p < 4; ++p) a[at / 2 * 2 + p / 2][p % 2 * 2 + at % 2] = pairs[p];
        }
    }
};
