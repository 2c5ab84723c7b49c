// Runs a block's threads as fibers. A thread runs until it must wait for others, and a warp runs
// for as long as it can, so that a missing barrier gives a wrong answer every time.

#include "block.h"

#include <link.h>
#include <sched.h>
#include <string.h>
#include <time.h>

#include <vector>

uint3 threadIdx, blockIdx, blockDim, gridDim;

// Saves the registers that a callee must keep, and continues on another stack.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** save, void* load);
asm(R"(
    .pushsection .text
switch_stack:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    ret
    .popsection
)");

extern "C" void* __tls_get_addr(const size_t (*module_and_offset)[2]);

namespace emulator {

int lane;
uint8_t* dynamic_shared;

namespace {

constexpr int MAX_THREADS = 1024;
constexpr int SAVED_REGISTERS = 6;
constexpr size_t STACK_BYTES = 256 << 10;
constexpr size_t MARGIN_BYTES = 1024;  // Of garbage before dynamic shared memory.

struct Copy {
    void* to;
    uint8_t bytes[16];
    int batch;
};

struct Thread {
    void* stack;
    uint3 index;
    int batches;
    uint8_t* stack_top;
    std::vector<Copy> copies;
};

// The masks have a bit for each lane.
struct Warp {
    uint32_t all, ready, meeting, exited;
    WarpOp compute;
    const char* file;
    int line;
    void* operands[LANES];
};

struct Barrier {
    int arrived, votes, last_votes;
    const char* file;
    int line;
};

struct Range {
    uint8_t* start;
    size_t bytes;
    bool holds(const void* address, size_t length) const {
        const size_t offset = static_cast<const uint8_t*>(address) - start;
        return offset <= bytes && length <= bytes - offset;
    }
};

// Threads are kept in the order in which they run: `current ^ lane_flip` has a thread's own lane.
const bool reversed = setting("REVERSE", 0);
const int lane_flip = reversed ? LANES - 1 : 0;
Thread* const threads = new Thread[MAX_THREADS]();
Warp warps[MAX_THREADS / LANES];
Barrier barrier;
int current, warp_count, live_threads;
void* host_stack;
Range static_shared, launch_shared;
thread_local const Kernel* kernel;
const void* kernel_args;

Warp& this_warp() { return warps[current / LANES]; }
uint32_t this_bit() { return 1u << current % LANES; }

void resume(int next, void** save) {
    current = next;
    lane = next % LANES ^ lane_flip;
    threadIdx = threads[next].index;
    switch_stack(save, threads[next].stack);
}

void switch_to(int next) {
    if (next != current) resume(next, &threads[current].stack);
}

// The first ready thread of the first warp from `start` on that has one, or -1.
int first_ready(int start) {
    for (int step = 0; step < warp_count; step++) {
        const int warp = start + step - (start + step >= warp_count ? warp_count : 0);
        if (warps[warp].ready) return warp * LANES + __builtin_ctz(warps[warp].ready);
    }
    return -1;
}

[[noreturn]] void deadlock() {
    for (int w = 0; w < warp_count; w++) {
        const Warp& warp = warps[w];
        if (!warp.meeting) continue;
        current = w * LANES + __builtin_ctz(warp.meeting);
        threadIdx = threads[current].index;
        fault("%s:%d: waits for its warp, but some lanes %s", warp.file, warp.line,
              warp.exited ? "have exited" : "are at a block barrier");
    }
    fault("%s:%d: a block barrier is never passed", barrier.file, barrier.line);
}

void wait_for_others() {
    const int next = first_ready(current / LANES);
    if (next < 0) deadlock();
    switch_to(next);
}

// Whole warps may have exited, as on every card.
void open_barrier_if_full() {
    if (barrier.arrived < live_threads) return;
    for (int w = 0; w < warp_count; w++) {
        Warp& warp = warps[w];
        if (warp.exited && warp.exited != warp.all)
            fault("%s:%d: part of a warp exited before this barrier", barrier.file, barrier.line);
        warp.ready = warp.all & ~warp.exited;
    }
    barrier.last_votes = barrier.votes;
    barrier.arrived = barrier.votes = 0;
    switch_to(first_ready(0));
}

[[noreturn]] void thread_main() {
    kernel->run(kernel_args);
    this_warp().ready &= ~this_bit();
    this_warp().exited |= this_bit();
    if (--live_threads == 0) switch_stack(&threads[current].stack, host_stack);
    open_barrier_if_full();
    wait_for_others();
    __builtin_unreachable();
}

void start_thread(int place) {
    Thread& thread = threads[place];
    // Staggered, so that the stacks' tops do not share a cache set.
    if (!thread.stack_top) thread.stack_top = map_guarded(STACK_BYTES) - place % 64 * 320;
    void** frame = reinterpret_cast<void**>(thread.stack_top) - 2;
    frame[0] = reinterpret_cast<void*>(thread_main);
    thread.stack = frame - SAVED_REGISTERS;
    thread.batches = 0;
    thread.copies.clear();
}

void arrange_threads() {
    const unsigned count = blockDim.x * blockDim.y * blockDim.z;
    warp_count = round_up(count, LANES) / LANES;
    for (int w = 0; w < warp_count; w++) warps[w].all = 0;
    for (unsigned i = 0; i < count; i++) {
        const int place = reversed ? warp_count * LANES - 1 - i : i;
        threads[place].index = {i % blockDim.x, i / blockDim.x % blockDim.y,
                                i / blockDim.x / blockDim.y};
        warps[place / LANES].all |= 1u << place % LANES;
    }
}

void run_block() {
    live_threads = 0;
    for (int w = 0; w < warp_count; w++) {
        Warp& warp = warps[w];
        warp.ready = warp.all;
        warp.meeting = warp.exited = 0;
        for (uint32_t left = warp.all; left; left &= left - 1, live_threads++)
            start_thread(w * LANES + __builtin_ctz(left));
    }
    fill_garbage(dynamic_shared, launch_shared.bytes);
    resume(first_ready(0), &host_stack);
}

// The thread-local segment of the running kernel's module holds its `__shared__` variables.
int find_static_shared(dl_phdr_info* module, size_t, void*) {
    bool has_kernel = false;
    size_t bytes = 0;
    for (const auto* part = module->dlpi_phdr; part < module->dlpi_phdr + module->dlpi_phnum;
         part++) {
        const Range range = {reinterpret_cast<uint8_t*>(module->dlpi_addr + part->p_vaddr),
                             part->p_memsz};
        if (part->p_type == PT_LOAD) has_kernel |= range.holds(kernel, sizeof *kernel);
        if (part->p_type == PT_TLS) bytes = part->p_memsz;
    }
    if (!has_kernel) return 0;
    const size_t first[2] = {module->dlpi_tls_modid, 0};
    static_shared = {bytes ? static_cast<uint8_t*>(__tls_get_addr(&first)) : nullptr, bytes};
    return 1;
}

}  // namespace

void run_grid(const Launch& launch, const void* args) {
    static uint8_t* const shared_end = map_guarded(MARGIN_BYTES + MAX_SHARED_BYTES);
    kernel = launch.kernel;
    kernel_args = args;
    gridDim = launch.grid;
    blockDim = launch.block;
    const size_t padded_bytes = round_up(launch.shared_bytes, 16);
    dynamic_shared = shared_end - padded_bytes;
    launch_shared = {dynamic_shared, launch.shared_bytes};
    fill_garbage(dynamic_shared - MARGIN_BYTES, MARGIN_BYTES + padded_bytes);
    dl_iterate_phdr(find_static_shared, nullptr);
    fill_garbage(static_shared.start, static_shared.bytes);
    arrange_threads();

    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
                run_block();
                if (!is_garbage(dynamic_shared - MARGIN_BYTES, MARGIN_BYTES) ||
                    !is_garbage(dynamic_shared + launch.shared_bytes,
                                padded_bytes - launch.shared_bytes))
                    fault("the block wrote outside its dynamic shared memory");
            }
    kernel = nullptr;
}

const Kernel* running_kernel() { return kernel; }

bool is_shared(const void* address, size_t bytes) {
    return launch_shared.holds(address, bytes) || static_shared.holds(address, bytes);
}

void meet_warp(WarpOp compute, void* operand, Site site) {
    Warp& warp = this_warp();
    if (!warp.meeting) {
        warp.compute = compute;
        warp.file = site.file;
        warp.line = site.line;
    } else if (warp.compute != compute || warp.line != site.line) {
        fault("%s:%d: the warp diverged: other lanes wait at %s:%d", site.file, site.line,
              warp.file, warp.line);
    }
    warp.operands[lane] = operand;
    warp.meeting |= this_bit();
    warp.ready &= ~this_bit();
    if (warp.meeting == warp.all) {
        if (warp.all != ~0u) fault("%s:%d: the warp has fewer than 32 lanes", site.file, site.line);
        compute(warp.operands);
        warp.meeting = 0;
        warp.ready = warp.all;
    }
    wait_for_others();
}

int sync_block(bool vote, Site site) {
    if (barrier.arrived++ && barrier.line != site.line)
        fault("%s:%d: the block diverged: other threads wait at %s:%d", site.file, site.line,
              barrier.file, barrier.line);
    barrier.file = site.file;
    barrier.line = site.line;
    barrier.votes += vote;
    this_warp().ready &= ~this_bit();
    if (barrier.arrived < live_threads)
        wait_for_others();
    else
        open_barrier_if_full();
    return barrier.last_votes;
}

// The destination holds garbage from the copy's start until the wait that covers it.
void copy_async(void* shared, const void* global, Site site) {
    Copy copy = {shared, {}, threads[current].batches};
    if ((uintptr_t(shared) | uintptr_t(global)) % sizeof copy.bytes)
        fault("%s:%d: misaligned copy from %p to %p", site.file, site.line, global, shared);
    if (!is_shared(shared, sizeof copy.bytes) || is_shared(global, sizeof copy.bytes))
        fault("%s:%d: a copy must go from global to shared memory", site.file, site.line);
    memcpy(copy.bytes, global, sizeof copy.bytes);
    fill_garbage(shared, sizeof copy.bytes);
    threads[current].copies.push_back(copy);
}

void commit_copies() { threads[current].batches++; }

void wait_for_copies(int pending_batches) {
    Thread& thread = threads[current];
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && copy->batch < thread.batches - pending_batches; copy++)
        memcpy(copy->to, copy->bytes, sizeof copy->bytes);
    thread.copies.erase(thread.copies.begin(), copy);
}

uint64_t nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1'000'000'000ull + now.tv_nsec;
}

// Gives a turn to every other thread of the block, and then to the host.
void pause_briefly() {
    const int warp = current / LANES;
    const uint32_t later = this_warp().ready & ~(2 * this_bit() - 1);
    const int next = later ? warp * LANES + __builtin_ctz(later) : first_ready(warp + 1);
    if (next <= current) sched_yield();
    switch_to(next);
}

}  // namespace emulator
