// A GEMM with many rows. Blocks are persistent. In each, one warp loads tiles by TMA, three fetch their scales, and
// the consumer warps multiply. A cluster either splits K or, on Hopper, is a pair that shares its tile of A.
/*% include "gemm/gemm.cuh" %*/
/*% include "common/ring.cuh" %*/

constexpr int BLOCK_M = {{ plan.block_m }}, BLOCK_N = {{ plan.block_n }}, STAGES = {{ plan.stages }};
constexpr int WARPS_M = {{ plan.warps_m }}, WARPS_N = {{ plan.warps_n }}, CONSUMERS = WARPS_M * WARPS_N;
constexpr int SPLIT = {{ plan.split }}, PAIR = {{ 2 if plan.paired else 1 }}, CLUSTER = SPLIT * PAIR;
constexpr int THREADS = 32 * CONSUMERS + 128, SCALE_THREADS = 96;
constexpr int WARP_N = BLOCK_N / WARPS_N, TILES_M = BLOCK_M / WARPS_M / 16, TILES_N = WARP_N / 8;
// A transposed operand's stage is made of boxes, each of 64 lines of K with 64 of its rows in a line.
constexpr bool A_TRANSPOSED = {{ plan.gemm.a_transposed }}, B_TRANSPOSED = {{ plan.gemm.b_transposed }};
constexpr bool STACKED = {{ plan.gemm.stacked }};  // each group along K is stored whole, and has maps of its own
constexpr bool HARDWARE_A = {{ plan.hardware_scales[0] }}, HARDWARE_B = {{ plan.hardware_scales[1] }};

// Rows of A and d are numbered within their group, unless all groups share one matrix.
constexpr bool SHARED_ROWS = GROUPING == Grouping::indexed || GROUPING == Grouping::psum;

// One side's scales for one K block, as the consumers want them: bytes for the MMA, or floats.
// Each of the COUNT entries serves SPAN rows.
template <class Source_, bool HARDWARE, int EXTENT, int SPAN_> struct alignas(16) StagedScales {
    using Source = Source_;
    static constexpr int SPAN = SPAN_, COUNT = EXTENT / SPAN, IN_SOFTWARE = HARDWARE ? 0 : Source::PER_BLOCK;
    static constexpr int WORDS = COUNT * Source::WORDS;
    using Entry = typename Choose<HARDWARE, typename Source::Bytes, float>::Type;

    Entry entries[(IN_SOFTWARE ? IN_SOFTWARE : 1) * COUNT];

    DEVICE void put(int entry, const Source& scales, int block) {
        if constexpr (HARDWARE) {
            entries[entry] = scales.bytes(block);
        } else {
#pragma unroll
            for (int j = 0; j < IN_SOFTWARE; ++j) entries[j * COUNT + entry] = scales.value(block, j);
        }
    }
};
using StagedA = StagedScales<ScalesA, HARDWARE_A, BLOCK_M, BF16 ? BLOCK_M : 1>;
using StagedB = StagedScales<ScalesB, HARDWARE_B, BLOCK_N, BF16 ? BLOCK_N : gcd(WARP_N, ScalesB::ROWS)>;

struct Operands { u8 a[BLOCK_M * A_BLOCK_BYTES], b[BLOCK_N * B_BLOCK_BYTES]; };
// The tile, and its depth, are valid in its first stage.
struct Notes {
    Tile tile;
/*% if plan.k_range == "grouped" %*/
    int k_blocks;
/*% endif %*/
    StagedA a;
    StagedB b;
};
using SplitSums = Partials<SPLIT, 1, BLOCK_M, BLOCK_N>;

struct Shared {
    union {
        Operands operands[STAGES];
        u8 split_sums[SPLIT > 1 ? sizeof(SplitSums) : 1];
    };
/*% if plan.staged %*/
    u8 staging[CONSUMERS][TILES_M * WARP_N / 64][16 * 128];
/*% endif %*/
    Notes notes[STAGES];
    RingBarriers<STAGES> barriers;
};
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "GemmTilePlan.smem_bytes disagrees with Shared");

struct Params { TensorMap a, b, d; Gemm gemm; };

// A consumer warp's sums. Its 16-row strips lie apart, so that a tile with few live rows still spreads over the warps.
struct Accumulator {
    int warp_m, column;
    float sums[TILES_M][TILES_N][4];

    DEVICE int row(int i) const { return (i * WARPS_M + warp_m) * 16; }
};

// Scales that are the same all along K multiply the finished sums, as the last stage's notes have them.
DEVICE void scale_whole_rows(Accumulator& acc, const Notes& notes) {
    constexpr int SPAN = StagedB::SPAN;
    const auto* rows = reinterpret_cast<const float*>(notes.a.entries) + acc.row(0) + quad();
    const auto* columns = reinterpret_cast<const float*>(notes.b.entries) + (acc.column + 2 * in_quad()) / SPAN;
#pragma unroll
    for (int at = 0; at < 4 * TILES_M * TILES_N; ++at) {
        const int e = at % 4, i = at / 4 % TILES_M, j = at / 4 / TILES_M;
        float& sum = acc.sums[i][j][e];
        sum = sum * rows[i * 16 * WARPS_M + e / 2 * 8] * columns[(8 * j + e % 2) / SPAN];
    }
}

// Where a K block lies in the tensor maps: its number within a row, and the matrices of A and B that hold it.
struct Place { int block, a_matrix, b_matrix; };

// Gradients are added where they lie, so that no warp waits for c. Each element gets one addition.
DEVICE bool adds_in_place(const Gemm& p) {
    return GROUPING == Grouping::k_grouped && ACCUMULATE && ALIGNED && OUT == Float::f32 && p.c == p.d;
}

// KRange tells which K blocks a tile adds up. Consumers make theirs with the notes that a producer's tell() wrote.
/*% include "gemm/tile_k_" ~ plan.k_range ~ ".cuh" %*/

// The core gives multiply(). The epilogue gives write_tile(), finish_writing() and producer_passes_epilogue().
// The loader of A gives a_rows_loaded() and start_loading_a().
/*% include "gemm/tile_wgmma.cuh" if plan.wgmma else "gemm/tile_mma.cuh" %*/
/*% include "gemm/tile_out_" ~ plan.epilogue ~ ".cuh" %*/
/*% include "gemm/tile_a_" ~ plan.a_loader ~ ".cuh" %*/
/*% include "gemm/tile_load.cuh" %*/
/*% include "gemm/tile_scales.cuh" %*/

DEVICE void apply_global_scales(Accumulator& acc, const Gemm& p, const Tile& tile) {
    const auto scale = [&](const u8* scales, const Strides& strides, int row) {
        return scales ? load(reinterpret_cast<const float*>(scales + strides.offset(tile.group, row))) : 1.0f;
    };
    float rows[TILES_M][2];
#pragma unroll
    for (int e = 0; e < 2 * TILES_M; ++e) {
        const int row = tile.row + min(acc.row(e / 2) + e % 2 * 8 + quad(), max(tile.rows - 1, 0));
        rows[e / 2][e % 2] = scale(p.global_a, p.global_a_strides, row);
    }
#pragma unroll
    for (int j = 0; j < 2 * TILES_N; ++j) {
        const int column = min(tile.column + acc.column + j / 2 * 8 + 2 * in_quad() + j % 2, N - 1);
        const float of_column = scale(p.global_b, p.global_b_strides, column);
#pragma unroll
        for (int e = 0; e < 2 * TILES_M; ++e) {
            float& sum = acc.sums[e / 2][j / 2][e % 2 * 2 + j % 2];
            sum = sum * rows[e / 2][e % 2] * of_column;
        }
    }
}

// Gradients are added to d in L2, where an addition that finds no line holds up those behind it.
DEVICE void prefetch_gradients(const Gemm& p, const Accumulator& acc, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < TILES_M; ++i) {
        const int row = tile.row + min(acc.row(i) + lane() % 16, tile.rows - 1);
        const u8* d = p.d + p.d_strides.offset(tile.group, row);
        for (int column = lane() / 16 * 32; column < WARP_N; column += 64)
            prefetch_line(d + 4 * min(tile.column + acc.column + column, N - 1));
    }
}

DEVICE void consume(const Params& p, Shared& shared, int warp) {
    Ring<STAGES> ring{shared.barriers};
    while (true) {
        ring.wait_full();
        const Tile tile = shared.notes[ring.slot].tile;
        if (tile.group < 0) break;
        Accumulator acc = {warp % WARPS_M, warp / WARPS_M * WARP_N, {}};
        const KRange k(p.gemm, tile, shared.notes[ring.slot]);
        if (adds_in_place(p.gemm)) prefetch_gradients(p.gemm, acc, tile);
        multiply(acc, shared, ring, k, k.is_empty() ? 0 : tile.rows);
        if constexpr (NVFP4) apply_global_scales(acc, p.gemm, tile);
        write_tile(p, shared, acc, tile, warp);
        sync_warp();  // lets ptxas see that the warp is together again, which shortens the main loop
    }
    finish_writing();
}

extern "C" __global__ void __launch_bounds__(THREADS, {{ plan.blocks_per_sm }})
sm12x_tile_gemm(const __grid_constant__ Params p) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_index();
    if (threadIdx.x == 0) {
        prefetch_tensor_map(&p.a), prefetch_tensor_map(&p.b);
        shared.barriers.init(SCALE_THREADS / 32, CONSUMERS, CONSUMERS * (PAIR - 1));
    }
    if constexpr (PAIR > 1) sync_cluster();
    else sync_block();

    if (warp >= CONSUMERS) {
/*% if plan.registers %*/
        setmaxnreg_dec<{{ plan.registers[0] }}>();
/*% endif %*/
        if (warp == CONSUMERS) load_operands(p, shared);
        else load_scales(p.gemm, shared, warp - CONSUMERS - 1);
    } else {
/*% if plan.registers %*/
        setmaxnreg_inc<{{ plan.registers[1] }}>();
/*% endif %*/
        griddep_wait();
        consume(p, shared, warp);
    }
    // The other block of a pair may still arrive on this one's barriers.
    if constexpr (PAIR > 1) sync_cluster_relaxed();
}
