// Where each group of FP8 rows is stored whole before the next, its rows have a stride of their own, which only the
// device knows. A block makes the tensor maps of A and B for one group.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/
/*% include "gemm/group_along_k.cuh" %*/

struct Params {
    TensorMap a, b;  // with the GEMM's boxes
    const u8 *a_values, *b_values;
    const int* depths;
    TensorMap* maps;  // [groups, 2]
    int groups, m, n, k_blocks;
};

struct Shared { TensorMap maps[2]; };
static_assert(sizeof(Shared) == {{ plan.smem_bytes }}, "GroupMapsPlan.smem_bytes disagrees with Shared");

extern "C" __global__ void __launch_bounds__(32) sm12x_group_maps(const __grid_constant__ Params p) {
    Shared& shared = shared_memory<Shared>();
    griddep_wait();
    griddep_launch_dependents();
    for (int group = blockIdx.x; group < p.groups; group += gridDim.x) {
        const GroupAlongK own(p.depths, group, 128, p.k_blocks);
        if (lane() == 0) {
            const u32 row_bytes = 128 * max(own.count, 1);
            shared.maps[0] = p.a, shared.maps[1] = p.b;
            point_tensor_map(&shared.maps[0], p.a_values + i64(own.start) * 128 * p.m, row_bytes);
            point_tensor_map(&shared.maps[1], p.b_values + i64(own.start) * 128 * p.n, row_bytes);
        }
        sync_warp();
        const Words<2> piece = reinterpret_cast<const Words<2>*>(shared.maps)[lane()];
        store(reinterpret_cast<Words<2>*>(p.maps + 2 * group) + lane(), piece);
        sync_warp();
    }
    release_tensor_maps();
}
