// Weights of any format, read as a checkpoint holds them and widened in registers to the 16-bit type of the tokens.
// They take the MMA's 16-row side, and eight tokens its columns. Any order of k is right if both sides use it, so a
// lane takes a run of neighbouring elements from each of its two rows, and the same run from its token.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/
/*% include "common/mma.cuh" %*/
/*% include "common/any_float.cuh" %*/

enum class ScaleType { none, f32, bf16, packed, e8m0, e4m3 };

/*% set scales = plan.matrix.scales %*/
constexpr int N = {{ plan.matrix.n }}, K = {{ plan.matrix.k }}, BITS = {{ plan.matrix.bits }};
constexpr Float X = Float::{{ plan.matrix.x_type }};
constexpr ScaleType SCALE = ScaleType::{{ scales.type if scales else "none" }};
constexpr int SCALE_ROWS = {{ scales.rows if scales else 128 }}, SCALE_DEPTH = {{ scales.depth if scales else 128 }};
constexpr int ROW_BYTES = K / 8 * BITS;

// An FP4 value times a narrow scale is exact in 16 bits. Any other scale multiplies a partial sum in float32.
constexpr bool UE8M0 = SCALE == ScaleType::packed || SCALE == ScaleType::e8m0;
constexpr bool SCALES_VALUES = SCALE == ScaleType::e4m3 || (BITS == 4 && UE8M0 && X == Float::bf16);
constexpr bool SCALES_SUMS = SCALE != ScaleType::none && !SCALES_VALUES;

// The four runs of a quad are summed together, so they must then share their scale.
constexpr int RUN_BYTES = SCALES_SUMS ? clamp(SCALE_DEPTH / 4 * BITS / 8, 4, 16) : 16;
constexpr int RUN_WORDS = RUN_BYTES / 4, RUN_K = RUN_BYTES * 8 / BITS;

// What a run has of scales. NVFP4 has two, which are loaded as one.
constexpr int RUN_SCALE_BYTES = SCALE == ScaleType::f32 ? 4 : UE8M0 ? 1 : 2;
constexpr int RUN_SCALE_DEPTH = SCALE == ScaleType::e4m3 ? 32 : SCALE_DEPTH;
using RawScale = typename Choose<RUN_SCALE_BYTES == 4, u32, typename Choose<UE8M0, u8, u16>::Type>::Type;

// An NVFP4 weight is widened to 2^-7 of its value, which keeps each scale's factor within 16 bits.
constexpr float SUM_GAIN = SCALE == ScaleType::e4m3 ? 128 : 1;

// A row's global scale and bias as they were loaded, which is long before they are needed.
struct RowFactors {
    float global;
    u32 bias_bits;
};

// One matrix [N, K], or one for each expert. Strides are in bytes.
struct Weight {
    const u8 *values, *scales, *globals, *bias;  // the last two may be null
    i64 expert_stride, row_stride;
    i64 scale_expert_stride, scale_row_stride, scale_k_stride;
    i64 global_expert_stride, global_part_stride, global_row_stride;  // the parts are the gate's rows and the up rows
    i64 bias_expert_stride, bias_row_stride;
    int bias_type;

    DEVICE const u8* row_values(int expert, int row) const {
        return values + expert * expert_stride + row * row_stride;
    }

    DEVICE const u8* row_scales(int expert, int row) const {
        return scales + expert * scale_expert_stride + u32(row) / SCALE_ROWS * scale_row_stride;
    }

    // Where in a row's scales those of the run from element k lie. Past the end of K, those of the last run.
    DEVICE i64 scale_offset(u32 k) const {
        const u32 index = min(k, u32(K - 1)) / RUN_SCALE_DEPTH;
        if constexpr (SCALE == ScaleType::e4m3) return 2 * index;
        else return SCALE == ScaleType::packed ? index / 4 * scale_k_stride + index % 4 : index * scale_k_stride;
    }

    DEVICE RowFactors load_factors(int expert, int row, int part = 0) const {
        RowFactors factors = {1.0f, 0};
        if (globals) {
            const i64 offset = expert * global_expert_stride + part * global_part_stride + row * global_row_stride;
            factors.global = load_float<Float::f32>(globals + offset, 0);
        }
        if (bias)
            factors.bias_bits = load_any_bits(bias + expert * bias_expert_stride + row * bias_row_stride, 0, bias_type);
        return factors;
    }

    // A row's result from its sum. The bias is rounded to BIAS first.
    template <Float BIAS = Float::f32> DEVICE float finish(float sum, const RowFactors& factors) const {
        return fmaf(sum, SUM_GAIN * factors.global, round_to<BIAS>(decode_any_float(factors.bias_bits, bias_type)));
    }
};

// Tokens that meet one matrix, and give the rows of the output from `first` on.
struct alignas(16) Batch { int expert, first, rows, unused; };

DEVICE float decode_scale(u32 raw) {
    return UE8M0 ? decode_ue8m0(raw) : as_float(SCALE == ScaleType::bf16 ? raw << 16 : raw);
}

DEVICE u32 mul_pairs(u32 a, u32 b) { return X == Float::bf16 ? mul_bf16x2(a, b) : mul_f16x2(a, b); }

// Two float32 values that are exact in bf16, as a pair.
DEVICE u32 upper_halves(float low, float high) { return prmt(as_bits(low), as_bits(high), 0x7632); }

DEVICE u32 widen_fp8_pair(u16 codes) {
    const u32 halves = cvt_f16x2_from_e4m3x2(codes);
    return X == Float::f16 ? halves : upper_halves(widen<Float::f16>(halves), widen<Float::f16>(halves >> 16));
}

// Eight FP4 values as four pairs. With its sign at the top and its other bits at the bottom of the exponent, a code
// reads as its value times 2^-126 in bf16, or times 2^-14 in fp16.
DEVICE void widen_fp4_word(u32 (&pairs)[4], u32 word) {
    const u32 even = word & 0x0f0f0f0f, odd = word >> 4 & 0x0f0f0f0f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const u32 codes = prmt_or_sign(even, odd, 0x8480 + 0x0101 * i);  // one in each half, and zeros above them
        if constexpr (X == Float::bf16) pairs[i] = codes * 0x1040 & 0x81c081c0;
        else pairs[i] = (codes << 12 & 0x80008000) | (codes << 9 & 0x0e000e00);
    }
}

// A lane's run of one row, as it is stored.
struct Run {
    Words<RUN_WORDS> values;
    u32 scale;

    // Elements 8 piece to 8 piece + 7, as four pairs of the tokens' type. SMALL is the verdict of has_small_scales().
    template <bool SMALL> DEVICE void widen_piece(u32 (&pairs)[4], int piece) const {
        if constexpr (BITS == 4) widen_fp4_word(pairs, values.w[piece]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if constexpr (BITS == 16) {
                pairs[i] = values.w[i];
            } else if constexpr (BITS == 8) {
                pairs[i] = widen_fp8_pair(values.w[2 * piece + i / 2] >> i % 2 * 16);
            } else if constexpr (SCALE == ScaleType::e4m3) {
                constexpr u32 GAIN = X == Float::bf16 ? 0x7b007b00 : 0x58005800;  // pairs of 2^119 and of 2^7
                const u32 both = mul_pairs(widen_fp8_pair(scale), GAIN);
                pairs[i] = mul_pairs(pairs[i], prmt(both, both, piece / 2 ? 0x3232 : 0x1010));
            } else if constexpr (SMALL) {
                pairs[i] = mul_pairs(pairs[i], (scale + 126) * 0x00800080);
            } else {
                pairs[i] = mul_pairs(pairs[i], X == Float::bf16 ? 0x7e807e80 : 0x74007400);  // 2^126, 2^14
                if (SCALES_VALUES)
                    pairs[i] = mul_pairs(pairs[i], upper_halves(decode_scale(scale), decode_scale(scale)));
            }
        }
    }
};

// Whether the warp's UE8M0 scales are all under 4, as those of real weights are. One factor then serves for both the
// scale and the 2^126, where a larger scale would overflow it.
constexpr bool MAY_HAVE_SMALL_SCALES = SCALES_VALUES && UE8M0;

template <int RUNS, int TILES> DEVICE bool has_small_scales(const Run (&runs)[RUNS][TILES][2]) {
    u32 largest = 0;
#pragma unroll
    for (int at = 0; at < RUNS * TILES * 2; ++at)
        largest = max(largest, runs[at / 2 / TILES][at / 2 % TILES][at % 2].scale);
    return ballot(largest > 128) == 0;
}

// Adds one run of TILES x 16 rows times TOKEN_TILES x 8 tokens. A tile's runs are of rows quad() and quad() + 8.
// token_piece(j, piece) gives eight elements of the same run of token 8 j + quad().
template <int TOKEN_TILES, bool SMALL = false, int TILES, int ROOM, class TokenPiece>
DEVICE void multiply_run(float (&sums)[TILES][ROOM][4], const Run (&runs)[TILES][2], TokenPiece token_piece) {
    constexpr int PIECES = RUN_K / 8, AT_ONCE = SCALES_SUMS ? PIECES : 1;
#pragma unroll
    for (int first = 0; first < PIECES; first += AT_ONCE) {
        u32 pairs[AT_ONCE][TILES][2][4];
#pragma unroll
        for (int at = 0; at < AT_ONCE * TILES * 2; ++at)
            runs[at / 2 % TILES][at % 2].template widen_piece<SMALL>(pairs[at / 2 / TILES][at / 2 % TILES][at % 2],
                                                                     first + at / 2 / TILES);
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) {
            float unscaled[TILES][4] = {};
#pragma unroll
            for (int piece = 0; piece < AT_ONCE; ++piece) {
                const Words<4> token = token_piece(j, first + piece);
#pragma unroll
                for (int at = 0; at < 2 * TILES; ++at) {
                    const int i = at % TILES, w = at / TILES * 2;
                    const auto &top = pairs[piece][i][0], &bottom = pairs[piece][i][1];
                    const u32 a[4] = {top[w], bottom[w], top[w + 1], bottom[w + 1]};
                    const u32 b[2] = {token.w[w], token.w[w + 1]};
                    if constexpr (X == Float::bf16) mma_bf16(SCALES_SUMS ? unscaled[i] : sums[i][j], a, b);
                    else mma_f16(SCALES_SUMS ? unscaled[i] : sums[i][j], a, b);
                }
            }
#pragma unroll
            for (int at = 0; SCALES_SUMS && at < 4 * TILES; ++at) {
                const int i = at / 4, e = at % 4;
                sums[i][j][e] = fmaf(unscaled[i][e], decode_scale(runs[i][e / 2].scale), sums[i][j][e]);
            }
        }
    }
}
