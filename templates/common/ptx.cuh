// Every instruction that plain C++ cannot spell, but for Hopper's (hopper.cuh). The tests swap this file for host
// versions, so kernels reach global memory, other threads and the tensor cores only through it.
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
// NVRTC has no <cstddef>, and only its newest versions have __builtin_offsetof.
#define OFFSET_OF(Type, field) __INTADDR__(&((Type*)0)->field)

template <int N> struct alignas(4 * N) Words { u32 w[N]; };
struct alignas(64) TensorMap { u8 opaque[128]; };
struct Mbarrier { u64 state; };

// The block's dynamic shared memory. It starts on the 1024-byte boundary that the 128-byte swizzle needs.
extern __shared__ __align__(1024) u8 dynamic_shared[];
template <class T> DEVICE T& shared_memory() { return *reinterpret_cast<T*>(dynamic_shared); }

DEVICE u32 shared_address(const void* p) { return static_cast<u32>(__cvta_generic_to_shared(p)); }

// The address of p in block `rank` of the cluster.
DEVICE u32 cluster_address(const void* p, int rank) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(p)), "r"(rank));
    return address;
}

// ---- Bits and conversions. A packed result has `low` in its low half; all round to nearest.

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE int popcount(u32 bits) { return __popc(bits); }

// Byte i of the result is byte (nibble i of selector) of {a: 0-3, b: 4-7}.
DEVICE u32 prmt(u32 a, u32 b, u32 selector) { return __byte_perm(a, b, selector); }

// The same, but a nibble of 8 or more fills its byte with the top bit of byte (nibble - 8).
DEVICE u32 prmt_or_sign(u32 a, u32 b, u32 selector) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
    return result;
}

// The bits of a where `mask` is set, and of b elsewhere. Spelt in C++, the compiler would split it among later masks.
DEVICE u32 select_bits(u32 mask, u32 a, u32 b) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(a), "r"(b), "r"(mask));
    return result;
}

// (a & mask) ^ flips. Spelt in C++, two constants would make it two instructions.
DEVICE u32 mask_and_flip(u32 a, u32 mask, u32 flips) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(a), "r"(mask), "r"(flips));
    return result;
}

// One half of a pair, twice. Unlike a prmt(), it costs nothing as an operand of a 16-bit multiply.
DEVICE u32 in_both_halves(u32 pair, int half) {
    u16 low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half ? high : low));
    return pair;
}

DEVICE u32 cvt_bf16x2(float low, float high) {
    u32 packed;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
}

DEVICE u32 cvt_f16x2(float low, float high) {
    u32 packed;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
}

// Saturates at 448; NaN stays NaN.
DEVICE u16 cvt_e4m3x2(float low, float high) {
    u16 packed;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(packed) : "f"(high), "f"(low));
    return packed;
}

DEVICE float cvt_from_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Exact, NaN included.
DEVICE u32 cvt_f16x2_from_e4m3x2(u16 pair) {
    u32 packed;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(packed) : "h"(pair));
    return packed;
}

// The same for both pairs of a word. A shift in C++ would cost an instruction of its own.
DEVICE Words<2> cvt_f16x4_from_e4m3x4(u32 four) {
    Words<2> pairs;
    asm("{\n .reg .b16 low, high;\n mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low;\n cvt.rn.f16x2.e4m3x2 %1, high;\n }"
        : "=r"(pairs.w[0]), "=r"(pairs.w[1]) : "r"(four));
    return pairs;
}

// Ties round away from zero.
DEVICE u32 cvt_tf32(float value) {
    u32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

// ---- Arithmetic. The products keep subnormals.

DEVICE u32 mul_bf16x2(u32 a, u32 b) {
    u32 product;
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

DEVICE u32 mul_f16x2(u32 a, u32 b) {
    u32 product;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

DEVICE u32 add_bf16x2(u32 a, u32 b) {
    u32 sum;
    asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
    return sum;
}

DEVICE u32 add_f16x2(u32 a, u32 b) {
    u32 sum;
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
    return sum;
}

DEVICE u32 max_u16x2(u32 a, u32 b) {
    u32 larger;
    asm("max.u16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
    return larger;
}

// These two are within two units of the last place, and take subnormals for zero.
DEVICE float exp2_approx(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float rcp_approx(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// And these are within 2^-22: the logarithm absolutely near 1, and otherwise as a share of the result.
DEVICE float log2_approx(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float rsqrt_approx(float x) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Returns what was there before.
DEVICE int atomic_add_shared(int* p, int value) { return atomicAdd(p, value); }

// ---- Global memory, naturally aligned. Never ld.global.nc: the compiler may move that above griddep_wait().

template <class T> DEVICE T load(const T* p) { return *p; }
template <class T> DEVICE void store(T* p, T value) { *p = value; }

// For data that is read once: it leaves L1 to the data that is not.
DEVICE Words<4> load_once(const Words<4>* p) {
    Words<4> v;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.w[0]), "=r"(v.w[1]), "=r"(v.w[2]), "=r"(v.w[3]) : "l"(p) : "memory");
    return v;
}

DEVICE Words<2> load_once(const Words<2>* p) {
    Words<2> v;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v2.b32 {%0, %1}, [%2];"
                 : "=r"(v.w[0]), "=r"(v.w[1]) : "l"(p) : "memory");
    return v;
}

DEVICE Words<1> load_once(const Words<1>* p) {
    Words<1> v;
    asm volatile("ld.global.L1::no_allocate.L2::128B.b32 %0, [%1];" : "=r"(v.w[0]) : "l"(p) : "memory");
    return v;
}

// Adds to two floats in memory, and does not wait. Subnormals count as zeros.
DEVICE void add_to_pair(float* p, const float (&values)[2]) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" :: "l"(p), "f"(values[0]), "f"(values[1]) : "memory");
}

// Passes L1 by, whose copy may be stale until griddep_wait().
template <class T> DEVICE T load_from_l2(const T* p) {
    static_assert(sizeof(T) == 2 || sizeof(T) == 4);
    u32 value;
    if constexpr (sizeof(T) == 4) asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(value) : "l"(p) : "memory");
    else asm volatile("ld.global.cg.u16 %0, [%1];" : "=r"(value) : "l"(p) : "memory");
    return T(value);
}

// Starts a copy of 4, 8 or 16 bytes to shared memory. Unless `real`, it reads nothing and writes zeros.
template <int BYTES> DEVICE void cp_async(void* to, const void* from, bool real = true) {
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(shared_address(to)), "l"(from), "r"(real ? 16 : 0) : "memory");
    else
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;"
                     :: "r"(shared_address(to)), "l"(from), "n"(BYTES), "r"(real ? BYTES : 0) : "memory");
}

// The same for a word of which only the first `bytes` are read.
DEVICE void cp_async_part(void* to, const void* from, u32 bytes) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

// The same for 16 bytes, which pass L1 by while L2 fetches the rest of their line.
DEVICE void cp_async_of_line(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" :: "r"(shared_address(to)), "l"(from) : "memory");
}

// Closes a group of this thread's copies, and waits until all but its last PENDING groups have landed.
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// Arrives at the barrier once this thread's copies have landed.
DEVICE void cp_async_arrive(Mbarrier* bar) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(shared_address(bar)) : "memory");
}

// A hint that returns no data, so it may precede griddep_wait(). Address and size are multiples of 16.
DEVICE void prefetch_l2(const void* p, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(p), "r"(bytes) : "memory");
}

// The same for the line that holds p.
DEVICE void prefetch_line(const void* p) { asm volatile("prefetch.global.L2 [%0];" :: "l"(p) : "memory"); }

// ---- Threads. The whole warp calls the shuffles, the ballot, the sum and elect().

DEVICE u32 shuffle(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(~0u, value); }
DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(~0u, value); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }

// ptxas moves no instruction across this. All that it does itself is to signal a profiler.
DEVICE void keep_order() { asm volatile("pmevent 1;" ::: "memory"); }

// The compiler must have a value in a register here. Short of registers, it would work it out again for each use.
DEVICE void settle(u32& value) { asm volatile("" : "+r"(value)); }
DEVICE void settle(float& value) { asm volatile("" : "+f"(value)); }
DEVICE void settle(u8*& global) {
    asm volatile("" : "+l"(global));
    __builtin_assume(__isGlobal(global));
}

// True in one lane. Under `lane() == 0`, ptxas wraps each TMA instruction in a loop over the active lanes.
DEVICE bool elect() {
    u32 chosen;
    asm volatile("{\n .reg .pred p;\n elect.sync _|p, 0xffffffff;\n selp.u32 %0, 1, 0, p;\n }" : "=r"(chosen));
    return chosen;
}

// Barrier `id` (1 to 15), for `threads` threads in whole warps.
DEVICE void sync_named(int id, int threads) { asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory"); }

// Every thread of the cluster that has not exited. A cluster is consecutive blocks, ranked in order. It publishes only
// what a block wrote to its own shared memory, since a fence for global memory would cost about a microsecond.
DEVICE void sync_cluster() {
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;\n barrier.cluster.arrive.relaxed;\n"
                 "barrier.cluster.wait;" ::: "memory");
}

// The same, once this thread's loads are in. It publishes no writes, so it does not wait for stores to reach memory.
DEVICE void sync_cluster_relaxed() {
    asm volatile("fence.acq_rel.cta;\n barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
}

// Reads p in the shared memory of block `rank`, which must still be running.
DEVICE Words<4> load_cluster(const Words<4>* p, int rank) {
    Words<4> v;
    asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.w[0]), "=r"(v.w[1]), "=r"(v.w[2]), "=r"(v.w[3]) : "r"(cluster_address(p, rank)) : "memory");
    return v;
}

// No thread reads or writes global memory before it has called griddep_wait().
DEVICE void griddep_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void griddep_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Makes this thread's stores visible to a kernel that starts after a griddep_launch_dependents() that follows.
DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// The one exception. A call's second kernel starts only when its first has waited, and so may read the call's inputs.
// This marks such a kernel for the simulator.
DEVICE void griddep_inputs_are_final() {}

// The whole warpgroup calls these.
template <int N> DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(N)); }
template <int N> DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(N)); }

// ---- Barriers in shared memory. A phase ends when all arrivals and all expected bytes are in.

DEVICE void mbarrier_init(Mbarrier* bar, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(bar)), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive(Mbarrier* bar) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(bar)) : "memory");
}

DEVICE void mbarrier_arrive_expect_tx(Mbarrier* bar, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(shared_address(bar)), "r"(bytes) : "memory");
}

// Returns once the running phase's parity differs from `parity`. On a new barrier, parity 1 returns at once.
DEVICE void mbarrier_wait(Mbarrier* bar, u32 parity) {
    asm volatile("{\n .reg .pred done;\n"
                 "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra retry;\n }" :: "r"(shared_address(bar)), "r"(parity) : "memory");
}

// The same for at most so many cycles. It returns whether the phase has ended.
DEVICE bool mbarrier_wait_for(Mbarrier* bar, u32 parity, u32 cycles) {
    u32 has_ended;
    asm volatile("{\n .reg .pred done, again;\n .reg .u32 began, now;\n mov.u32 began, %%clock;\n"
                 "retry: mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
                 "mov.u32 now, %%clock;\n sub.u32 now, now, began;\n setp.lt.and.u32 again, now, %3, !done;\n"
                 "@again bra retry;\n selp.u32 %0, 1, 0, done;\n }"
                 : "=r"(has_ended) : "r"(shared_address(bar)), "r"(parity), "r"(cycles) : "memory");
    return has_ended;
}

// Orders this thread's ordinary shared-memory accesses with TMA's.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- TMA. Every map has three dimensions, x innermost. Loads fill what lies outside the tensor with zeros and
// count the whole box's bytes; stores drop it.

// Gives a map in shared memory, of one matrix of bytes, a new address and rows of a new length with no gaps.
DEVICE void point_tensor_map(TensorMap* map, const u8* address, u32 row_bytes) {
    asm volatile("tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;\n"
                 "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 0, %2;\n"
                 "tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%0], 0, %3;"
                 :: "r"(shared_address(map)), "l"(address), "r"(row_bytes), "l"(u64(row_bytes)) : "memory");
}

// TMA sees a map that a kernel has stored in global memory only after the writer's release and the user's acquire.
DEVICE void release_tensor_maps() { asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory"); }
DEVICE void acquire_tensor_map(const TensorMap* map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(map) : "memory");
}

DEVICE void prefetch_tensor_map(const TensorMap* map) {
    asm volatile("prefetch.tensormap [%0];" :: "l"(map) : "memory");
}

// Spelt shared::cta: on SM12x, shared::cluster links a driver routine and makes ptxas drop setmaxnreg.
DEVICE void tma_load(void* to, const TensorMap* map, Mbarrier* bar, int x, int y, int z) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5}], [%2];"
                 :: "r"(shared_address(to)), "l"(map), "r"(shared_address(bar)), "r"(x), "r"(y), "r"(z) : "memory");
}

// What is read once leaves L2 first, which keeps other data there. Anything else gets no policy at all, since naming
// even the normal one slows loads that blocks share.
DEVICE void tma_load(void* to, const TensorMap* map, Mbarrier* bar, int x, int y, int z, bool read_once) {
    if (!read_once) return tma_load(to, map, bar, x, y, z);
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 :: "r"(shared_address(to)), "l"(map), "r"(shared_address(bar)), "r"(x), "r"(y), "r"(z), "l"(policy)
                 : "memory");
}

// A hint like prefetch_l2().
DEVICE void tma_prefetch(const TensorMap* map, int x, int y, int z) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                 :: "l"(map), "r"(x), "r"(y), "r"(z) : "memory");
}

// `from` stays in use until tma_store_wait() says otherwise.
DEVICE void tma_store(const TensorMap* map, const void* from, int x, int y, int z) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];\n"
                 "cp.async.bulk.commit_group;"
                 :: "l"(map), "r"(shared_address(from)), "r"(x), "r"(y), "r"(z) : "memory");
}

// Waits until all but this thread's last PENDING stores have read their source.
template <int PENDING> DEVICE void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory");
}

// ---- Fragments. Lanes 8i to 8i + 7 name the 16-byte rows of matrix i, which is register i.

DEVICE void ldmatrix_x4(u32 (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

DEVICE void ldmatrix_x4_trans(u32 (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

DEVICE void stmatrix_x4(void* row, const u32 (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                 :: "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(shared_address(row)) : "memory");
}

// ---- Tensor cores: d += a b^T on a 16 x 8 tile, 32 bytes deep. The whole warp calls them.

#define MMA_FRAGMENTS "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
#define MMA_OPERANDS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])

DEVICE void mma_e4m3(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 " MMA_FRAGMENTS ";" : MMA_OPERANDS);
}

DEVICE void mma_bf16(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 " MMA_FRAGMENTS ";" : MMA_OPERANDS);
}

DEVICE void mma_f16(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 " MMA_FRAGMENTS ";" : MMA_OPERANDS);
}

DEVICE void mma_tf32(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 " MMA_FRAGMENTS ";" : MMA_OPERANDS);
}

// SM12x only. Row r of a is scaled by byte BYTE_A of lane 4 (r % 8) + r / 8's sfa, column n of b by byte BYTE_B of
// lane 4n's sfb; byte e means 2^(e - 127). An FP4 operand has one e2m1 value in bits 5..2 of each byte.
template <bool A_FP4, bool B_FP4, int BYTE_A, int BYTE_B>
DEVICE void mma_mxf8f6f4(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 sfa, u32 sfb) {
    static_assert(!(A_FP4 && B_FP4), "two FP4 operands go to mma_mxf4");
/*% for types, condition in [("e4m3.e4m3", "!A_FP4 && !B_FP4"), ("e2m1.e4m3", "A_FP4"), ("e4m3.e2m1", "B_FP4")] %*/
    if constexpr ({{ condition }})
        asm("mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.{{ types }}.f32.ue8m0 "
            MMA_FRAGMENTS ", {%10}, {%12, 0}, {%11}, {%13, 0};"
            : MMA_OPERANDS, "r"(sfa), "r"(sfb), "n"(BYTE_A), "n"(BYTE_B));
/*% endfor %*/
}

// SM12x only. Packed e2m1, 64 deep. The scales come from the same lanes: byte 0 for k < 32, byte 1 for the rest.
DEVICE void mma_mxf4(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 sfa, u32 sfb) {
    asm("mma.sync.aligned.kind::mxf4.block_scale.scale_vec::2X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue8m0 "
        MMA_FRAGMENTS ", {%10}, {0, 0}, {%11}, {0, 0};" : MMA_OPERANDS, "r"(sfa), "r"(sfb));
}

// SM12x only. The same with an FP8 scale that has no sign for each 16 elements: byte i serves k = 16 i to 16 i + 15.
DEVICE void mma_nvf4(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 sfa, u32 sfb) {
    asm("mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue4m3 "
        MMA_FRAGMENTS ", {%10}, {0, 0}, {%11}, {0, 0};" : MMA_OPERANDS, "r"(sfa), "r"(sfb));
}
