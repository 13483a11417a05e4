// What one slot of the ring holds: STAGE_K elements of a tile's rows and tokens, and their scales.
/*% include "common/ring.cuh" %*/

constexpr int STAGE_K = {{ plan.stage_k }}, K_STAGES = ceil_div(K, STAGE_K);
constexpr int PRODUCER_THREADS = {{ plan.producer_threads }};

// The most stages that a block asks L2 for before it may begin, and the cycles from one to the next.
struct Ahead { int stages, cycles; };

// ROWS rows of a stage, as boxes that TMA swizzles, each at most 128 bytes wide.
template <int ROWS, int VALUE_BITS> struct Boxes {
    static constexpr int ROW_BYTES = STAGE_K * VALUE_BITS / 8, WIDTH = clamp(ROW_BYTES, 32, 128);
    static constexpr int COUNT = ROW_BYTES / WIDTH, BOX_BYTES = ROWS * WIDTH;
    u8 bytes[COUNT * BOX_BYTES];

    // Where a row's byte lies: `own` is the lane's share, and `shared` a multiple of what the lanes span. Kept apart,
    // they cost one register and one instruction, where ptxas would otherwise keep a register for each address.
    static DEVICE u32 place(u32 row, u32 own, u32 shared = 0) {
        return (swizzled<WIDTH>(row, own / 16) + own % 16 ^ shared % WIDTH) + shared / WIDTH * BOX_BYTES;
    }
};

constexpr bool QUANTISED = {{ plan.tokens is not none }};
constexpr bool BY_ROW = {{ plan.tokens is not none and plan.tokens.by_row }};  // a token has one scale for all stages
constexpr int TOKEN_BITS = {{ plan.token_bits }};
using WeightBoxes = Boxes<BLOCK_N, BITS>;
using TokenBoxes = Boxes<BLOCK_M, TOKEN_BITS>;

// SCALE_SPAN rows of a tile share an entry of scales, and those of COPY_K elements are copied at once. cp.async takes
// only aligned words. So unless scales are WHOLE, the word around each unit is copied, and readers find the unit in it.
// Such copies each take a line of L1, of which the ring leaves few. WIDE ones take none, but may outlast a stage.
constexpr bool WIDE = {{ plan.wide_scales }}, WHOLE_ZEROS = {{ plan.whole_zeros }};
constexpr bool WHOLE = WIDE || SWIZZLED || ({{ plan.whole_scales }} && SCALE_DEPTH < 128);
constexpr int SCALE_SPAN = {{ plan.scale_span }}, ENTRIES = BLOCK_N / SCALE_SPAN, COPY_K = {{ plan.scale_copy_k }};
// Dense scales that are not aligned come as all the words around a STRETCH of them, one entry after another.
constexpr bool IN_STRETCHES = SCALES_ARE_DENSE && !WHOLE;
constexpr int STRETCH = STAGE_K / SCALE_DEPTH;
constexpr int COPIES = {{ plan.scale_copies }}, COPY_BYTES = {{ plan.scale_copy_bytes }};
constexpr bool IS_SKEWED = !WHOLE && UNIT_BYTES < 4;
// Without WHOLE_ZEROS, the zero points of each copy of scales come with the word around them.
constexpr int ZERO_COPIES = {{ plan.zero_copies }}, ZERO_COPY_BYTES = {{ plan.zero_copy_bytes }};
constexpr int ZERO_COPY_K = {{ plan.zero_copy_k }};
constexpr int ZEROS_AT = ceil_div(COPIES * ENTRIES * COPY_BYTES, 16) * 16;

// Quantised tokens have a float32 scale for each stage, and NVFP4 ones their fine scales as well.
constexpr int TOKEN_SCALES_AT = ZEROS_AT + ZERO_COPIES * ENTRIES * ZERO_COPY_BYTES;
constexpr int FINE_SCALES_AT = TOKEN_SCALES_AT + QUANTISED * 4 * BLOCK_M;

struct alignas(16) StageScales {
    u8 bytes[clamp(FINE_SCALES_AT + (TOKEN_BITS == 4) * 8 * BLOCK_M, 16, 1 << 20)];

    // Those of tokens 8 j + 2 in_quad() and the next.
    DEVICE Words<2> of_tokens(int j) const {
        return reinterpret_cast<const Words<2>*>(bytes + TOKEN_SCALES_AT)[4 * j + in_quad()];
    }

    // Those of token 8 j + quad().
    DEVICE Words<2> fine(int j) const {
        return reinterpret_cast<const Words<2>*>(bytes + FINE_SCALES_AT)[8 * j + quad()];
    }
};

// Finds one row's scales in each stage.
struct RowScales {
    u32 entry, skew, zero_skew;

    DEVICE void point_at(const Weight& weight, const Tile& tile, u32 tile_row) {
        entry = tile_row / SCALE_SPAN * COPY_BYTES * (IN_STRETCHES ? COPIES : 1);
        const int row = weight_row(tile.column, tile_row);
        skew = IS_SKEWED ? u32(u64(weight.row_scales(tile.batch.expert, row))) : 0;
        zero_skew = HAS_ZEROS && !WHOLE_ZEROS ? u32(u64(weight.row_zeros(tile.batch.expert, row))) : 0;
    }

    // The stage's element is k + own, where k is a multiple of what the lanes' `own` span.
    DEVICE const u8* find(const StageScales& scales, const Weight& weight, int stage, u32 k, u32 own = 0) const {
        if constexpr (IN_STRETCHES)
            return scales.bytes + (entry + (skew + stage * STRETCH) % 4 + own / SCALE_DEPTH) + k / SCALE_DEPTH;
        const auto offset = [](u32 at) {
            return at / COPY_K * ENTRIES * COPY_BYTES + at % COPY_K / SCALE_DEPTH * SCALE_BYTES;
        };
        const u32 start = STAGE_K < COPY_K ? u32(stage) * STAGE_K % COPY_K : 0;
        const u32 shift = IS_SKEWED ? (skew + u32(weight.scale_offset(stage * STAGE_K + k + own))) % 4 : 0;
        return scales.bytes + (entry + offset(own) + offset(start)) + offset(k) + shift;
    }

    // That element's scale, as it is stored.
    DEVICE u32 raw(const StageScales& scales, const Weight& weight, int stage, u32 k, u32 own = 0) const {
        return HAS_SCALES ? *reinterpret_cast<const Unsigned<SCALE_BYTES>*>(find(scales, weight, stage, k, own)) : 0;
    }

    // The same with its zero point.
    DEVICE RawScale with_zero(const StageScales& scales, const Weight& weight, int stage, u32 k, u32 own = 0) const {
        return {raw(scales, weight, stage, k, own), HAS_ZEROS ? scales.bytes[zero_place(weight, stage, k, own)] : 0u};
    }

    DEVICE u32 zero_place(const Weight& weight, int stage, u32 k, u32 own) const {
        const u32 row = ZEROS_AT + entry / COPY_BYTES * ZERO_COPY_BYTES;
        if constexpr (WHOLE_ZEROS) {
            const auto offset = [](u32 at) {
                return at / ZERO_COPY_K * ENTRIES * ZERO_COPY_BYTES + at / SCALE_DEPTH % ZERO_COPY_BYTES;
            };
            return (row + offset(own) + offset(u32(stage) * STAGE_K % ZERO_COPY_K)) + offset(k);
        }
        const u32 shift = (zero_skew + u32(weight.zero_offset(stage * STAGE_K + k + own))) % 4;
        return row + (k + own) / COPY_K * ENTRIES * 4 + shift;
    }

    // The union of all the words that hold the stage's scales, where each lane of a quad takes its share.
    DEVICE u32 all_bits(const StageScales& scales) const {
        constexpr int EACH = COPY_BYTES / 4, WORDS = COPIES * EACH, STEP = IN_STRETCHES ? 4 : COPY_BYTES * ENTRIES;
        u32 bits = 0;
#pragma unroll
        for (int first = 0; first < WORDS; first += 4) {
            const u32 word = min(first + in_quad(), WORDS - 1);
            bits |= *reinterpret_cast<const u32*>(scales.bytes + entry + word / EACH * STEP + word % EACH * 4);
        }
        return bits;
    }

    // Four one-byte scales from that one on.
    DEVICE u32 four(const StageScales& scales, const Weight& weight, int stage, u32 k) const {
        if constexpr (WHOLE) return *reinterpret_cast<const u32*>(find(scales, weight, stage, k));
        u32 word = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) word |= raw(scales, weight, stage, k + i * SCALE_DEPTH) << 8 * i;
        return word;
    }
};
