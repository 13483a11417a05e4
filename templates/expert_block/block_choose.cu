// Chooses the experts of many tokens, with a warp for each.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/

constexpr int TOP_K = {{ plan.choice.top_k }}, THREADS = {{ plan.threads }};
/*% include "expert_block/choose.cuh" %*/

struct Params {
    Chooser chooser;
    int tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS) sm12x_block_choose(const __grid_constant__ Params p) {
    const int token = blockIdx.x * (THREADS / 32) + warp_index();
    griddep_wait();
    griddep_launch_dependents();
    if (token < p.tokens) p.chooser.publish(token);
}
