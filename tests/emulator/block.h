// The inside of a running kernel, for the parts of the fake driver that take part in it.
#pragma once

#include "threads.h"

namespace emulator {

constexpr int LANES = 32;
constexpr size_t MAX_SHARED_BYTES = 99 << 10;

struct Launch {
    const Kernel* kernel;
    uint3 grid, block;
    size_t shared_bytes;
};

// Runs every block, in index order, on the calling thread.
void run_grid(const Launch& launch, const void* args);

// Waits for the whole warp. The last lane to arrive calls `compute` with every lane's operand.
using WarpOp = void (*)(void* const (&operands)[LANES]);
void meet_warp(WarpOp compute, void* operand, Site site);

bool is_shared(const void* address, size_t bytes);

// The kernel that this host thread is running, if any.
const Kernel* running_kernel();

// Names the kernel, block and thread, and aborts.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char* format, ...);

// From now on, a crash of a kernel on this host thread is reported as a fault.
void catch_faults();

// PULSAR_EMULATOR_`name`, or `otherwise`.
double setting(const char* name, double otherwise);

// Such as 80 for compute capability 8.0: that of the card, and that of the code which it runs.
int capability();
int ptx_version();

// Zeroed memory that ends at a stretch of addresses that cannot be touched. Returns that end.
uint8_t* map_guarded(size_t bytes);

// Garbage is NaN as f32, f16 and bf16, and far out of range as an index.
void fill_garbage(void* memory, size_t bytes);
bool is_garbage(const void* memory, size_t bytes);

inline size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

}  // namespace emulator
