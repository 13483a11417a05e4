// The simulator's library: runs a launch, and turns every way in which it can go wrong into a message.
#include <dlfcn.h>
#include <execinfo.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <vector>

#define HOST_SM12X true
#include "ptx.h"
#include "threads.h"
#include "memory.h"
#include "fragments.h"

namespace host {
namespace {

void reset(Barrier& barrier, int expected) { barrier.expected = expected, barrier.waiting.clear(); }

void start_block(int rank, int index) {
    // Shared memory ends as near to an inaccessible page as its alignment allows; check_block_exit() covers the gap.
    static u8* arenas[MAX_CLUSTER];
    if (!arenas[rank]) arenas[rank] = guarded(MAX_SHARED_BYTES, 1 << 24);
    const int bytes = (launch.smem_bytes + 1023) & ~1023;
    Block& block = blocks[rank];
    block.index = index, block.shared = arenas[rank] + MAX_SHARED_BYTES - bytes;
    memset(block.shared, POISON, bytes);
    block.touches.assign(bytes / 16, {});
    block.on_mbarriers.clear();
    reset(block.sync, launch.threads);
    for (Barrier& barrier : block.named) reset(barrier, 0);
    for (Barrier& barrier : block.warpgroups) reset(barrier, 128);
    for (Warp& warp : block.warps) reset(warp.sync, 32), reset(warp.collective, 32);
    // Thread 0 usually sets things up, so it starts last.
    for (int i = 0; i < launch.threads; ++i) {
        Thread& thread = threads[rank * launch.threads + i];
        memcpy(thread.context, thread.start, sizeof thread.start);
        thread.block = &block, thread.warp = &block.warps[i / 32], thread.index = i;
        thread.may_use_global = thread.may_load = false, thread.waits_in = nullptr;
        thread.copies.clear(), thread.group_ends.clear();
        ready.push_back(&thread);
    }
}

void visit(Thread* thread) {
    if (!_setjmp(scheduler)) thread ? enter(thread) : enter_next();
}

[[noreturn]] void report_deadlock() {
    SAY("deadlock");
    reporting_deadlock = true;
    Thread* const end = threads + launch.cluster * launch.threads;
    for (Thread *first = threads, *next; first < end; first = next) {
        next = std::find_if(first, end, [&](const Thread& t) {
            return t.block != first->block || t.waits_in != first->waits_in || t.waits_on != first->waits_on;
        });
        if (!first->waits_in) continue;
        SAY("\nblock %d, threads %d to %d wait in %s",
            first->block->index, first->index, next[-1].index, first->waits_in);
        if (!strcmp(first->waits_in, "mbarrier_wait")) {
            const auto* state = static_cast<const MbarrierState*>(first->waits_on);
            SAY(" at shared offset %td, whose phase of parity %u lacks %u arrivals and %d bytes",
                static_cast<const u8*>(first->waits_on) - first->block->shared,
                state->parity, state->pending, state->bytes);
        }
        visit(first);
    }
    fail();
}

void run_grid() {
    create_fibers(launch.cluster * launch.threads);
    gridDim.x = launch.grid, blockDim.x = launch.threads;
    // Backwards, so that a block that writes past its own part spoils a finished one.
    for (int first = launch.grid - launch.cluster; first >= 0; first -= launch.cluster) {
        reset(cluster_barrier, launch.cluster * launch.threads);
        for (int rank = 0; rank < launch.cluster; ++rank) start_block(rank, first + rank);
        do visit(nullptr);
        while (finish_a_copy());
        if (cluster_barrier.expected) report_deadlock();
    }
}

void on_signal(int number, siginfo_t* info, void*) {
    if (number == SIGVTALRM) FAIL("still running after %d s of processor time", launch.seconds);
    const long offset = self ? static_cast<u8*>(info->si_addr) - self->block->shared : 0;
    if (number == SIGSEGV && self && labs(offset) < 1 << 24)
        FAIL("out-of-bounds access at offset %ld of %d shared bytes", offset, launch.smem_bytes);
    FAIL("%s at %p", strsignal(number), info->si_addr);
}

// While this lives, crashes and endless loops end in fail().
class SignalTraps {
    static constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGVTALRM};
    struct sigaction old_actions[std::size(SIGNALS)];
    stack_t old_stack;
    timer_t timer;

public:
    SignalTraps() {
        static char memory[1 << 18];
        const stack_t stack{memory, 0, sizeof memory};
        sigaltstack(&stack, &old_stack);
        struct sigaction action{};
        action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
        for (size_t i = 0; i < std::size(SIGNALS); ++i) sigaction(SIGNALS[i], &action, &old_actions[i]);
        sigevent event{};
        event.sigev_notify = SIGEV_THREAD_ID, event.sigev_signo = SIGVTALRM, event._sigev_un._tid = gettid();
        timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer);
        const itimerspec limit{{}, {launch.seconds, 0}};
        timer_settime(timer, 0, &limit, nullptr);
    }

    ~SignalTraps() {
        timer_delete(timer);
        for (size_t i = 0; i < std::size(SIGNALS); ++i) sigaction(SIGNALS[i], &old_actions[i], nullptr);
        sigaltstack(&old_stack, nullptr);
    }
};

}  // namespace
}  // namespace host

// Kernels are compiled with the undefined-behaviour sanitiser, whose checks call these.
#define ON_CHECK(name, ...) \
    extern "C" __global__ void __ubsan_handle_##name(void*, long value) { FAIL(__VA_ARGS__); }
ON_CHECK(out_of_bounds, "out-of-bounds array index %d", int(value))
ON_CHECK(type_mismatch_v1, "misaligned access at %#lx", value)
ON_CHECK(add_overflow, "signed overflow in an addition")
ON_CHECK(sub_overflow, "signed overflow in a subtraction")
ON_CHECK(mul_overflow, "signed overflow in a multiplication")
ON_CHECK(negate_overflow, "signed overflow in a negation")
ON_CHECK(divrem_overflow, "division by zero, or one that overflows")
ON_CHECK(shift_out_of_bounds, "a shift by a negative count or by the whole width")

// Returns what went wrong, or an empty text.
extern "C" __global__ const char* host_launch(const Launch* what) {
    launch = *what;
    report[0] = 0, reporting_deadlock = false, self = nullptr;
    ready.clear(), loads.clear(), stores.clear(), on_stores.clear();
    const SignalTraps traps;
    if (!_setjmp(failure)) run_grid();
    return report;
}
