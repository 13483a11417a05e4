// Quantises whole rows of 16-bit tokens. ROW_WARPS warps share a row. The including file sets `form` and gives THREADS.
/*% include "quantise/rows.cuh" %*/

constexpr Float TOKEN = Float::{{ plan.x_type }};
constexpr bool BY_ROW = {{ form.by_row }};
constexpr int ROW_WARPS = {{ plan.row_warps }}, ROW_THREADS = 32 * ROW_WARPS;

struct TokenQuantiser {
    QuantisedRows to;
    const u8* x;
    i64 x_stride;  // in bytes
    int rows, k;

    // Calls visit(column, x) for this thread's share of a row, with several loads in flight.
    template <class Visit> DEVICE void for_each_eight(int row, Visit visit) const {
        constexpr int AT_ONCE = 4, STEP = 8 * ROW_THREADS;
#pragma unroll 1
        for (int first = threadIdx.x % ROW_THREADS / 32 * 256; first < to.k; first += AT_ONCE * STEP) {
            Words<4> loaded[AT_ONCE] = {};
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i)
                if (const int column = first + i * STEP + 8 * lane(); column < k && row < rows)
                    loaded[i] = load(reinterpret_cast<const Words<4>*>(x + row * x_stride) + column / 8);
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) {
                if (first + i * STEP >= to.k) break;
                float eight[8];
#pragma unroll
                for (int e = 0; e < 8; ++e) eight[e] = widen<TOKEN>(loaded[i].w[e / 2] >> e % 2 * 16);
                visit(first + i * STEP + 8 * lane(), eight);
            }
        }
    }

    // The whole block calls this, as the block with this number among those that quantise.
    DEVICE void run(int block, u32 (&warp_maxima)[THREADS / 32]) const {
        const int row = block * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
        float scale = 0;
        if constexpr (BY_ROW) {
            u32 largest = 0;
            for_each_eight(row, [&](int, float (&eight)[8]) { largest = max(largest, largest_magnitude(eight)); });
            largest = largest_among<32>(largest);
            if (lane() == 0) warp_maxima[threadIdx.x / 32] = largest;
            sync_block();
            scale = scale_for(
                largest_among<ROW_WARPS>(warp_maxima[threadIdx.x / ROW_THREADS * ROW_WARPS + lane() % ROW_WARPS]));
            if (threadIdx.x % ROW_THREADS == 0 && row < rows) store(to.scales + row, scale);
        }
        for_each_eight(row, [&](int column, float (&eight)[8]) {
            const bool is_live = row < rows && column < to.k;
            if constexpr (BY_ROW) to.write_values(row, column, eight, scale, is_live);
            else to.write_block(row, column, eight, is_live);
        });
    }
};
