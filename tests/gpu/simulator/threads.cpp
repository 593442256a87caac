/* A block's threads are fibers. Each runs alone up to its next barrier, and so does each warp: the widest
 * skew that hardware allows. Blocks, warps and lanes ascend, or in the reversed order descend. */
#include <sanitizer/asan_interface.h>
#include <ucontext.h>
#include <utility>

#include "tests/gpu/simulator/sim.h"

using namespace sim;

enum { STACK_BYTES = 128 << 10, SHARED_MARGIN = 256 };

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(128) unsigned char shared_bytes[MAX_SHARED_BYTES + SHARED_MARGIN];

enum Stop { AT_WARP_BARRIER, AT_BLOCK_BARRIER, AT_END };

/* Why and where a thread stopped, and a digest of its warp-wide operations since it last did. */
struct State {
    Stop stop;
    int line;
    uintptr_t collectives;
};

struct Fiber {
    void *stack_pointer;
    const void *stack;
    size_t stack_bytes;
    State state;
    unsigned exchanges;
#ifndef __x86_64__
    ucontext_t context;
#endif
};

static Fiber fibers[MAX_BLOCK_THREADS], scheduler, *running;
static const std::function<void()> *thread_body;
static unsigned lane_flip; /* turns a lane's number into its place in the order, and back */

/* How far the running kernel has come. It is kept while one of its threads sleeps. */
static struct {
    size_t block;
    unsigned warp;
    State state; /* of the warps that have run since the block's last barrier */
    Fiber *sleeper;
} progress;

/* Each sleep counts as far longer than was asked, so that a timeout of a second is reached quickly. */
enum { SLEEP_NANOSECONDS = 1000000 };

static uint64_t clock_nanoseconds;
static bool made_system_fence;

static void fiber_main();

#ifdef __x86_64__
/* swapcontext makes a system call for the signal mask at every switch. */
extern "C" void sim_switch(void **save, void *load);
asm(".pushsection .text\n"
    "sim_switch: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n"
    ".popsection");

static void switch_stacks(Fiber *from, Fiber *to) {
    sim_switch(&from->stack_pointer, to->stack_pointer);
}

static void prepare(Fiber *fiber) {
    /* Staggered, or the tops of all stacks would compete for the same cache sets. */
    void **top = (void **)((char *)fiber->stack + fiber->stack_bytes - (fiber - fibers) % 32 * 128);
    top[-2] = (void *)fiber_main;
    fiber->stack_pointer = top - 8;
}
#else
static void switch_stacks(Fiber *from, Fiber *to) {
    swapcontext(&from->context, &to->context);
}

static void prepare(Fiber *fiber) {
    getcontext(&fiber->context);
    fiber->context.uc_stack.ss_sp = (void *)fiber->stack;
    fiber->context.uc_stack.ss_size = fiber->stack_bytes;
    makecontext(&fiber->context, fiber_main, 0);
}
#endif

static void transfer(Fiber *from, Fiber *to) {
#ifdef __SANITIZE_ADDRESS__
    void *fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, to->stack, to->stack_bytes);
    switch_stacks(from, to);
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#else
    switch_stacks(from, to);
#endif
}

static Fiber *give_turn(unsigned place_in_block) {
    threadIdx.x = place_in_block ^ lane_flip;
    running = &fibers[threadIdx.x];
    running->state.collectives = 0;
    return running;
}

/* Straight to the next lane: it stopped in the same calls, so the processor predicts its returns. */
static void stop_at(Stop stop, int line) {
    Fiber *stopped = running;
    unsigned next = (threadIdx.x ^ lane_flip) + 1;
    stopped->state.stop = stop;
    stopped->state.line = line;
    transfer(stopped, next % 32 == 0 ? &scheduler : give_turn(next));
}

static void fiber_main() {
#ifdef __SANITIZE_ADDRESS__
    if ((lane() ^ lane_flip) == 0)
        __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
    else
        __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
#endif
    for (;;) {
        (*thread_body)();
        check_copies_have_landed();
        stop_at(AT_END, 0);
    }
}

int sim::lane() {
    return threadIdx.x % 32;
}

void sim::block_barrier(int line) {
    stop_at(AT_BLOCK_BARRIER, line);
}

void sim::warp_barrier(int line) {
    stop_at(AT_WARP_BARRIER, line);
}

uint64_t sim::nanoseconds() {
    return clock_nanoseconds;
}

void sim::sleep() {
    clock_nanoseconds += SLEEP_NANOSECONDS;
    progress.sleeper = running;
    transfer(running, &scheduler);
}

bool sim::kernel_sleeps() {
    return progress.sleeper != nullptr;
}

void sim::note_system_fence() {
    made_system_fence = true;
}

bool sim::take_system_fence() {
    return std::exchange(made_system_fence, false);
}

/* Two sets alternate, since the first lane publishes again before the last has read. */
const uint32_t *sim::exchange(unsigned mask, uint32_t word, int line) {
    static uint32_t sets[2][32];
    if (mask != UINT32_MAX)
        fail("masks of part of a warp are not modelled");
    uint32_t *words = sets[running->exchanges++ % 2];
    words[lane()] = word;
    warp_barrier(line);
    return words;
}

void sim::note_collective(uintptr_t arguments) {
    running->state.collectives = running->state.collectives * 31 + arguments + 1;
}

static State run_warp(unsigned first) {
    for (;;) {
        Fiber *sleeper = std::exchange(progress.sleeper, nullptr);
        transfer(&scheduler, sleeper ? sleeper : give_turn(first));
        if (kernel_sleeps())
            return {};
        State state = fibers[first].state;
        for (unsigned i = 1; i < 32; i++) {
            const State &other = fibers[first + i].state;
            if (other.stop != state.stop || other.line != state.line ||
                other.collectives != state.collectives)
                fail("the lanes of a warp diverged at a barrier or a warp-wide operation");
        }
        if (state.stop != AT_WARP_BARRIER)
            return state;
    }
}

static void run_block(bool reversed) {
    unsigned warps = blockDim.x / 32;
    do {
        for (; progress.warp < warps; progress.warp++) {
            State next = run_warp(32 * (reversed ? warps - 1 - progress.warp : progress.warp));
            if (kernel_sleeps())
                return;
            if (progress.warp > 0 && (next.stop != progress.state.stop || next.line != progress.state.line))
                fail("the warps of a block stopped at different barriers");
            progress.state = next;
        }
        progress.warp = 0;
    } while (progress.state.stop != AT_END);
}

void sim::run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &thread) {
    thread_body = &thread;
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    if (!kernel_sleeps()) {
        threadIdx = dim3(0, 0, 0);
        progress.block = 0;
    }
    for (Fiber *fiber = fibers; fiber < fibers + blockDim.x; fiber++) {
        if (!fiber->stack) {
            fiber->stack = map_guarded(STACK_BYTES);
            fiber->stack_bytes = STACK_BYTES;
            prepare(fiber);
        }
    }
    unsigned char *margin = shared_bytes + config.dynamicSmemBytes;
    size_t unused = sizeof shared_bytes - config.dynamicSmemBytes;
    memset(margin, POISON, SHARED_MARGIN);
    ASAN_POISON_MEMORY_REGION(margin, unused);
    bool reversed = settings().reversed;
    lane_flip = reversed ? 31 : 0;
    for (size_t count = (size_t)gridDim.x * gridDim.y * gridDim.z; progress.block < count; progress.block++) {
        size_t block = reversed ? count - 1 - progress.block : progress.block;
        blockIdx = dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
        if (!kernel_sleeps())
            memset(shared_bytes, POISON, config.dynamicSmemBytes);
        run_block(reversed);
        if (kernel_sleeps())
            break;
    }
    ASAN_UNPOISON_MEMORY_REGION(margin, unused);
    for (size_t i = 0; i < SHARED_MARGIN; i++)
        if (margin[i] != POISON)
            fail("a kernel wrote past its shared memory");
}
