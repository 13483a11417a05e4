// Scales: read from where the caller keeps them, and applied exactly in float32.

enum class ScaleType { none, f32, bf16, packed, e8m0, e4m3 };

struct ScaleStrides { i64 group; u32 row, k; };  // in bytes

// One scale for each ROWS_ x DEPTH block. A K block is 128 elements, so it has one scale a row or four.
template <ScaleType TYPE, int ROWS_, int DEPTH> struct Scales {
    static constexpr int ROWS = ROWS_, PER_BLOCK = TYPE == ScaleType::none ? 0 : 128 / DEPTH;
    static constexpr int COUNT = ceil_div(K, DEPTH), WORDS = TYPE == ScaleType::packed || DEPTH == 128 ? 1 : 4;
    static constexpr bool FOUR_BLOCKS_A_WORD = TYPE == ScaleType::packed && DEPTH == 128;
    using Bytes = typename Choose<PER_BLOCK == 4, u32, u8>::Type;

    // One row's scales for one K block as they are stored. Decoding is apart, so that it does not wait for the load.
    u32 raw[WORDS];

    static DEVICE const u8* find_row(const u8* base, const ScaleStrides& strides, int group, int row) {
        return base + group * strides.group + u64(u32(row) / ROWS) * strides.row;
    }

    static DEVICE const u8* find_block(const u8* row, const ScaleStrides& strides, u32 block) {
        return row + u64(block * PER_BLOCK / (TYPE == ScaleType::packed ? 4 : 1)) * strides.k;
    }

    // How far the next block's scales lie beyond this one's.
    static DEVICE u64 step_after(const ScaleStrides& strides, u32 block) {
        return u64(FOUR_BLOCKS_A_WORD ? block % 4 == 3 : WORDS) * strides.k;
    }

    DEVICE void fetch(const u8* row, const ScaleStrides& strides, int block) {
        fetch_from(find_block(row, strides, block), strides, block);
    }

    DEVICE void fetch_from(const u8* first, const ScaleStrides& strides, int block) {
#pragma unroll
        for (int j = 0; j < WORDS; ++j) {
            const bool past_k = COUNT % 4 && j >= COUNT % 4 && block == COUNT / 4;
            const u8* at = first + u64(past_k ? 0 : j) * strides.k;
            if constexpr (TYPE == ScaleType::e8m0) raw[j] = load(at);
            else if constexpr (TYPE == ScaleType::bf16) raw[j] = load(reinterpret_cast<const u16*>(at));
            else if constexpr (TYPE != ScaleType::none) raw[j] = load(reinterpret_cast<const u32*>(at));
        }
    }

    // UE8M0 only: scale j in byte j.
    DEVICE u32 bytes(int block) const {
        if constexpr (PER_BLOCK == 1) return TYPE == ScaleType::packed ? raw[0] >> block % 4 * 8 & 0xff : raw[0];
        else if constexpr (WORDS == 4) return raw[0] | raw[1] << 8 | raw[2] << 16 | raw[3] << 24;
        else {
            // Bytes past the end of K may be NaN.
            const u32 real = COUNT % 4 && block == COUNT / 4 ? (1u << COUNT % 4 * 8) - 1 : ~0u;
            return (raw[0] & real) | (UNIT_SCALES & ~real);
        }
    }

    DEVICE float value(int block, int j) const {
        if constexpr (TYPE == ScaleType::f32) return as_float(raw[j]);
        else if constexpr (TYPE == ScaleType::bf16) return as_float(raw[j] << 16);
        else if constexpr (TYPE == ScaleType::e8m0) return decode_ue8m0(raw[j]);
        else return decode_ue8m0(bytes(block) >> 8 * j & 0xff);
    }
};

// NVFP4's, which only the MMA applies: eight FP8 bytes for a K block, in a contiguous row of whole words.
template <> struct Scales<ScaleType::e4m3, 1, 16> {
    static constexpr int ROWS = 1, PER_BLOCK = 8, WORDS = 2;
    using Bytes = Words<2>;

    u32 raw[WORDS];

    static DEVICE const u8* find_row(const u8* base, const ScaleStrides& strides, int group, int row) {
        return base + group * strides.group + u64(u32(row)) * strides.row;
    }

    static DEVICE const u8* find_block(const u8* row, const ScaleStrides&, u32 block) { return row + 8 * block; }
    static DEVICE u64 step_after(const ScaleStrides&, u32) { return 8; }

    // Where K ends halfway through the block, the first word serves the zeros that follow too.
    DEVICE void fetch_from(const u8* first, const ScaleStrides&, int block) {
        raw[0] = load(reinterpret_cast<const u32*>(first));
        raw[1] = load(reinterpret_cast<const u32*>(first) + (K % 128 == 0 || block < K / 128));
    }

    DEVICE Bytes bytes(int) const { return {unsigned_or_nan(raw[0]), unsigned_or_nan(raw[1])}; }
};

// Adds one K block's product to a 16 x 8 fragment. mma(d, Int<step>) adds one of its four steps to d.
// Each side has 0, 1 or 4 scales to apply: row(half, step) and column(parity, step) give them.
template <int ROW_SCALES, int COLUMN_SCALES, class Mma, class Row, class Column>
DEVICE void add_scaled(float (&acc)[4], Mma mma, Row row, Column column) {
    const auto factor = [&](int scales, int e, int step) {
        return (ROW_SCALES == scales ? row(e / 2, step) : 1.0f) *
               (COLUMN_SCALES == scales ? column(e % 2, step) : 1.0f);
    };
    const auto add_step = [&](float (&sum)[4], auto step) {
        if constexpr (ROW_SCALES == 4 || COLUMN_SCALES == 4) {
            float product[4] = {};
            mma(product, step);
#pragma unroll
            for (int e = 0; e < 4; ++e) sum[e] = fmaf(product[e], factor(4, e, step.value), sum[e]);
        } else {
            mma(sum, step);
        }
    };
    const auto add_steps = [&](float (&sum)[4]) {
        add_step(sum, Int<0>()), add_step(sum, Int<1>()), add_step(sum, Int<2>()), add_step(sum, Int<3>());
    };
    if constexpr (ROW_SCALES == 1 || COLUMN_SCALES == 1) {
        float sum[4] = {};
        add_steps(sum);
#pragma unroll
        for (int e = 0; e < 4; ++e) acc[e] = fmaf(sum[e], factor(1, e, 0), acc[e]);
    } else {
        add_steps(acc);
    }
}
