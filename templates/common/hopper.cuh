// Hopper's own instructions: warpgroup MMAs, WGMMA_N columns wide, and multicast. No SM12x kernel includes this.

constexpr int WGMMA_N = {{ plan.wgmma_n }};

// Whether A and B have M and N contiguous, which only bf16 may. Such a tile is made of boxes of 64 x 64.
/*% set transposes = plan.wgmma_transposes | default((false, false)) %*/
constexpr bool WGMMA_TRANSPOSES[2] = { {{ transposes[0] }}, {{ transposes[1] }} };

// The low half of the descriptor of a tile with 128-byte swizzled rows. It counts in units of 16 bytes.
DEVICE u32 wgmma_descriptor(const void* tile, bool transposed = false) {
    return shared_address(tile) >> 4 & 0x3fff | (transposed ? 64 * 128 / 16 : 1) << 16;
}
constexpr u64 DESCRIPTOR_HIGH = u64(1024 >> 4) << 32 | 1ull << 62;

// Starts d = a b^T (+ d if `add`) on 64 x WGMMA_N, 32 bytes deep. Each warp gets 16 rows, laid out as by mma.sync.
/*% set count = plan.wgmma_n // 2 %*/
/*% for name, depth, extra in [("e4m3", 32, ""), ("bf16", 16, ", %d, %d" % transposes)] %*/
DEVICE void wgmma_{{ name }}(float (&d)[WGMMA_N / 8][4], u64 a, u64 b, bool add) {
    asm volatile("{\n .reg .pred add;\n setp.ne.b32 add, %{{ count + 2 }}, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n{{ plan.wgmma_n }}k{{ depth }}.f32.{{ name }}.{{ name }} "
                 "{%{{ range(count) | join(", %") }}}, %{{ count }}, %{{ count + 1 }}, add, 1, 1{{ extra }};\n }"
                 : /*% for i in range(count) %*/"+f"(d[{{ i // 4 }}][{{ i % 4 }}]){{ "" if loop.last else ", " }}/*% endfor %*/

                 : "l"(a), "l"(b), "r"(int(add)) : "memory");
}

/*% endfor %*/
// Keeps the compiler from moving uses of d across the asynchronous MMAs that write it.
DEVICE void pin(float (&d)[WGMMA_N / 8][4]) {
#pragma unroll
    for (int i = 0; i < WGMMA_N / 2; ++i) asm volatile("" : "+f"(d[i / 4][i % 4]) :: "memory");
}

// Closes a group of MMAs, and waits for all but the last PENDING groups.
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait_groups() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Starts STEPS MMAs along K as one group. The whole warpgroup calls it.
template <bool BF16_, int STEPS> DEVICE void wgmma_start(float (&d)[WGMMA_N / 8][4], u32 a, u32 b, bool add) {
    // A step is 32 bytes along a row, or 16 lines down a box.
    constexpr int A_STEP = WGMMA_TRANSPOSES[0] ? 128 : 2, B_STEP = WGMMA_TRANSPOSES[1] ? 128 : 2;
    pin(d);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        const u64 from_a = DESCRIPTOR_HIGH | (a + A_STEP * step), from_b = DESCRIPTOR_HIGH | (b + B_STEP * step);
        if constexpr (BF16_) wgmma_bf16(d, from_a, from_b, add || step);
        else wgmma_e4m3(d, from_a, from_b, add || step);
    }
    wgmma_commit();
}

// The same MMA with a in registers, laid out as for mma.sync, on the first COUNT x 8 columns of d[][tile].
template <int COUNT, int ROOM, int TILES_>
DEVICE void wgmma_from_registers(float (&d)[ROOM][TILES_][4], int tile, const u32 (&a)[4], u32 b, bool add) {
/*% for n in plan.heights | default(()) %*/
/*% set type = plan.tokens.type if plan.tokens else plan.matrix.x_type %*/
/*% set count = n // 2 %*/
    if constexpr (8 * COUNT == {{ n }})
        asm volatile("{\n .reg .pred add;\n setp.ne.b32 add, %{{ count + 5 }}, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n{{ n }}k{{ 32 if plan.tokens else 16 }}.f32.{{ type }}.{{ type }} "
                     "{%{{ range(count) | join(", %") }}}, {%{{ range(count, count + 4) | join(", %") }}}, "
                     "%{{ count + 4 }}, add, 1, 1{{ "" if plan.tokens else ", 0" }};\n }"
                     : /*% for i in range(count) %*/"+f"(d[{{ i // 4 }}][tile][{{ i % 4 }}]){{ "" if loop.last else ", " }}/*% endfor %*/

                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(DESCRIPTOR_HIGH | b), "r"(int(add)) : "memory");
/*% endfor %*/
}

// Comes between the last write to these fragments and the MMAs that read them.
template <int STEPS> DEVICE void wgmma_fence(u32 (&a)[STEPS][4]) {
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) asm volatile("" : "+r"(a[i / 4][i % 4]) :: "memory");
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// As pin(), for the sums of wgmma_from_registers().
template <int COUNT, int ROOM, int TILES_> DEVICE void pin_sums(float (&d)[ROOM][TILES_][4]) {
#pragma unroll
    for (int i = 0; i < COUNT * TILES_ * 4; ++i) asm volatile("" : "+f"(d[i / 4 / TILES_][i / 4 % TILES_][i % 4]) :: "memory");
}

// Waits for all but the last PENDING groups; d is the one that is then needed.
template <int PENDING> DEVICE void wgmma_wait(float (&d)[WGMMA_N / 8][4]) {
    wgmma_wait_groups<PENDING>();
    pin(d);
}

// tma_load() into the same place in both blocks of a pair, counted on the barrier of each.
DEVICE void tma_load_pair(void* to, const TensorMap* map, Mbarrier* bar, int x, int y, int z) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 :: "r"(shared_address(to)), "l"(map), "r"(shared_address(bar)), "r"(x), "r"(y), "r"(z), "h"(u16(3))
                 : "memory");
}

DEVICE void mbarrier_arrive_cluster(Mbarrier* bar, int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(cluster_address(bar, rank)) : "memory");
}
