// The product for a few tokens, which takes as long as reading the weights once. They go from memory straight to
// registers, the tokens come through L1, and WARPS_K warps share K.

constexpr int TILES = {{ plan.tiles }}, WARPS_K = {{ plan.warps_k }}, WARPS = {{ plan.warps }}, THREADS = 32 * WARPS;
constexpr int TOKEN_TILES = {{ plan.token_tiles }};
constexpr bool TOKENS_ARE_SHARED = {{ shares_tokens | default(false) }};  // the block has them in shared memory
/*% include "matmul/runs.cuh" %*/
/*% include "matmul/warp_sums.cuh" %*/

// On each trip a warp has this many bytes of each of its rows in flight.
constexpr int TRIP_BYTES = {{ plan.trip_bytes }}, TRIP_RUNS = TRIP_BYTES / (4 * RUN_BYTES);
// The runs whose tokens are asked for along with the weights, which takes registers and saves waiting.
constexpr int EARLY_RUNS = {{ plan.early_tokens }} ? TRIP_RUNS : 0;

// Whether a warp loads its next trip while it multiplies this one, which takes registers too.
constexpr bool OVERLAPS = {{ plan.overlaps }};

// Where one of a lane's rows starts.
struct RowStart { const u8 *values, *scales, *zeros; };

// A lane's share of the bytes from `first` to first + TRIP_BYTES of each of its rows. Past their end it has zeros.
struct Trip {
    static constexpr bool IS_WHOLE = ROW_BYTES % TRIP_BYTES == 0;
    Run runs[TRIP_RUNS][TILES][2];

    static DEVICE u32 byte_of(u32 first) { return first + in_quad() * RUN_BYTES; }
    static DEVICE bool is_real(u32 first, int run) {
        return IS_WHOLE || byte_of(first) + 4 * RUN_BYTES * run < ROW_BYTES;
    }

    DEVICE void fetch(const Weight& weight, const RowStart (&rows)[2 * TILES], u32 first) {
        const u32 k = byte_of(first) * 8 / BITS;
#pragma unroll
        for (int r = 0; r < TRIP_RUNS; ++r)
#pragma unroll
            for (int row = 0; row < 2 * TILES; ++row) {
                Run& run = runs[r][row / 2][row % 2] = {};
                if (row >= HALVES) continue;
                const auto* from = reinterpret_cast<const Words<RUN_WORDS>*>(rows[row].values + byte_of(first));
                if (is_real(first, r)) run.values = load_once(from + 4 * r);
                // Dense scales, and those of a whole trip of swizzled ones, lie at constant offsets from one address.
                const i64 offset = SCALES_ARE_DENSE       ? i64(k / UNIT_K * UNIT_BYTES) + 4 * RUN_K / SCALE_DEPTH * r
                                   : SWIZZLED && IS_WHOLE ? weight.scale_offset(k) + 1024 * r
                                                          : weight.scale_offset(k + 4 * RUN_K * r);
                if (HAS_SCALES && (!SCALES_ARE_DENSE || is_real(first, r)))
                    run.scale = load(reinterpret_cast<const Unsigned<UNIT_BYTES>*>(rows[row].scales + offset));
                if (HAS_ZEROS) run.zero = load(rows[row].zeros + weight.zero_offset(k + 4 * RUN_K * r));
            }
    }

    DEVICE void multiply(Sums& sums, const u8* const (&tokens)[TOKEN_TILES], u32 first) const {
        const auto token_piece = [&](int r, int j, int piece) {
            const auto* from = reinterpret_cast<const Words<4>*>(tokens[j] + 2 * u64(byte_of(first) * 8 / BITS));
            if (!is_real(first, r)) return Words<4>{};
            return TOKENS_ARE_SHARED ? from[RUN_K / 2 * r + piece] : load(from + RUN_K / 2 * r + piece);
        };
        Words<4> early[TRIP_RUNS][TOKEN_TILES][RUN_K / 8];
#pragma unroll
        for (int r = 0; r < EARLY_RUNS; ++r)
#pragma unroll
            for (int at = 0; at < TOKEN_TILES * RUN_K / 8; ++at)
                early[r][at % TOKEN_TILES][at / TOKEN_TILES] = token_piece(r, at % TOKEN_TILES, at / TOKEN_TILES);
        keep_order();  // ptxas would otherwise start each load only where it is needed, one after another
        u32 all_bits = 0;
#pragma unroll
        for (int at = 0; at < TRIP_RUNS * TILES * 2; ++at) all_bits |= runs[at / 2 / TILES][at / 2 % TILES][at % 2].scale;
        by_quickest_way<true>(all_bits, [&](auto quick) {
            multiply_runs<TOKEN_TILES, decltype(quick)::value>(sums, runs, [&](int r, int j, int piece) {
                return r < EARLY_RUNS ? early[r][j][piece] : token_piece(r, j, piece);
            });
        });
    }
};

// Adds this warp's share of K. A lane's rows are row_of(tile, half), and its token of each token tile starts at
// `tokens`. before_tokens() runs when a trip's weights have been asked for.
template <class RowOf, class BeforeTokens>
DEVICE void add_product(Sums& sums, const Weight& weight, int expert, RowOf row_of,
                        const u8* const (&tokens)[TOKEN_TILES], int warp_k, BeforeTokens before_tokens) {
    constexpr u32 STEP = WARPS_K * TRIP_BYTES;
    RowStart rows[2 * TILES];
#pragma unroll
    for (int at = 0; at < 2 * TILES; ++at) {
        const int row = row_of(at / 2, at % 2);
        rows[at] = {weight.row_values(expert, row), weight.row_scales(expert, row), weight.row_zeros(expert, row)};
    }
    Trip now, next;
    if (OVERLAPS) next.fetch(weight, rows, warp_k * TRIP_BYTES);
#pragma unroll 1
    for (u32 first = warp_k * TRIP_BYTES; first < ROW_BYTES; first += STEP) {
        if constexpr (OVERLAPS) {
            now = next;
            if (first + STEP < ROW_BYTES) next.fetch(weight, rows, first + STEP);
        } else {
            now.fetch(weight, rows, first);
        }
        before_tokens();
        now.multiply(sums, tokens, first);
    }
}
