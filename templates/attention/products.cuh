// Both products. The warps split the dimensions, so each keeps its quarter of the queries in registers
// and widens only its quarter of the keys. Scales multiply the dot products, and the weights before those are rounded.

struct Core {
    // 32 heads' queries and sums would leave too few registers, so the queries of the last eight, and all
    // the tails, are parked in shared memory.
    static constexpr bool PARKS = HEADS == 32;
    static constexpr int LAST = HEAD_TILES - 1;

    // The block's shared memory, but for the keys.
    struct alignas(16) Room {
        Exchange<4> exchange;
        Words<4> weights[KEYS / 16][HEADS][4];  // [t] holds those of keys 2t, 2t + 1, 2t + 8 and 2t + 9
        Words<4> parked[PARKS ? 4 * THREADS : 1];
        Words<2> parked_tails[PARKS && HAS_TAIL ? HEAD_TILES * THREADS : 2];
    };

    Queries queries;
    Sums sums;

    DEVICE void prepare_queries(Room& room, float scale) {
#pragma unroll
        for (int j = 0; j < HEAD_TILES; ++j) {
            const float factor = FP8_SLICES ? queries.fit(j, queries.largest_exponent(j)) : 1;
            if (in_quad() == 0) room.exchange.factors[8 * j + quad()].w[queries.quarter] = as_bits(factor * scale);
        }
        if constexpr (PARKS) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const u32* four = queries.slices[LAST][i / 2] + i % 2 * 4;
                room.parked[i * THREADS + threadIdx.x] = {four[0], four[1], four[2], four[3]};
            }
#pragma unroll
            for (int j = 0; j < HEAD_TILES * HAS_TAIL; ++j)
                room.parked_tails[j * THREADS + threadIdx.x] = {queries.tails[j][0], queries.tails[j][1]};
        }
    }

    DEVICE void fetch_parked(const Room& room) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const Words<4> four = room.parked[i * THREADS + threadIdx.x];
#pragma unroll
            for (int w = 0; w < 4; ++w) queries.slices[LAST][i / 2][i % 2 * 4 + w] = four.w[w];
        }
#pragma unroll
        for (int j = 0; j < HEAD_TILES * HAS_TAIL; ++j) {
            const Words<2> tail = room.parked_tails[j * THREADS + threadIdx.x];
            queries.tails[j][0] = tail.w[0], queries.tails[j][1] = tail.w[1];
        }
    }

    template <bool FP8> DEVICE void add_dots(float (&dots)[HEAD_TILES][4], const u8* key, int half) const {
        u32 a[4][4];
        load_keys(a, key, 2 * queries.quarter + half, FP8);
#pragma unroll
        for (int step = 0; step < 4; ++step)
#pragma unroll
            for (int j = 0; j < HEAD_TILES; ++j) {
                const u32 b[2] = {queries.slices[j][half][2 * step], queries.slices[j][half][2 * step + 1]};
                FP8 ? mma_f16(dots[j], a[step], b) : mma_bf16(dots[j], a[step], b);
            }
    }

    // A group's dot products are summed apart, so that its scale can multiply them.
    DEVICE void add_scaled_group(float (&dots)[HEAD_TILES][4], const u8* key, int group) const {
        u32 a[2][4];
        load_group(a, key, 4 * queries.quarter + group);
        const float scales[2] = {scale_of_group(key, queries.quarter, group),
                                 scale_of_group(key + ROW_BYTES, queries.quarter, group)};
#pragma unroll
        for (int j = 0; j < HEAD_TILES; ++j) {
            const u32* four = queries.slices[j][group / 2] + group % 2 * 4;
            float own[4] = {};
#pragma unroll
            for (int step = 0; step < 2; ++step) {
                const u32 b[2] = {four[2 * step], four[2 * step + 1]};
                mma_f16(own, a[step], b);
            }
#pragma unroll
            for (int e = 0; e < 4; ++e) dots[j][e] += own[e] * scales[e / 2];
        }
    }

    // This quarter's part of the dot products of the 16 keys from `keys` on.
    DEVICE void dot(float (&dots)[HEAD_TILES][4], const u8* keys) const {
        const u8* key = keys + 2 * key_pair() * ROW_BYTES;
        if constexpr (SCALES_BY_32) {
#pragma unroll
            for (int group = 0; group < 4; ++group) add_scaled_group(dots, key, group);
            return;
        }
        const int slice = 2 * queries.quarter;
        add_dots<LAYOUT != Layout::bf16>(dots, key, 0);
        if constexpr (LAYOUT != Layout::v4) add_dots<LAYOUT != Layout::bf16>(dots, key, 1);
        if constexpr (LAYOUT != Layout::bf16) {
            const float scales[2] = {scale_of(key, slice), scale_of(key + ROW_BYTES, slice)};
#pragma unroll
            for (int e = 0; e < 4 * HEAD_TILES; ++e) dots[e / 4][e % 4] *= scales[e % 4 / 2];
        }
        if constexpr (LAYOUT == Layout::v4) {
            const bool is_fp8 = queries.is_fp8(1);
            float more[HEAD_TILES][4] = {};
            is_fp8 ? add_dots<true>(more, key, 1) : add_dots<false>(more, key, 1);
            const float scales[2] = {is_fp8 ? scale_of(key, slice + 1) : 1,
                                     is_fp8 ? scale_of(key + ROW_BYTES, slice + 1) : 1};
#pragma unroll
            for (int e = 0; e < 4 * HEAD_TILES; ++e) dots[e / 4][e % 4] += more[e / 4][e % 4] * scales[e % 4 / 2];
        }
        if constexpr (HAS_TAIL) {
            u32 a[4];
            load_tail(a, key, queries.quarter);
#pragma unroll
            for (int j = 0; j < HEAD_TILES; ++j) mma_bf16(dots[j], a, queries.tails[j]);
        }
    }

    DEVICE void write_dots(Room& room, const Tile& tile) {
        // Where registers allow, both halves of the tile go at once, which hides the MMAs' latency.
        constexpr int TOGETHER = HEADS * (LAYOUT == Layout::v4 ? 2 : 1) < 32 ? 2 : 1;
#pragma unroll
        for (int first = 0; first < KEYS / 16; first += TOGETHER) {
            if constexpr (PARKS) fetch_parked(room);
            float dots[TOGETHER][HEAD_TILES][4] = {};
#pragma unroll
            for (int i = 0; i < TOGETHER; ++i) dot(dots[i], tile.keys[16 * (first + i)]);
#pragma unroll
            for (int i = 0; i < TOGETHER; ++i)
                room.exchange.write(queries.quarter, 8 * (first + i) + key_pair(), dots[i]);
        }
    }

    // Which pair of keys a thread of the softmax finds at its i-th place.
    static DEVICE int pair_at(int i) { return RunningSoftmax::place(i); }

    static DEVICE void write_weights(Room& room, const RunningSoftmax::Weights& weights) {
#pragma unroll
        for (int i = 0; i < 2 * RunningSoftmax::PAIRS; ++i) {
            const int pair = pair_at(i / 2), head = 2 * RunningSoftmax::head_pair() + i % 2;
            auto* four = reinterpret_cast<Words<2>*>(&room.weights[pair / 8][head][pair % 4]);
            four[pair / 4 % 2] = {as_bits(weights[i / 2][i % 2]), as_bits(weights[i / 2][i % 2 + 2])};
        }
    }

    // The weights of 16 keys as the MMA takes them, each times scale(its key).
    template <class Scale>
    static DEVICE void weigh(u32 (&b)[HEAD_TILES][2], const u8* keys, const Words<4> (&weights)[HEADS][4],
                             Scale scale) {
        float scales[4];
#pragma unroll
        for (int e = 0; e < 4; ++e) scales[e] = scale(keys + (2 * in_quad() + e % 2 + e / 2 * 8) * ROW_BYTES);
#pragma unroll
        for (int j = 0; j < HEAD_TILES; ++j) {
            const Words<4> four = weights[8 * j + quad()][in_quad()];
            const auto scaled = [&](int e) { return as_float(four.w[e]) * scales[e]; };
            b[j][0] = cvt_bf16x2(scaled(0), scaled(1)), b[j][1] = cvt_bf16x2(scaled(2), scaled(3));
        }
    }

    // Adds the values of 16 keys. The first FP8_HALVES of this warp's two slices are FP8.
    template <int FP8_HALVES> DEVICE void add_sixteen(const u8* keys, const Words<4> (&weights)[HEADS][4]) {
        u32 b[HEAD_TILES][2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int slice = 2 * queries.quarter + half;
            if (!SCALES_BY_32 && (half == 0 || LAYOUT == Layout::v4))
                weigh(b, keys, weights, [&](const u8* key) { return half < FP8_HALVES ? scale_of(key, slice) : 1; });
            const u8* row = slice_of(keys + lane() % 16 * ROW_BYTES, slice) + lane() / 16 * 16;
            u32 r[4], a[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                if (const int group = 2 * half + i / 2; SCALES_BY_32 && i % 2 == 0)
                    weigh(b, keys, weights, [&](const u8* key) { return scale_of_group(key, queries.quarter, group); });
                if (half < FP8_HALVES) {
                    if (i % 2 == 0) ldmatrix_x4_trans(r, row + 16 * i);
                    widen_values(a, r[i % 2 * 2], r[i % 2 * 2 + 1]);
                } else {
                    ldmatrix_x4_trans(r, row + 32 * i);
                    a[0] = r[0], a[1] = r[2], a[2] = r[1], a[3] = r[3];
                }
#pragma unroll
                for (int j = 0; j < HEAD_TILES; ++j) mma_bf16(sums.of[4 * half + i][j], a, b[j]);
            }
        }
    }

    template <int FP8_HALVES> DEVICE void add_tile(const Room& room, const Tile& tile) {
#pragma unroll
        for (int i = 0; i < KEYS / 16; ++i) add_sixteen<FP8_HALVES>(tile.keys[16 * i], room.weights[i]);
    }

    DEVICE void add_values(const Room& room, const Tile& tile) {
        if (ballot(room.exchange.rescales[lane() % HEADS] != 1)) sums.rescale(room.exchange.rescales);
        if (queries.is_fp8(1)) add_tile<2>(room, tile);
        else add_tile<LAYOUT == Layout::v4>(room, tile);
    }

    template <class Write> DEVICE void for_each_pair(int tile, int odd_head, Write write) const {
#pragma unroll
        for (int half = 0; half < 2; ++half)
            sums.for_each_pair<4>(tile, odd_head, 4 * half, (2 * queries.quarter + half) * SLICE, 16,
                                  queries.is_fp8(half), write);
    }
};
