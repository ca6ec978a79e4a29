#include "core/fibers.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstring>

#include "core/shared_memory.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;
unsigned standin_lane;

// Saves the callee-saved registers and the stack pointer, and resumes another stack.
extern "C" __attribute__((visibility("hidden"))) void standin_switch(void** save, void* resume);
asm(R"(
    .pushsection .text
    .type standin_switch, @function
standin_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace standin {
namespace {

constexpr unsigned most_threads = 1024;
constexpr size_t stack_size = 256 << 10;

struct Thread {
    void* stack_pointer;  // Null unless it is suspended.
    unsigned long long given, received;
    unsigned mask, source;
    uint3 index;
};

// Sets of lanes.
struct Warp {
    unsigned ready, exchanging, alive;
};

Thread threads[most_threads];
Warp warps[most_threads / 32];
char* free_stacks[most_threads];
unsigned free_stack_count;

const Launch* launch;
unsigned thread_count, warp_count;
uint64_t blocks_begun, block_count;
bool backwards, block_has_waited;
unsigned warp_index, at_barrier_count;
int barrier_line;
Thread* running;
void *host_stack_pointer, *abandoned;
Failure& kernel_fault = *new Failure{};
__attribute__((tls_model("initial-exec"))) thread_local bool inside_kernel;

void reset_stacks() {
    static char* stacks = [] {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
        void* mapped = mmap(nullptr, most_threads * stack_size, PROT_READ | PROT_WRITE, flags, -1, 0);
        REQUIRE(mapped != MAP_FAILED, LaunchFailed, "the host has no room for the threads' stacks");
        for (unsigned i = 0; i < most_threads; i++)
            mprotect(static_cast<char*>(mapped) + i * stack_size, 4096, PROT_NONE);
        return static_cast<char*>(mapped);
    }();
    // The tops are staggered, or they would all fall into the same sets of the cache.
    for (unsigned i = 0; i < most_threads; i++) free_stacks[i] = stacks + (i + 1) * stack_size - i % 128 * 320;
    free_stack_count = most_threads;
}

// Odd blocks run their threads in the opposite order, so that a race is lost either way round.
bool begin_block() {
    if (blocks_begun && shared_memory_is_overrun()) stop_kernel(IllegalAddress, "a write past the block's shared memory");
    if (blocks_begun == block_count) return false;
    reset_shared_memory(launch->shared_bytes);
    uint64_t block = launch->backwards ? block_count - 1 - blocks_begun : blocks_begun;
    backwards = (block & 1) != launch->backwards;
    uint64_t row = block / gridDim.x;
    blockIdx = {unsigned(block % gridDim.x), unsigned(row % gridDim.y), unsigned(row / gridDim.y)};
    const Module& module = *launch->module;
    if (block_has_waited || blocks_begun < 2)
        memset(module.shared_begin, 0xff, module.shared_end - module.shared_begin);
    blocks_begun++;
    block_has_waited = false;
    for (unsigned i = 0; i < warp_count; i++) {
        unsigned lanes = thread_count - 32 * i >= 32 ? ~0u : (1u << thread_count % 32) - 1;
        warps[i] = {lanes, 0, lanes};
    }
    return true;
}

// Completes each shuffle at which all the living lanes of its mask have arrived.
void complete_exchanges(Warp& warp, Thread* lanes) {
    for (unsigned left = warp.exchanging; left;) {
        unsigned mask = lanes[__builtin_ctz(left)].mask, group = 0;
        for (unsigned rest = left; rest; rest &= rest - 1)
            if (lanes[__builtin_ctz(rest)].mask == mask) group |= rest & -rest;
        left &= ~group;
        if (group != (mask & warp.alive)) continue;
        for (unsigned rest = group; rest; rest &= rest - 1) {
            Thread& lane = lanes[__builtin_ctz(rest)];
            lane.received = group >> lane.source & 1 ? lanes[lane.source].given : ~0ull;
        }
        warp.exchanging &= ~group;
        warp.ready |= group;
    }
    if (!warp.ready)
        stop_kernel(IllegalInstruction, "a divergent shuffle: the lanes that arrive are not those of its mask");
}

void release_barrier() {
    if (at_barrier_count != thread_count)
        stop_kernel(IllegalInstruction, format("a divergent barrier: only %u of %u threads reach line %d",
                                               at_barrier_count, thread_count, barrier_line));
    at_barrier_count = 0;
    for (unsigned i = 0; i < warp_count; i++) warps[i].ready = warps[i].alive;
}

// Stays with a warp for as long as it can run. False once the grid is done.
__attribute__((noinline)) bool find_ready_warp() {
    while (!warps[warp_index].ready) {
        if (warps[warp_index].exchanging) {
            complete_exchanges(warps[warp_index], &threads[32 * warp_index]);
        } else if (warp_index != (backwards ? 0 : warp_count - 1)) {
            warp_index += backwards ? -1 : 1;
        } else {
            if (at_barrier_count) release_barrier();
            else if (!begin_block()) return false;
            warp_index = backwards ? warp_count - 1 : 0;
        }
    }
    return true;
}

inline bool choose_thread() {
    if (!warps[warp_index].ready && !find_ready_warp()) return false;
    unsigned& ready = warps[warp_index].ready;
    unsigned lane = backwards ? 31 - __builtin_clz(ready) : __builtin_ctz(ready);
    ready &= ~(1u << lane);
    running = &threads[32 * warp_index + lane];
    threadIdx = running->index;
    standin_lane = lane;
    return true;
}

// A stack runs thread after thread until one of them waits, so a kernel with no barrier needs one.
[[noreturn]] void run_threads() {
    char* stack = free_stacks[--free_stack_count];
    auto run_thread = launch->kernel->run_thread;
    void* const* arguments = launch->arguments;
    bool more;
    do {
        run_thread(arguments);
        running->stack_pointer = nullptr;
        warps[warp_index].alive &= ~(1u << standin_lane);
        more = choose_thread();
    } while (more && !running->stack_pointer);
    free_stacks[free_stack_count++] = stack;
    standin_switch(&abandoned, more ? running->stack_pointer : host_stack_pointer);
    __builtin_unreachable();
}

// A frame from which `standin_switch` enters `run_threads`, aligned as after a call.
void* fresh_stack() {
    void** top = reinterpret_cast<void**>(free_stacks[free_stack_count - 1]);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(run_threads);
    return top - 8;
}

inline void suspend() {
    Thread* self = running;
    block_has_waited = true;
    choose_thread();
    if (running != self)
        standin_switch(&self->stack_pointer, running->stack_pointer ? running->stack_pointer : fresh_stack());
}

}  // namespace

void run_grid(const Launch& next) {
    if (free_stack_count != most_threads) reset_stacks();
    launch = &next;
    gridDim = next.grid;
    blockDim = next.block;
    block_count = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
    thread_count = 0;
    for (unsigned z = 0; z < blockDim.z; z++)
        for (unsigned y = 0; y < blockDim.y; y++)
            for (unsigned x = 0; x < blockDim.x; x++) threads[thread_count++] = {nullptr, 0, 0, 0, 0, {x, y, z}};
    warp_count = (thread_count + 31) / 32;
    blocks_begun = at_barrier_count = 0;
    kernel_fault.code = Success;
    begin_block();
    warp_index = backwards ? warp_count - 1 : 0;
    choose_thread();
    inside_kernel = true;
    standin_switch(&host_stack_pointer, fresh_stack());
    inside_kernel = false;
    if (kernel_fault.code) throw kernel_fault;
}

bool in_kernel() { return inside_kernel; }

unsigned waiting_lanes() { return warps[warp_index].exchanging; }

void stop_kernel(Code code, const std::string& what) {
    inside_kernel = false;
    kernel_fault = {code, what + format(" (block %u,%u,%u, thread %u,%u,%u)", blockIdx.x, blockIdx.y, blockIdx.z,
                                        threadIdx.x, threadIdx.y, threadIdx.z)};
    standin_switch(&abandoned, host_stack_pointer);
    __builtin_unreachable();
}

extern "C" void standin_barrier(int line) {
    if (at_barrier_count++ && line != barrier_line)
        stop_kernel(IllegalInstruction, format("a divergent barrier: threads wait at lines %d and %d", barrier_line, line));
    barrier_line = line;
    suspend();
}

extern "C" unsigned long long standin_exchange(unsigned mask, unsigned long long value, unsigned source) {
    Thread& self = *running;
    self.given = value;
    self.mask = mask;
    self.source = source;
    warps[warp_index].exchanging |= 1u << standin_lane;
    suspend();
    return self.received;
}

}  // namespace standin
