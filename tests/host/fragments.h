// Number formats, ldmatrix and the MMAs, written from the PTX ISA's fragment tables and not from the kernels' twins.
// Throughout, g is lane / 4 and t is lane % 4.

namespace host {

// A sign bit, then `exponent` and `mantissa` bits. Codes above `largest` are not finite.
struct FloatType { int exponent, mantissa; u32 largest; };
constexpr FloatType FP4{2, 1, 0x7}, FP8{4, 3, 0x7E}, HALF{5, 10, 0x7BFF}, BFLOAT{8, 7, 0x7F7F};

inline double power_of_two(int exponent) { return __builtin_bit_cast(double, u64(exponent + 1023) << 52); }

inline float decode(FloatType type, u32 code) {
    const int bits = type.exponent + type.mantissa, bias = (1 << (type.exponent - 1)) - 1;
    const u32 magnitude = code & ((1 << bits) - 1), one = 1 << type.mantissa, fraction = magnitude % one;
    const int exponent = magnitude / one;
    float value = (exponent ? one + fraction : fraction) * power_of_two(std::max(exponent, 1) - bias - type.mantissa);
    if (magnitude > type.largest) value = fraction ? NAN : INFINITY;
    return code >> bits & 1 ? -value : value;
}

// Rounds to nearest even. What is too large gets the code `overflow`.
inline u32 encode(FloatType type, float value, u32 overflow) {
    const int bits = type.exponent + type.mantissa, lowest = 2 - (1 << (type.exponent - 1));
    if (std::isnan(value)) return (1 << bits) - 1;
    u32 code = overflow;
    if (std::isfinite(value)) {
        const int exponent = std::max(int(as_bits(value) >> 23 & 255) - 127, lowest);
        code = ((exponent - lowest) << type.mantissa) + lrint(fabs(value) * power_of_two(type.mantissa - exponent));
    }
    return u32(std::signbit(value)) << bits | std::min(code, overflow);
}

template <int CODES> std::array<float, CODES> table_of(FloatType type) {
    std::array<float, CODES> values;
    for (int code = 0; code < CODES; ++code) values[code] = decode(type, code);
    return values;
}

const auto E4M3_VALUES = table_of<256>(FP8);
const auto E2M1_VALUES = table_of<16>(FP4);

// Writes a register's elements, from its least significant end, `step` floats apart.
inline void unpack(Format format, u32 word, float* to, int step) {
    switch (format) {
    case E4M3:
        for (int j = 0; j < 4; ++j) to[j * step] = E4M3_VALUES[word >> 8 * j & 255];
        break;
    case E2M1_IN_BYTE:
        if (word & 0xC3C3C3C3) FAIL("an e2m1 operand has bits set outside 5..2 of a byte: %#010x", word);
        for (int j = 0; j < 4; ++j) to[j * step] = E2M1_VALUES[word >> (8 * j + 2) & 15];
        break;
    case E2M1:
        for (int j = 0; j < 8; ++j) to[j * step] = E2M1_VALUES[word >> 4 * j & 15];
        break;
    case BF16:
        to[0] = as_float(word << 16), to[step] = as_float(word & 0xFFFF0000);
        break;
    case F16:
        to[0] = decode(HALF, word & 0xFFFF), to[step] = decode(HALF, word >> 16);
        break;
    case TF32:
        to[0] = as_float(word & 0xFFFFE000);
    }
}

double ue8m0(u32 byte) { return byte == 255 ? NAN : power_of_two(int(byte) - 127); }

double ue4m3(u32 byte) {
    if (byte & 128) FAIL("a ue4m3 scale has its top bit set: %#04x", byte);
    return E4M3_VALUES[byte];
}

void mma(Format a_format, Format b_format, float* d, const u32* a, const u32* b, u32 sfa, u32 sfb, bool fp8_scales) {
    struct Operands { float* d; const u32 *a, *b; u32 sfa, sfb; } mine{d, a, b, sfa, sfb};
    warp_wide("mma", mine, [=](Operands** lanes) {
        const int per_word = a_format == E2M1 ? 8 : a_format == BF16 || a_format == F16 ? 2 : a_format == TF32 ? 1 : 4;
        const int depth = 8 * per_word;
        using Row = float __attribute__((vector_size(32)));
        float rows[16][64];
        Row columns[64];
        for (int lane = 0; lane < 32; ++lane)
            for (int half = 0; half < 2; ++half) {
                const int g = lane / 4, t = lane % 4, k = half * depth / 2 + per_word * t;
                unpack(a_format, lanes[lane]->a[2 * half], &rows[g][k], 1);
                unpack(a_format, lanes[lane]->a[2 * half + 1], &rows[g + 8][k], 1);
                unpack(b_format, lanes[lane]->b[half], reinterpret_cast<float*>(&columns[k]) + g, 8);
            }
        // Byte i of a scale word serves the i-th run of k.
        const int run = fp8_scales ? 16 : 32;
        for (int start = 0; start < depth; start += run) {
            const auto scale = [&](u32 word) { return (fp8_scales ? ue4m3 : ue8m0)(word >> start / run * 8 & 255); };
            Row sums[16] = {};
            for (int k = start; k < std::min(start + run, depth); ++k)
#pragma GCC unroll 16
                for (int r = 0; r < 16; ++r) sums[r] += rows[r][k] * columns[k];
            double column_scales[8];
            for (int n = 0; n < 8; ++n) column_scales[n] = scale(lanes[4 * n]->sfb);
            for (int r = 0; r < 16; ++r) {
                const double row_scale = scale(lanes[4 * (r % 8) + r / 8]->sfa);
#pragma GCC unroll 8
                for (int n = 0; n < 8; ++n)
                    lanes[4 * (r % 8) + n / 2]->d[2 * (r / 8) + n % 2] += sums[r][n] * row_scale * column_scales[n];
            }
        }
    });
}

// Register i of lane (g, t) holds elements 2t and 2t + 1 of row g of matrix i, or of its column g when transposed.
template <bool STORE, bool TRANSPOSED> void move_matrices(const char* instruction, const void* row, const u32* r) {
    touch(instruction, row);
    struct Operands { u16 *row, *registers; } mine{(u16*)row, (u16*)r};
    warp_wide(instruction, mine, [](Operands** lanes) {
        for (int lane = 0; lane < 32; ++lane)
            for (int i = 0; i < 4; ++i)
                for (int j = 0; j < 2; ++j) {
                    const int g = lane / 4, e = 2 * (lane % 4) + j;
                    u16& in_memory = TRANSPOSED ? lanes[8 * i + e]->row[g] : lanes[8 * i + g]->row[e];
                    u16& in_register = lanes[lane]->registers[2 * i + j];
                    STORE ? in_memory = in_register : in_register = in_memory;
                }
    });
}

}  // namespace host

void ldmatrix_x4(u32 (&r)[4], const void* row) { move_matrices<false, false>("ldmatrix_x4", row, r); }
void ldmatrix_x4_trans(u32 (&r)[4], const void* row) { move_matrices<false, true>("ldmatrix_x4_trans", row, r); }
void stmatrix_x4(void* row, const u32 (&r)[4]) { move_matrices<true, false>("stmatrix_x4", row, r); }

u32 prmt(u32 a, u32 b, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i) result |= u32((u64(b) << 32 | a) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

u32 cvt_bf16x2(float low, float high) { return encode(BFLOAT, low, 0x7F80) | encode(BFLOAT, high, 0x7F80) << 16; }
u32 cvt_f16x2(float low, float high) { return encode(HALF, low, 0x7C00) | encode(HALF, high, 0x7C00) << 16; }
u16 cvt_e4m3x2(float low, float high) { return encode(FP8, low, FP8.largest) | encode(FP8, high, FP8.largest) << 8; }
float cvt_from_f16(u16 bits) { return decode(HALF, bits); }
u32 cvt_tf32(float value) { return std::isnan(value) ? 0x7FFFE000 : (as_bits(value) + 0x1000) & 0xFFFFE000; }
u32 cvt_f16x2_from_e4m3x2(u16 pair) {
    static const auto halves = [] {
        std::array<u32, 256> table;
        for (int code = 0; code < 256; ++code) table[code] = encode(HALF, E4M3_VALUES[code], 0x7C00);
        return table;
    }();
    return halves[pair & 255] | halves[pair >> 8] << 16;
}

u32 prmt_or_sign(u32 a, u32 b, u32 selector) {
    u32 result = prmt(a, b, selector);
    for (int i = 0; i < 4; ++i)
        if (selector >> 4 * i & 8) result = result >> 8 * i & 128 ? result | 255u << 8 * i : result & ~(255u << 8 * i);
    return result;
}

u32 mul_bf16x2(u32 a, u32 b) {
    const auto rounded = [](float x) {
        return std::isnan(x) ? 0x7FFF : (as_bits(x) + 0x7FFF + (as_bits(x) >> 16 & 1)) >> 16;
    };
    const float low = as_float(a << 16) * as_float(b << 16), high = as_float(a & 0xFFFF0000) * as_float(b & 0xFFFF0000);
    return rounded(low) | rounded(high) << 16;
}

u32 add_bf16x2(u32 a, u32 b) {
    return cvt_bf16x2(as_float(a << 16) + as_float(b << 16), as_float(a & 0xFFFF0000) + as_float(b & 0xFFFF0000));
}

u32 add_f16x2(u32 a, u32 b) {
    return cvt_f16x2(decode(HALF, a & 0xFFFF) + decode(HALF, b & 0xFFFF),
                     decode(HALF, a >> 16) + decode(HALF, b >> 16));
}

u32 mul_f16x2(u32 a, u32 b) {
    return cvt_f16x2(decode(HALF, a & 0xFFFF) * decode(HALF, b & 0xFFFF),
                     decode(HALF, a >> 16) * decode(HALF, b >> 16));
}

// One unit off, so that no kernel counts on more than the instructions promise.
float approximately(float x) { return std::isnormal(x) ? as_float(as_bits(x) ^ 1) : std::isfinite(x) ? 0 * x : x; }
float exp2_approx(float x) { return x == 0 ? 1 : approximately(exp2f(x)); }
float rcp_approx(float x) { return x == 1 ? 1 : approximately(1 / x); }
float log2_approx(float x) { return approximately(log2f(x)); }
float rsqrt_approx(float x) { return approximately(1 / sqrtf(x)); }
