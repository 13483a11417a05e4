// Small helpers that every kernel uses.

template <class T> DEVICE constexpr T ceil_div(T x, T y) { return (x + y - 1) / y; }
DEVICE constexpr int clamp(int x, int low, int high) { return x < low ? low : x > high ? high : x; }
DEVICE constexpr int gcd(int x, int y) { return y ? gcd(y, x % y) : x; }
DEVICE int trailing_ones(u32 bits) { return popcount(bits & ~(bits + 1)); }

template <int N> struct Int { static constexpr int value = N; };
template <bool FIRST, class A, class B> struct Choose { using Type = A; };
template <class A, class B> struct Choose<false, A, B> { using Type = B; };

DEVICE int lane() { return threadIdx.x % 32; }
// The shuffle shows the compiler that the whole warp has one value.
DEVICE int warp_index() { return shuffle(threadIdx.x / 32, 0); }

// In an MMA fragment a lane holds rows quad() and quad() + 8, and columns 2 in_quad() and the next.
DEVICE int quad() { return lane() / 4; }
DEVICE int in_quad() { return lane() % 4; }

DEVICE float shuffle_xor(float value, int mask) { return as_float(shuffle_xor(as_bits(value), mask)); }

DEVICE float warp_total(float value) {
#pragma unroll
    for (int mask = 16; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}

// The sum over this lane and those below it.
DEVICE int prefix_sum(int value) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        const int below = shuffle(value, max(lane() - step, 0));
        if (lane() >= step) value += below;
    }
    return value;
}

// Of four words, word j of lane t changes places with word t of lane j, in each quad.
DEVICE void transpose_in_quad(u32* w) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
        const bool upper = lane() & bit;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            if (j & bit) continue;
            const u32 got = shuffle_xor(upper ? w[j] : w[j | bit], bit);
            w[j] = upper ? got : w[j];
            w[j | bit] = upper ? w[j | bit] : got;
        }
    }
}

// The 16-bit and 32-bit floating-point types of inputs and outputs.
enum class Float { bf16, f16, f32 };
DEVICE constexpr int bytes_of(Float type) { return type == Float::f32 ? 4 : 2; }

template <Float TYPE> DEVICE u32 pack_pair(float low, float high) {
    return TYPE == Float::bf16 ? cvt_bf16x2(low, high) : cvt_f16x2(low, high);
}

// Widens the low half of `bits`.
template <Float TYPE> DEVICE float widen(u32 bits) {
    return TYPE == Float::bf16 ? as_float(bits << 16) : cvt_from_f16(static_cast<u16>(bits));
}

template <Float TYPE> DEVICE float load_float(const u8* row, i64 column) {
    if constexpr (TYPE == Float::f32) return load(reinterpret_cast<const float*>(row) + column);
    else return widen<TYPE>(load(reinterpret_cast<const u16*>(row) + column));
}

template <Float TYPE> DEVICE void store_float(u8* row, i64 column, float value) {
    if constexpr (TYPE == Float::f32) store(reinterpret_cast<float*>(row) + column, value);
    else store(reinterpret_cast<u16*>(row) + column, static_cast<u16>(pack_pair<TYPE>(value, 0.0f)));
}
