// What a kernel needs of the fake driver: its place in the grid, and what threads do together.
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

struct uint3 {
    unsigned x, y, z;
};
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Constructing one makes it known to `cuModuleGetFunction`.
struct Kernel {
    Kernel(const char* name, size_t args_bytes, unsigned max_threads, void (*run)(const void*));
    const char* name;
    size_t args_bytes;
    unsigned max_threads;
    void (*run)(const void* args);
};

// As a default argument, this is where the call was written.
struct Site {
    Site(const char* file = __builtin_FILE(), int line = __builtin_LINE())
        : file(file), line(line) {}
    const char* file;
    int line;
};

extern int lane;
extern uint8_t* dynamic_shared;

// Returns how many threads voted.
int sync_block(bool vote, Site site);
uint64_t shuffle(uint64_t value, int source_lane, Site site);
uint32_t votes(bool vote, Site site = {});
void load_tiles(uint32_t (&tiles)[4], const void* shared, Site site = {});
void load_tiles_transposed(uint32_t (&tiles)[4], const void* shared, Site site = {});
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site = {});
void mma(int (&sums)[4], const int (&a)[4], int b0, int b1, Site site = {});

void copy_async(void* shared, const void* global, Site site = {});
void commit_copies();
void wait_for_copies(int pending_batches);

uint64_t nanoseconds();
void pause_briefly();

}  // namespace emulator

#pragma GCC visibility pop
