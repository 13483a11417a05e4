// What one slot of the ring holds: STAGE_K elements of a tile's rows and tokens, and their scales.
/*% include "common/ring.cuh" %*/

constexpr int STAGE_K = {{ plan.stage_k }}, K_STAGES = ceil_div(K, STAGE_K);
constexpr int PRODUCER_THREADS = {{ plan.producer_threads }};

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
constexpr int TOKEN_BITS = {{ plan.token_bits }};
using WeightBoxes = Boxes<BLOCK_N, BITS>;
using TokenBoxes = Boxes<BLOCK_M, TOKEN_BITS>;

// SCALE_SPAN rows of a tile share an entry of scales, and those of COPY_K elements are copied at once. cp.async takes
// only aligned words. So unless scales are WHOLE, the word around each unit is copied, and readers find the unit in it.
constexpr bool WHOLE = {{ plan.whole_scales }} || SWIZZLED;
constexpr int SCALE_SPAN = {{ plan.scale_span }}, ENTRIES = BLOCK_N / SCALE_SPAN, COPY_K = {{ plan.scale_copy_k }};
// Dense scales that are not aligned come as all the words around a STRETCH of them, one entry after another.
constexpr bool IN_STRETCHES = SCALES_ARE_DENSE && !WHOLE;
constexpr int STRETCH = STAGE_K / SCALE_DEPTH;
constexpr int COPIES = IN_STRETCHES ? ceil_div(STRETCH + 3, 4) : HAS_SCALES ? ceil_div(STAGE_K, COPY_K) : 0;
constexpr int COPY_BYTES = WHOLE ? COPY_K / SCALE_DEPTH * SCALE_BYTES : 4;
constexpr bool IS_SKEWED = !WHOLE && UNIT_BYTES < 4;
// The zero points of each copy come with the word around them.
constexpr int ZEROS_AT = ceil_div(COPIES * ENTRIES * COPY_BYTES, 16) * 16;

// Quantised tokens have a float32 scale for each stage, and NVFP4 ones their fine scales as well.
constexpr int TOKEN_SCALES_AT = ZEROS_AT + HAS_ZEROS * COPIES * ENTRIES * 4;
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

DEVICE void copy_word_around(u8* to, const u8* from, u32 bytes) {
    const u32 skew = u32(u64(from)) % 4;
    cp_async_part(to, from - skew, skew + bytes);
}

// All producers call this. Neighbouring lanes take neighbouring scales, so that a copy meets few lines of memory.
DEVICE void copy_weight_scales(StageScales& to, const Weight& weight, const Tile& tile, int stage, int thread) {
    constexpr int EACH = COPIES ? COPIES : 1, ROUNDS = ceil_div(COPIES * ENTRIES, PRODUCER_THREADS);
#pragma unroll(ROUNDS <= 2 ? 2 : 1)
    for (int round = 0; round < ROUNDS; ++round) {
        const u32 at = thread + round * PRODUCER_THREADS, entry = at / EACH, copy = at % EACH;
        if (COPIES * ENTRIES % PRODUCER_THREADS && entry >= ENTRIES) break;
        const u32 k = min(stage * STAGE_K + copy * COPY_K, u32(K - 1)) / COPY_K * COPY_K;
        const int expert = tile.batch.expert, row = weight_row(tile.column, entry * SCALE_SPAN);
        if constexpr (IN_STRETCHES) {
            const u8* start = weight.row_scales(expert, row);
            const int own = stage * STRETCH, byte = own - int((u32(u64(start)) + own) % 4) + 4 * int(copy);
            const int bytes = clamp(K / SCALE_DEPTH - byte, 0, 4);
            cp_async_part(to.bytes + 4 * at, start + (bytes ? byte : -int(u32(u64(start)) % 4)), bytes);
            continue;
        }
        const u8* from = weight.row_scales(expert, row) + weight.scale_offset(k);
        u8* place = to.bytes + (copy * ENTRIES + entry) * COPY_BYTES;
        if constexpr (IS_SKEWED) copy_word_around(place, from, UNIT_BYTES);
        else cp_async<COPY_BYTES>(place, from);
        if constexpr (HAS_ZEROS)
            copy_word_around(to.bytes + ZEROS_AT + (copy * ENTRIES + entry) * 4,
                             weight.row_zeros(expert, row) + weight.zero_offset(k), COPY_K / SCALE_DEPTH);
    }
}

// Finds one row's scales in each stage.
struct RowScales {
    u32 entry, skew, zero_skew;

    DEVICE void point_at(const Weight& weight, const Tile& tile, u32 tile_row) {
        entry = tile_row / SCALE_SPAN * COPY_BYTES * (IN_STRETCHES ? COPIES : 1);
        const int row = weight_row(tile.column, tile_row);
        skew = IS_SKEWED ? u32(u64(weight.row_scales(tile.batch.expert, row))) : 0;
        zero_skew = HAS_ZEROS ? u32(u64(weight.row_zeros(tile.batch.expert, row))) : 0;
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
        return scales.bytes + (entry + offset(own)) + offset(start + k) + shift;
    }

    // That element's scale, as it is stored.
    DEVICE u32 raw(const StageScales& scales, const Weight& weight, int stage, u32 k, u32 own = 0) const {
        return HAS_SCALES ? *reinterpret_cast<const Unsigned<SCALE_BYTES>*>(find(scales, weight, stage, k, own)) : 0;
    }

    // The same with its zero point.
    DEVICE RawScale with_zero(const StageScales& scales, const Weight& weight, int stage, u32 k, u32 own = 0) const {
        const u32 word = (k + own) / COPY_K * ENTRIES * 4 + entry / COPY_BYTES * 4;
        const u32 shift = (zero_skew + u32(weight.zero_offset(stage * STAGE_K + k + own))) % 4;
        return {raw(scales, weight, stage, k, own), HAS_ZEROS ? scales.bytes[ZEROS_AT + word + shift] : 0u};
    }

    // The union of all the words that hold the stage's scales, where each lane of a quad takes its share.
    DEVICE u32 all_bits(const StageScales& scales) const {
        static_assert(COPY_BYTES == 4 || !Format::HAS_QUICK);
        u32 bits = 0;
#pragma unroll
        for (int first = 0; first < COPIES; first += 4) {
            const u32 copy = min(first + in_quad(), COPIES - 1);
            bits |= *reinterpret_cast<const u32*>(scales.bytes + entry + copy * (IN_STRETCHES ? 4 : 4 * ENTRIES));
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
