// Quantises a linear layer's tokens with a scale for each row, which a block finds.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/

constexpr int THREADS = {{ plan.threads }};
/*% set form = plan.tokens %*/
/*% include "quantise/tokens.cuh" %*/

using Params = TokenQuantiser;
using Shared = u32[THREADS / 32];
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "the plan's smem_bytes disagrees with Shared");

extern "C" __global__ void __launch_bounds__(THREADS) sm12x_quantise_rows(const __grid_constant__ Params p) {
    griddep_wait();
    griddep_launch_dependents();
    p.run(blockIdx.x, shared_memory<Shared>());
}
