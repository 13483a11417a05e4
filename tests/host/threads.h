// Threads as fibers, one cluster at a time, and all that makes them wait for each other.
// The thread woken last runs first, and as far as it can, so a missing barrier shows as a wrong result.

namespace host {

constexpr int MAX_CLUSTER = 8, MAX_THREADS = 1024;
constexpr long STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10, MAX_SHARED_BYTES = 256 << 10;

// A tensor's storage. `reads`, if given, has a flag for each byte.
struct Region { u64 start, bytes; u8* reads; };

struct Launch {
    void (*entry)(const void*);
    const void* params;
    const Region* regions;
    int region_count, grid, threads, smem_bytes, cluster, seconds;
};

struct Thread;
struct Block;

struct Barrier {
    int expected = 0;
    std::vector<Thread*> waiting;
};

struct Warp {
    Barrier sync, collective;
    const char* instruction;
    void* operands[32];
    u64 fenced_at;
};

// The last ldmatrix or stmatrix on 16 bytes of shared memory.
struct Touch { Warp* warp; u64 at; };

struct Block {
    int index;
    u8* shared;
    Barrier sync, named[16], warpgroups[MAX_THREADS / 128];  // sync.expected is the number of live threads
    Warp warps[MAX_THREADS / 32];
    std::vector<Thread*> on_mbarriers;
    std::vector<Touch> touches;
};

struct AsyncCopy {
    void* to;
    int bytes;
    u8 data[16];
    void land() const { memcpy(to, data, bytes); }
};

struct Thread {
    void *start[5], *context[5];  // as __builtin_setjmp fills them
    Block* block;
    Warp* warp;
    int index;
    bool may_use_global, may_load;
    std::vector<AsyncCopy> copies;   // by cp_async, and not yet landed
    std::vector<size_t> group_ends;  // where each of cp_async_commit's groups ends among those
    const char* waits_in;  // null unless it is waiting
    const void* waits_on;
};

Launch launch;
Block blocks[MAX_CLUSTER];
Barrier cluster_barrier;
Thread threads[MAX_CLUSTER * MAX_THREADS], *self;  // self is null in the scheduler
std::deque<Thread*> ready;
jmp_buf scheduler, failure;
bool reporting_deadlock;
char report[8192];

// ---- Faults

#define SAY(...) snprintf(report + strlen(report), sizeof report - strlen(report), __VA_ARGS__)
#define FAIL(...) (SAY(__VA_ARGS__), fail())

// The running thread's calls, as offsets in the kernel's library. Python turns them into source lines.
void say_where() {
    void* frames[32];
    Dl_info kernel, frame;
    dladdr(reinterpret_cast<void*>(launch.entry), &kernel);
    for (int i = 0, count = backtrace(frames, 32); i < count; ++i)
        if (dladdr(frames[i], &frame) && frame.dli_fbase == kernel.dli_fbase)
            SAY(" @%tx", static_cast<char*>(frames[i]) - static_cast<char*>(kernel.dli_fbase) - 1);
}

[[noreturn]] void fail() {
    if (self) SAY(" (block %d, thread %d)", self->block->index, self->index), say_where();
    _longjmp(failure, 1);
}

// ---- Fibers. The compiler's own setjmp and longjmp switch them in a few instructions, on any processor.

[[noreturn]] void enter(Thread* thread) {
    self = thread;
    if (!thread) _longjmp(scheduler, 1);
    threadIdx.x = thread->index, blockIdx.x = thread->block->index;
    __builtin_longjmp(thread->context, 1);
}

[[noreturn]] void enter_next() {
    if (ready.empty()) enter(nullptr);
    Thread* next = ready.back();
    ready.pop_back();
    enter(next);
}

// Returns once something has put this thread in `ready`.
void suspend(const char* instruction, const void* object) {
    self->waits_in = instruction, self->waits_on = object;
    if (!__builtin_setjmp(self->context)) enter_next();
    if (reporting_deadlock) say_where(), enter(nullptr);
    self->waits_in = nullptr;
}

void release(Barrier& barrier) {
    for (Thread* thread : barrier.waiting) ready.push_back(thread);
    barrier.waiting.clear();
}

void wait_for_others(Barrier& barrier, const char* instruction) {
    barrier.waiting.push_back(self);
    suspend(instruction, &barrier);
}

bool is_last(const Barrier& barrier) { return int(barrier.waiting.size()) + 1 == barrier.expected; }

void meet(Barrier& barrier, const char* instruction) {
    is_last(barrier) ? release(barrier) : wait_for_others(barrier, instruction);
}

// Every lane brings its operands, and the last to come runs the instruction for all.
template <class Operands, class Run> void warp_wide(const char* instruction, Operands& mine, Run run) {
    Warp& warp = *self->warp;
    if (!warp.collective.waiting.empty() && warp.instruction != instruction)
        FAIL("a warp has diverged: some lanes are in %s and some in %s", warp.instruction, instruction);
    warp.instruction = instruction, warp.operands[self->index % 32] = &mine;
    if (is_last(warp.collective)) run(reinterpret_cast<Operands**>(warp.operands));
    meet(warp.collective, instruction);
}

void check_block_exit(Block& block);

// A fiber's first frame never returns, so `start` can begin it afresh, even after a fault.
void fiber_main() {
    if (!__builtin_setjmp(self->start)) enter(nullptr);
    launch.entry(launch.params);
    for (Barrier* barrier : {&self->warp->sync, &self->block->sync, &cluster_barrier})
        if (--barrier->expected == int(barrier->waiting.size())) release(*barrier);
    if (!self->block->sync.expected) check_block_exit(*self->block);
    enter_next();
}

// Memory with inaccessible pages on both sides.
u8* guarded(long bytes, long guard) {
    u8* p = static_cast<u8*>(mmap(nullptr, bytes + 2 * guard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (p == MAP_FAILED || mprotect(p + guard, bytes, PROT_READ | PROT_WRITE)) FAIL("the simulator is out of memory");
    return p + guard;
}

void create_fibers(int count) {
    static int created;
    for (; created < count; ++created) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack.ss_sp = guarded(STACK_BYTES, GUARD_BYTES);
        context.uc_stack.ss_size = STACK_BYTES - created % 64 * 576;  // so that the stacks use different cache sets
        context.uc_link = nullptr;
        makecontext(&context, fiber_main, 0);
        self = &threads[created];
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

void setmaxnreg(int registers) {
    if (registers % 8 || registers < 24 || registers > 256) FAIL("setmaxnreg cannot give %d registers", registers);
    meet(self->block->warpgroups[self->index / 128], "setmaxnreg");
}

}  // namespace host

using namespace host;

Index threadIdx, blockIdx, blockDim, gridDim;

void sync_warp() { meet(self->warp->sync, "sync_warp"); }
void sync_block() { meet(self->block->sync, "sync_block"); }
void sync_cluster() { meet(cluster_barrier, "sync_cluster"); }
void griddep_wait() { self->may_use_global = true; }
void griddep_inputs_are_final() { self->may_load = true; }

void sync_named(int id, int count) {
    if (id < 1 || id > 15 || count % 32) FAIL("sync_named(%d, %d) needs an id of 1 to 15 and whole warps", id, count);
    Barrier& barrier = self->block->named[id];
    if (!barrier.waiting.empty() && barrier.expected != count)
        FAIL("barrier %d is used for %d and for %d threads at once", id, barrier.expected, count);
    barrier.expected = count;
    meet(barrier, "sync_named");
}

u32 shuffle(u32 value, int lane) {
    struct Operands { u32 value, lane, result; } mine{value, u32(lane) % 32};
    warp_wide("shuffle", mine, [](Operands** lanes) {
        for (int i = 0; i < 32; ++i) lanes[i]->result = lanes[lanes[i]->lane]->value;
    });
    return mine.result;
}

u32 shuffle_xor(u32 value, int mask) { return shuffle(value, self->index ^ mask); }

u32 ballot(bool vote) {
    u32 mine = vote;
    warp_wide("ballot", mine, [](u32** lanes) {
        u32 votes = 0;
        for (int i = 0; i < 32; ++i) votes |= *lanes[i] << i;
        for (int i = 0; i < 32; ++i) *lanes[i] = votes;
    });
    return mine;
}

u32 warp_sum(u32 value) {
    warp_wide("warp_sum", value, [](u32** lanes) {
        u32 sum = 0;
        for (int i = 0; i < 32; ++i) sum += *lanes[i];
        for (int i = 0; i < 32; ++i) *lanes[i] = sum;
    });
    return value;
}

u32 warp_max(u32 value) {
    warp_wide("warp_max", value, [](u32** lanes) {
        u32 largest = 0;
        for (int i = 0; i < 32; ++i) largest = std::max(largest, *lanes[i]);
        for (int i = 0; i < 32; ++i) *lanes[i] = largest;
    });
    return value;
}

// PTX does not say which lane, so no kernel may count on lane 0.
bool elect() { return ballot(true) && threadIdx.x % 32 == 19; }
