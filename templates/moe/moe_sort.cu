// Gives each live slot a row, such that an expert's rows are neighbours, and cuts those into batches. Every block
// counts all slots and then places its own share, so blocks need not meet. The order within an expert varies from run
// to run, which no result depends on. If the tokens are to be quantised, further blocks do that meanwhile.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/
/*% include "common/any_float.cuh" %*/
/*% include "moe/routing.cuh" %*/

constexpr int THREADS = {{ plan.threads }}, AT_ONCE = 8;  // a thread for each expert

/*% if plan.tokens %*/
/*% set form = plan.tokens %*/
/*% include "quantise/tokens.cuh" %*/
/*% endif %*/

// Each half of the layer has batches of its own.
struct BatchList {
    Words<4>* batches;  // each is its expert, its first row and its number of rows
    int* count;
    int most_rows;
};

struct Params {
    Routing routing;
    int* row_of_slot;  // -1 for a slot that is skipped
    int* token_of_row;
    BatchList gate_up, down;
    int slots, slots_each, sorting_blocks;
/*% if plan.tokens %*/
    TokenQuantiser quantiser;
/*% endif %*/
};

struct Shared {
    int before[THREADS], from_own_on[THREADS];  // each expert's slots, on both sides of where this block's start
    u32 warp_totals[3][THREADS / 32];
};
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with Shared");

// Calls visit(slot, expert) for this thread's share of a range of slots.
template <class Visit> DEVICE void for_each_slot(const Params& p, int begin, int end, Visit visit) {
    for (int first = begin + threadIdx.x; first < end; first += AT_ONCE * THREADS) {
        int experts[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) experts[i] = p.routing.id_of(min(first + i * THREADS, end - 1));
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) experts[i] = p.routing.expert_of(experts[i]);
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (first + i * THREADS < end) visit(first + i * THREADS, experts[i]);
    }
}

// The sum over the threads before this one.
DEVICE int sum_before(int value, u32 (&warp_totals)[THREADS / 32]) {
    const int warp = warp_index(), in_warp = prefix_sum(value);
    if (lane() == 31) warp_totals[warp] = in_warp;
    sync_block();
    return int(shuffle(prefix_sum(lane() < warp ? warp_totals[lane()] : 0), 31)) + in_warp - value;
}

// An expert's batches share its rows evenly, in whole MMA tiles.
DEVICE void list_batches(const Params& p, const BatchList& list, int first_row, int rows,
                         u32 (&warp_totals)[THREADS / 32]) {
    const int batches = ceil_div(rows, list.most_rows), first_batch = sum_before(batches, warp_totals);
    const int height = ceil_div(ceil_div(rows, max(batches, 1)), 8) * 8;
    for (int i = blockIdx.x; i < batches; i += p.sorting_blocks)
        store(list.batches + first_batch + i,
              Words<4>{threadIdx.x, u32(first_row + i * height), u32(min(height, rows - i * height)), 0});
    if (blockIdx.x == 0 && threadIdx.x == THREADS - 1) store(list.count, first_batch + batches);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) sm12x_moe_sort(const __grid_constant__ Params p) {
    Shared& shared = shared_memory<Shared>();
    const int own_expert = threadIdx.x, begin = blockIdx.x * p.slots_each, end = min(begin + p.slots_each, p.slots);
    shared.before[own_expert] = shared.from_own_on[own_expert] = 0;
    sync_block();
    griddep_wait();
    griddep_launch_dependents();
/*% if plan.tokens %*/
    if (blockIdx.x >= p.sorting_blocks) return p.quantiser.run(blockIdx.x - p.sorting_blocks, shared.warp_totals[0]);
/*% endif %*/

    for_each_slot(p, 0, p.slots, [&](int slot, int expert) {
        if (expert >= 0) atomic_add_shared((slot < begin ? shared.before : shared.from_own_on) + expert, 1);
    });
    sync_block();

    const int rows = shared.before[own_expert] + shared.from_own_on[own_expert];
    const int first_row = sum_before(rows, shared.warp_totals[0]);
    shared.before[own_expert] += first_row;
    list_batches(p, p.gate_up, first_row, rows, shared.warp_totals[1]);
    list_batches(p, p.down, first_row, rows, shared.warp_totals[2]);
    sync_block();

    for_each_slot(p, begin, end, [&](int slot, int expert) {
        const int row = expert < 0 ? -1 : atomic_add_shared(shared.before + expert, 1);
        store(p.row_of_slot + slot, row);
        if (row >= 0) store(p.token_of_row + row, slot / TOP_K);
    });
}
