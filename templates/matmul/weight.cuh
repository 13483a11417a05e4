// A weight of any format, read as its checkpoint holds it. In every product here the weight takes the MMA's 16-row
// side, and eight tokens take its columns.
/*% if not is_nested | default(false) %*/
/*% include "matmul/common.cuh" %*/
/*% endif %*/

enum class ScaleType { none, f32, bf16, f16, packed, e8m0, e4m3 };

/*% set scales = plan.matrix.scales %*/
constexpr int N = {{ plan.matrix.n }}, K = {{ plan.matrix.k }}, BITS = {{ plan.matrix.bits }};
constexpr int ROW_BYTES = K / 8 * BITS;
constexpr Float X = Float::{{ plan.matrix.x_type }};  // the type that values are widened to
constexpr ScaleType SCALE = ScaleType::{{ scales.type if scales else "none" }};
constexpr int SCALE_ROWS = {{ scales.rows if scales else 128 }}, SCALE_DEPTH = {{ scales.depth if scales else 128 }};
constexpr bool HAS_SCALES = SCALE != ScaleType::none, UE8M0 = SCALE == ScaleType::packed || SCALE == ScaleType::e8m0;
constexpr int SCALE_BYTES = {{ scales.bytes if scales else 1 }};
constexpr bool HAS_ZEROS = {{ plan.matrix.zeros }};  // a byte for each scale
constexpr bool SCALES_ARE_DENSE = {{ plan.matrix.has_scale_bytes }};  // a row's are bytes with no gaps
// Swizzled scales lie in blocks of 512 bytes, each for 128 rows and 64 elements: [row % 32][row / 32][scale].
constexpr bool SWIZZLED = {{ plan.matrix.swizzled }};

// Scales leave global memory in units. NVFP4's is two scales, unless a row has an odd number of them.
constexpr int UNIT_K = {{ plan.matrix.unit_k }}, UNIT_BYTES = UNIT_K / SCALE_DEPTH * SCALE_BYTES;
template <int BYTES>
using Unsigned = typename Choose<BYTES == 4, u32, typename Choose<BYTES == 2, u16, u8>::Type>::Type;

DEVICE float decode_scale(u32 raw) {
    if constexpr (SCALE == ScaleType::f16) return widen<Float::f16>(raw);
    return UE8M0 ? decode_ue8m0(raw) : as_float(SCALE == ScaleType::bf16 ? raw << 16 : raw);
}

DEVICE u32 mul_pairs(u32 a, u32 b) { return X == Float::bf16 ? mul_bf16x2(a, b) : mul_f16x2(a, b); }
DEVICE u32 add_pairs(u32 a, u32 b) { return X == Float::bf16 ? add_bf16x2(a, b) : add_f16x2(a, b); }

// Two float32 values that are exact in bf16, as a pair.
DEVICE u32 upper_halves(float low, float high) { return prmt(as_bits(low), as_bits(high), 0x7632); }

DEVICE u32 widen_fp8_pair(u16 codes) {
    const u32 halves = cvt_f16x2_from_e4m3x2(codes);
    return X == Float::f16 ? halves : upper_halves(widen<Float::f16>(halves), widen<Float::f16>(halves >> 16));
}

// The format gives a struct Format, which starts from this one and has widen_eight<STRIDED>(pairs, words). That turns
// eight values into four pairs of type X: neighbours, or with STRIDED elements i and i + 4.
struct UnscaledValues {
    static constexpr bool SCALES_VALUES = false;  // a scale multiplies the pairs, and not a partial sum in float32
    static constexpr bool HAS_QUICK = false;      // scales that pass is_quick() take fewer instructions
    static constexpr float GAIN = 1;              // how much too small the scaled pairs are

    static DEVICE bool is_quick(u32 all_bits) { return false; }
    // The factors for the raw scales of two rows, as a pair.
    template <bool QUICK> static DEVICE u32 factors(u32 top, u32 bottom) { return 0; }
    // A widened pair times one of those factors, which is in both halves of `factor`.
    template <bool QUICK> static DEVICE u32 scaled(u32 pair, u32 factor) { return pair; }

    // The same two steps for the zero points, which come before the scales.
    static DEVICE u32 offsets(u32 top, u32 bottom) { return 0; }
    static DEVICE u32 centred(u32 pair, u32 offset) { return pair; }
};

/*% include plan.matrix.format.template %*/

constexpr bool SCALES_SUMS = HAS_SCALES && !Format::SCALES_VALUES;
constexpr float SUM_GAIN = {{ "1" if plan.tokens else "Format::GAIN" }};

// Calls work(Int<true>()) if the quick way MAY be tried and all the warp's scales allow it, and else work(Int<false>()).
// `all_bits` is the union of a lane's scales.
template <bool MAY, class Work> DEVICE void by_quickest_way(u32 all_bits, Work work) {
    if constexpr (MAY && Format::HAS_QUICK)
        if (ballot(!Format::is_quick(all_bits)) == 0) return work(Int<true>());
    work(Int<false>());
}

// A scale and its zero point, as they are stored.
struct RawScale { u32 scale, zero; };

// What makes weights of the widened pairs of two rows, but for a scale that multiplies sums.
template <bool QUICK> struct PairFactors {
    u32 factors, offsets;

    DEVICE PairFactors(RawScale top, RawScale bottom)
        : factors(Format::factors<QUICK>(top.scale, bottom.scale)), offsets(Format::offsets(top.zero, bottom.zero)) {}

    DEVICE u32 apply(u32 pair, int half) const {
        pair = Format::centred(pair, in_both_halves(offsets, half));
        return Format::scaled<QUICK>(pair, in_both_halves(factors, half));
    }
};

// A row's global scale and bias as they were loaded, which is long before they are needed.
struct RowFactors {
    float global;
    u32 bias_bits;
};

// What makes a row's result of its sum.
struct RowFinish {
    float gain, bias;

    DEVICE float of(float sum) const { return fmaf(sum, gain, bias); }
};

// One matrix [N, K], or one for each expert. Strides are in bytes.
struct Weight {
    const u8 *values, *scales, *zeros, *globals, *bias;  // the last two may be null
    i64 expert_stride, row_stride;
    i64 scale_expert_stride, scale_row_stride, scale_k_stride;
    i64 zero_expert_stride, zero_row_stride, zero_k_stride;
    i64 global_expert_stride, global_part_stride, global_row_stride;  // the parts are the gate's rows and the up rows
    i64 bias_expert_stride, bias_row_stride;
    int bias_type;
    int up_rows_gap;  // where the up rows start a block of scales of their own, the rows that the gate's last one lacks

    DEVICE const u8* row_values(int expert, int row) const {
        return values + expert * expert_stride + row * row_stride;
    }

    DEVICE const u8* row_scales(int expert, int row) const {
        if (N / 2 % SCALE_ROWS && row >= N / 2) row += up_rows_gap;
        const u32 outer = u32(row) / (SWIZZLED ? 128 : SCALE_ROWS), inner = row % 32 * 16 + row / 32 % 4 * 4;
        return scales + expert * scale_expert_stride + outer * scale_row_stride + (SWIZZLED ? inner : 0);
    }

    DEVICE const u8* row_zeros(int expert, int row) const {
        return zeros + expert * zero_expert_stride + row * zero_row_stride;
    }

    DEVICE i64 zero_offset(u32 k) const { return min(k, u32(K - 1)) / UNIT_K * zero_k_stride; }

    // Where in a row's scales the unit for element k lies. Past the end of K, the last unit.
    DEVICE i64 scale_offset(u32 k) const {
        const u32 index = min(k, u32(K - 1)) / UNIT_K;
        if constexpr (SWIZZLED) return index * UNIT_BYTES / 4 * 512 + index * UNIT_BYTES % 4;
        else if constexpr (SCALES_ARE_DENSE) return index * UNIT_BYTES;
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

    // The bias is rounded to BIAS.
    template <Float BIAS = Float::f32> DEVICE RowFinish finish(const RowFactors& factors) const {
        return {SUM_GAIN * factors.global, round_to<BIAS>(decode_any_float(factors.bias_bits, bias_type))};
    }
};
