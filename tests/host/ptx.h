// Stands in for templates/common/ptx.cuh, which states the contracts. It includes nothing, so that kernels compile quickly.
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE inline
#define OFFSET_OF __builtin_offsetof
#define __device__
#define __forceinline__ inline
#define __global__ __attribute__((visibility("default")))
#define __grid_constant__
#define __launch_bounds__(...)

template <int N> struct alignas(4 * N) Words { u32 w[N]; };
struct alignas(64) TensorMap { u8 opaque[128]; };
struct Mbarrier { u64 state; };

// ---- What the simulator's library supplies.

#pragma GCC visibility push(default)
namespace host {
struct Index { u32 x; };
enum Format { E4M3, E2M1_IN_BYTE, E2M1, BF16, F16, TF32 };

void* shared_memory(u64 bytes);
void check_load(const void* p, u64 bytes, u64 alignment);
void check_store(const void* p, u64 bytes, u64 alignment);
void cp_async(void* to, const void* from, int bytes, int read_bytes);
void cp_async_wait(int pending);
void setmaxnreg(int registers);
void tma_store_wait(int pending);
void mma(Format a_format, Format b_format, float* d, const u32* a, const u32* b, u32 sfa, u32 sfb,
         bool fp8_scales = false);
}  // namespace host

extern host::Index threadIdx, blockIdx, blockDim, gridDim;

u32 shared_address(const void* p);
u32 prmt(u32 a, u32 b, u32 selector);
u32 cvt_bf16x2(float low, float high);
u32 cvt_f16x2(float low, float high);
u16 cvt_e4m3x2(float low, float high);
float cvt_from_f16(u16 bits);
u32 cvt_f16x2_from_e4m3x2(u16 pair);
u32 cvt_tf32(float value);
u32 prmt_or_sign(u32 a, u32 b, u32 selector);
u32 add_bf16x2(u32 a, u32 b);
u32 add_f16x2(u32 a, u32 b);
u32 mul_bf16x2(u32 a, u32 b);
u32 mul_f16x2(u32 a, u32 b);
float exp2_approx(float x);
float rcp_approx(float x);
float log2_approx(float x);
float rsqrt_approx(float x);
void cp_async_commit();
int atomic_add_shared(int* p, int value);
void cp_async_arrive(Mbarrier* bar);

void prefetch_l2(const void* p, u32 bytes);

u32 shuffle(u32 value, int lane);
u32 shuffle_xor(u32 value, int mask);
u32 ballot(bool vote);
u32 warp_sum(u32 value);
u32 warp_max(u32 value);
bool elect();
void sync_warp();
void sync_block();
void sync_named(int id, int threads);
void sync_cluster();
Words<4> load_cluster(const Words<4>* p, int rank);
void griddep_wait();
void griddep_inputs_are_final();

void mbarrier_init(Mbarrier* bar, int arrivals);
void mbarrier_arrive(Mbarrier* bar);
void mbarrier_arrive_expect_tx(Mbarrier* bar, u32 bytes);
void mbarrier_wait(Mbarrier* bar, u32 parity);
void fence_proxy_async();

void point_tensor_map(TensorMap* map, const u8* address, u32 row_bytes);
void prefetch_tensor_map(const TensorMap* map);
void tma_load(void* to, const TensorMap* map, Mbarrier* bar, int x, int y, int z);
void tma_prefetch(const TensorMap* map, int x, int y, int z);
void tma_store(const TensorMap* map, const void* from, int x, int y, int z);

void ldmatrix_x4(u32 (&r)[4], const void* row);
void ldmatrix_x4_trans(u32 (&r)[4], const void* row);
void stmatrix_x4(void* row, const u32 (&r)[4]);
#pragma GCC visibility pop

// ---- CUDA's built-in functions.

template <class A, class B> constexpr auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> constexpr auto max(A a, B b) { return a < b ? b : a; }
#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define fmaf __builtin_fmaf

// ---- The wrappers that are templates or one-liners.

template <class T> DEVICE T& shared_memory() { return *static_cast<T*>(host::shared_memory(sizeof(T))); }

DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
DEVICE int popcount(u32 bits) { return __builtin_popcount(bits); }

template <class T> DEVICE T load(const T* p) { return host::check_load(p, sizeof(T), alignof(T)), *p; }
template <class T> DEVICE void store(T* p, T value) { host::check_store(p, sizeof(T), alignof(T)), *p = value; }
template <int N> DEVICE Words<N> load_once(const Words<N>* p) { return load(p); }
DEVICE void add_to_pair(float* p, const float (&values)[2]) {
    host::check_store(p, 8, 8), p[0] += values[0], p[1] += values[1];
}
DEVICE void fence_device() {}
DEVICE void release_tensor_maps() {}
DEVICE void acquire_tensor_map(const TensorMap* map) { host::check_load(map, 128, 64); }
template <class T> DEVICE T load_from_l2(const T* p) { return load(p); }
DEVICE u32 in_both_halves(u32 pair, int half) { return (pair >> 16 * half & 0xffff) * 0x10001; }
DEVICE u32 mask_and_flip(u32 a, u32 mask, u32 flips) { return (a & mask) ^ flips; }
DEVICE u32 select_bits(u32 mask, u32 a, u32 b) { return (a & mask) | (b & ~mask); }
DEVICE Words<2> cvt_f16x4_from_e4m3x4(u32 w) { return {cvt_f16x2_from_e4m3x2(w), cvt_f16x2_from_e4m3x2(w >> 16)}; }
DEVICE u32 max_u16x2(u32 a, u32 b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xFFFF, b & 0xFFFF); }

template <int BYTES> DEVICE void cp_async(void* to, const void* from, bool real = true) {
    static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
    host::cp_async(to, from, BYTES, real ? BYTES : 0);
}
DEVICE void cp_async_part(void* to, const void* from, u32 bytes) { host::cp_async(to, from, 4, bytes); }
DEVICE void cp_async_of_line(void* to, const void* from) { cp_async<16>(to, from); }

template <int PENDING> DEVICE void cp_async_wait() { host::cp_async_wait(PENDING); }

DEVICE void prefetch_line(const void*) {}  // it cannot fault
DEVICE void tma_load(void* to, const TensorMap* map, Mbarrier* bar, int x, int y, int z, bool) {
    tma_load(to, map, bar, x, y, z);
}
DEVICE bool mbarrier_wait_for(Mbarrier*, u32, u32) { return false; }  // the time always runs out
DEVICE void keep_order() {}
template <class T> DEVICE void settle(T&) {}
DEVICE void sync_cluster_relaxed() { sync_cluster(); }
DEVICE void griddep_launch_dependents() {}
template <int N> DEVICE void setmaxnreg_inc() { host::setmaxnreg(N); }
template <int N> DEVICE void setmaxnreg_dec() { host::setmaxnreg(N); }
template <int PENDING> DEVICE void tma_store_wait() { host::tma_store_wait(PENDING); }

DEVICE void mma_e4m3(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    host::mma(host::E4M3, host::E4M3, d, a, b, 127, 127);
}

DEVICE void mma_bf16(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    host::mma(host::BF16, host::BF16, d, a, b, 127, 127);
}

DEVICE void mma_f16(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    host::mma(host::F16, host::F16, d, a, b, 127, 127);
}

DEVICE void mma_tf32(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    host::mma(host::TF32, host::TF32, d, a, b, 127, 127);
}

// A kernel that uses these for another architecture fails to compile, as it does with NVRTC.
template <bool A_FP4, bool B_FP4, int BYTE_A, int BYTE_B>
DEVICE void mma_mxf8f6f4(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 sfa, u32 sfb) {
    static_assert(!(A_FP4 && B_FP4) && u32(BYTE_A) < 4 && u32(BYTE_B) < 4 && HOST_SM12X);
    host::mma(A_FP4 ? host::E2M1_IN_BYTE : host::E4M3, B_FP4 ? host::E2M1_IN_BYTE : host::E4M3, d, a, b,
              sfa >> 8 * BYTE_A, sfb >> 8 * BYTE_B);
}

template <bool SM12X = HOST_SM12X>
DEVICE void mma_mxf4(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 sfa, u32 sfb) {
    static_assert(SM12X);
    host::mma(host::E2M1, host::E2M1, d, a, b, sfa, sfb);
}

template <bool SM12X = HOST_SM12X>
DEVICE void mma_nvf4(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 sfa, u32 sfb) {
    static_assert(SM12X);
    host::mma(host::E2M1, host::E2M1, d, a, b, sfa, sfb, true);
}

// ---- How the simulator enters a kernel.

namespace host {
template <class Params> Params params_of(void (*)(Params));
}

#define HOST_ENTRY(kernel)                                                                                        \
    using HostParams = decltype(host::params_of(kernel));                                                         \
    extern "C" __global__ void host_entry(const HostParams* params) { kernel(*params); }                          \
    extern "C" __global__ const int host_params_layout[2] = {sizeof(HostParams), alignof(HostParams)};
