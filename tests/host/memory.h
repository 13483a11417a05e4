// Global and shared memory, mbarriers and TMA. Copies finish only when no thread can run without them.

namespace host {

constexpr u8 POISON = 0xFF;  // NaN in every type that has one
u64 now;                     // orders touches and fences

bool is_poison(const u8* p, u64 bytes) { return !bytes || (*p == POISON && !memcmp(p, p + 1, bytes - 1)); }

// ---- Global memory

void check_global(const char* what, const void* p, u64 bytes, u64 alignment, bool is_read) {
    const u64 address = u64(p);
    if (address % alignment) FAIL("misaligned %s: %p is not a multiple of %llu", what, p, alignment);
    const Region* nearest = nullptr;
    const auto gap = [&](auto r) { return std::min(address + bytes - r->start - r->bytes, r->start - address); };
    for (const Region* r = launch.regions; r < launch.regions + launch.region_count; ++r) {
        if (address - r->start < r->bytes && address - r->start + bytes <= r->bytes) {
            if (is_read && r->reads) memset(r->reads + (address - r->start), 1, bytes);
            return;
        }
        if (!nearest || gap(r) < gap(nearest)) nearest = r;
    }
    if (!nearest) FAIL("out-of-bounds %s at %p: no parameter points into a tensor", what, p);
    FAIL("out-of-bounds %s: %llu bytes at offset %lld of the nearest tensor, which has %llu", what, bytes,
         i64(address - nearest->start), nearest->bytes);
}

void check_waited(const char* what) {
    if (!self->may_use_global) FAIL("%s before griddep_wait()", what);
}

void check_load(const void* p, u64 bytes, u64 alignment) {
    if (!self->may_load) check_waited("load");
    check_global("load", p, bytes, alignment, true);
}

void check_store(const void* p, u64 bytes, u64 alignment) {
    check_waited("store");
    check_global("store", p, bytes, alignment, false);
}

// ---- Shared memory

long shared_offset(const char* what, const void* p, long bytes, long alignment) {
    const long offset = static_cast<const u8*>(p) - self->block->shared;
    if (offset < 0 || offset + bytes > launch.smem_bytes)
        FAIL("out-of-bounds %s: %ld bytes at offset %ld of %d shared bytes", what, bytes, offset, launch.smem_bytes);
    if (offset % alignment) FAIL("misaligned %s: shared offset %ld is not a multiple of %ld", what, offset, alignment);
    return offset;
}

void* shared_memory(u64 bytes) {
    return self->block->shared + shared_offset("shared_memory", self->block->shared, bytes, 1);
}

void touch(const char* what, const void* row) {
    self->block->touches[shared_offset(what, row, 16, 16) / 16] = {self->warp, ++now};
}

// Plain loads and stores are not seen, so this covers ldmatrix and stmatrix only.
void check_fenced(const char* what, long offset, long bytes) {
    for (long i = offset / 16; i < (offset + bytes) / 16; ++i) {
        const Touch& last = self->block->touches[i];
        if (last.warp && last.at > std::max(last.warp->fenced_at, self->warp->fenced_at))
            FAIL("%s meets warp %td's ldmatrix or stmatrix at shared offset %ld with no fence_proxy_async() between",
                 what, last.warp - self->block->warps, 16 * i);
    }
}

// The place holds poison until the thread hands its copies to a barrier.
void cp_async(void* to, const void* from, int bytes, int read_bytes) {
    shared_offset("cp_async", to, bytes, bytes);
    if (read_bytes) check_load(from, read_bytes, bytes);
    self->copies.push_back({to, bytes, {}});
    if (read_bytes) memcpy(self->copies.back().data, from, std::min(read_bytes, bytes));
    memset(to, POISON, bytes);
}

// Or until it waits for their group.
void cp_async_wait(int pending) {
    auto& copies = self->copies;
    auto& ends = self->group_ends;
    if (int(ends.size()) <= pending) return;
    const size_t landed = ends[ends.size() - pending - 1];
    for (size_t i = 0; i < landed; ++i) copies[i].land();
    copies.erase(copies.begin(), copies.begin() + landed);
    ends.erase(ends.begin(), ends.end() - pending);
    for (size_t& end : ends) end -= landed;
}

// ---- Mbarriers

struct MbarrierState {
    static constexpr u32 MARK = 0x15A;
    int bytes;
    u32 mark : 9, parity : 1, arrivals : 11, pending : 11;
};

MbarrierState& state_of(Mbarrier* bar) {
    const long offset = shared_offset("mbarrier", bar, 8, 8);
    auto& state = *reinterpret_cast<MbarrierState*>(bar);
    if (state.mark != MbarrierState::MARK) FAIL("the mbarrier at shared offset %ld is not initialised", offset);
    return state;
}

// Ends the phase if it is complete, and wakes the threads that wait for it.
bool try_end_phase(Block& block, MbarrierState& state) {
    if (state.pending || state.bytes) return false;
    state.parity ^= 1, state.pending = state.arrivals;
    auto& waiting = block.on_mbarriers;
    const auto woken = std::partition(waiting.begin(), waiting.end(), [&](Thread* t) { return t->waits_on != &state; });
    ready.insert(ready.end(), woken, waiting.end());
    waiting.erase(woken, waiting.end());
    return true;
}

// ---- TMA

// As HostDevice.tensor_map packs it.
struct Map { u64 address, mark, element_bytes, sizes[3], strides[2], box[3], swizzle; };

struct Copy {
    Thread* thread;
    u8* shared;
    std::vector<u8> data;  // what a load will write, or what a store's source held when it was issued
    MbarrierState* bar;
};

std::deque<Copy> loads, stores;
std::deque<Thread*> on_stores;

const Map& map_of(const TensorMap* p) {
    const Map& map = *reinterpret_cast<const Map*>(p);
    if (u64(p) % 64 || map.mark != 0x70616D) FAIL("not a tensor map: the parameters are packed differently");
    return map;
}

long box_bytes(const Map& map) { return map.element_bytes * map.box[0] * map.box[1] * map.box[2]; }

// Calls visit(global, place, bytes) on the parts of a box that lie inside the tensor. `place` counts from the box's
// start in shared memory, which is at `offset`. The swizzle is a function of the shared address.
template <class Visit>
void walk_box(const char* what, const Map& map, long x, long y, long z, long offset, bool is_read, Visit visit) {
    const long size = map.element_bytes, row_bytes = size * map.box[0], mask = map.swizzle ? map.swizzle / 16 - 1 : 0;
    if (x * size % 16) FAIL("misaligned %s: the box starts at byte %ld of a row, not a multiple of 16", what, x * size);
    const long first = std::max(0L, -x * size), last = std::min(row_bytes, (long(map.sizes[0]) - x) * size);
    for (u64 k = 0; k < map.box[2]; ++k)
        for (u64 j = 0; j < map.box[1]; ++j) {
            if (y + j >= map.sizes[1] || z + k >= map.sizes[2] || first >= last) continue;
            u8* row = (u8*)(map.address + (z + k) * map.strides[1] + (y + j) * map.strides[0] + x * size);
            check_global(what, row + first, last - first, 16, is_read);
            for (long i = first; i < last; i += 16) {
                const long address = offset + (k * map.box[1] + j) * row_bytes + i;
                visit(row + i, (address ^ (address >> 7 & mask) << 4) - offset, std::min(16L, last - i));
            }
        }
}

long check_box(const char* what, const Map& map, const void* shared) {
    check_waited(what);
    const long offset = shared_offset(what, shared, box_bytes(map), 128);
    check_fenced(what, offset, box_bytes(map));
    return offset;
}

// Lands the oldest load that a thread waits for; failing that, ends a wait for stores. False if there is neither.
bool finish_a_copy() {
    const auto load = std::find_if(loads.begin(), loads.end(), [](const Copy& copy) {
        const auto& waiting = copy.thread->block->on_mbarriers;
        return std::any_of(waiting.begin(), waiting.end(), [&](Thread* t) { return t->waits_on == copy.bar; });
    });
    if (load != loads.end()) {
        Block& block = *load->thread->block;
        if (!is_poison(load->shared, load->data.size()))
            FAIL("block %d wrote to the box at shared offset %td while a tma_load into it was in flight", block.index,
                 load->shared - block.shared);
        memcpy(load->shared, load->data.data(), load->data.size());
        load->bar->bytes -= load->data.size();
        try_end_phase(block, *load->bar);
        loads.erase(load);
        return true;
    }
    if (on_stores.empty()) return false;
    ready.push_back(on_stores.front());
    on_stores.pop_front();
    return true;
}

void tma_store_wait(int pending) {
    const auto is_mine = [](const Copy& copy) { return copy.thread == self; };
    int due = std::count_if(stores.begin(), stores.end(), is_mine) - pending;
    if (due > 0) on_stores.push_back(self), suspend("tma_store_wait", nullptr);
    for (; due > 0; --due) {
        const auto store = std::find_if(stores.begin(), stores.end(), is_mine);
        if (memcmp(store->shared, store->data.data(), store->data.size()))
            FAIL("the box at shared offset %td changed while a tma_store was reading it",
                 store->shared - self->block->shared);
        stores.erase(store);
    }
}

void check_block_exit(Block& block) {
    const auto is_its = [&](const Copy& copy) { return copy.thread->block == &block; };
    if (std::any_of(loads.begin(), loads.end(), is_its)) FAIL("a block exited with a tma_load in flight");
    if (std::any_of(stores.begin(), stores.end(), is_its)) FAIL("a block exited with a tma_store in flight");
    if (!is_poison(block.shared + launch.smem_bytes, -launch.smem_bytes & 1023))
        FAIL("out-of-bounds write past the %d shared bytes", launch.smem_bytes);
}

}  // namespace host

u32 shared_address(const void* p) { return shared_offset("shared_address", p, 0, 1); }

void prefetch_l2(const void* p, u32 bytes) {
    if (bytes % 16) FAIL("prefetch_l2 of %u bytes, not a multiple of 16", bytes);
    if (bytes) check_global("prefetch_l2", p, bytes, 16, true);
}

Words<4> load_cluster(const Words<4>* p, int rank) {
    if (rank < 0 || rank >= launch.cluster) FAIL("load_cluster from rank %d of %d", rank, launch.cluster);
    const u8* source = blocks[rank].shared + shared_offset("load_cluster", p, 16, 16);
    const Words<4> value = *reinterpret_cast<const Words<4>*>(source);
    // The read may happen at any time until all other threads have had their turn.
    ready.push_front(self), suspend("load_cluster", nullptr);
    if (!blocks[rank].sync.expected) FAIL("load_cluster from rank %d, which has exited", rank);
    if (memcmp(&value, source, 16)) FAIL("load_cluster races with a write by rank %d", rank);
    return value;
}

void fence_proxy_async() { self->warp->fenced_at = ++now; }

int atomic_add_shared(int* p, int value) {
    shared_offset("atomic_add_shared", p, 4, 4);
    return (*p += value) - value;
}

void cp_async_commit() { self->group_ends.push_back(self->copies.size()); }

void cp_async_arrive(Mbarrier* bar) {
    for (const AsyncCopy& copy : self->copies) copy.land();
    self->copies.clear();
    mbarrier_arrive(bar);
}

void mbarrier_init(Mbarrier* bar, int arrivals) {
    shared_offset("mbarrier", bar, 8, 8);
    if (arrivals < 1 || arrivals > MAX_THREADS) FAIL("mbarrier_init for %d arrivals", arrivals);
    *reinterpret_cast<MbarrierState*>(bar) = {0, MbarrierState::MARK, 0, u32(arrivals), u32(arrivals)};
}

void mbarrier_arrive_expect_tx(Mbarrier* bar, u32 bytes) {
    MbarrierState& state = state_of(bar);
    if (!state.pending) FAIL("too many arrivals at the mbarrier at shared offset %u", shared_address(bar));
    state.bytes += bytes, --state.pending;
    // The woken threads go first, so that a stage that is released too early is refilled at once.
    ready.push_back(self);
    try_end_phase(*self->block, state);
    suspend("mbarrier_arrive", nullptr);
}

void mbarrier_arrive(Mbarrier* bar) { mbarrier_arrive_expect_tx(bar, 0); }

void mbarrier_wait(Mbarrier* bar, u32 parity) {
    if (parity > 1) FAIL("mbarrier_wait for parity %u", parity);
    while (state_of(bar).parity == parity) self->block->on_mbarriers.push_back(self), suspend("mbarrier_wait", bar);
}

void point_tensor_map(TensorMap* tensor_map, const u8* address, u32 row_bytes) {
    shared_offset("point_tensor_map", tensor_map, 128, 128);
    if (u64(address) % 16 || row_bytes % 16 || !row_bytes) FAIL("a map of %u-byte rows at %p", row_bytes, address);
    Map& map = const_cast<Map&>(map_of(tensor_map));
    map.address = u64(address), map.sizes[0] = map.strides[0] = row_bytes;
}

void prefetch_tensor_map(const TensorMap* map) { map_of(map); }

void tma_prefetch(const TensorMap* map, int x, int y, int z) {
    walk_box("tma_prefetch", map_of(map), x, y, z, 0, true, [](u8*, long, long) {});
}

void tma_load(void* to, const TensorMap* tensor_map, Mbarrier* bar, int x, int y, int z) {
    const Map& map = map_of(tensor_map);
    const long offset = check_box("tma_load", map, to);
    loads.push_back({self, static_cast<u8*>(to), std::vector<u8>(box_bytes(map)), &state_of(bar)});
    u8* data = loads.back().data.data();
    walk_box("tma_load", map, x, y, z, offset, true, [&](u8* p, long place, long n) { memcpy(data + place, p, n); });
    memset(to, POISON, box_bytes(map));
}

// Hardware may read the source at any time until the wait, so the wait checks that it has not changed.
void tma_store(const TensorMap* tensor_map, const void* from, int x, int y, int z) {
    const Map& map = map_of(tensor_map);
    const long offset = check_box("tma_store", map, from);
    if (x < 0 || y < 0 || z < 0) FAIL("tma_store at negative coordinates (%d, %d, %d)", x, y, z);
    u8* data = self->block->shared + offset;
    stores.push_back({self, data, std::vector<u8>(data, data + box_bytes(map))});
    walk_box("tma_store", map, x, y, z, offset, false, [&](u8* p, long place, long n) { memcpy(p, data + place, n); });
}
