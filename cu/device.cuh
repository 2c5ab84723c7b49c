// What every kernel file starts from.
#pragma once

#include <stddef.h>
#include <stdint.h>

// The few things that need PTX have host twins, so that kernels can be tested without a GPU.
#ifdef PULSAR_EMULATOR
#include "emulator.cuh"
#else
#include "ptx.cuh"
#endif

#include "args/common.h"

#define PASTE_EXPANDED(a, b) a##b
#define PASTE(a, b) PASTE_EXPANDED(a, b)

constexpr int WARP = 32;
constexpr float NO_SCORE = -1e30f;  // Finite, so that differences of two are never NaN.

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Sums over each aligned run of `lanes` lanes, widest step first. The CPU lane repeats this order.
DEVICE float lanes_sum(float x, int lanes = WARP) {
    for (int step = lanes / 2; step > 0; step /= 2) x += shuffle_xor(x, step);
    return x;
}

DEVICE float lanes_max(float x, int lanes = WARP) {
    for (int step = lanes / 2; step > 0; step /= 2) x = fmaxf(x, shuffle_xor(x, step));
    return x;
}

// Every thread of the block must call these, and all get the result.
template <bool MAX> DEVICE float block_reduce(float x) {
    __shared__ float partial[WARP];
    const int lane = threadIdx.x % WARP;
    x = MAX ? lanes_max(x) : lanes_sum(x);
    __syncthreads();
    if (lane == 0) partial[threadIdx.x / WARP] = x;
    __syncthreads();
    x = lane < blockDim.x / WARP ? partial[lane] : MAX ? NO_SCORE : 0.0f;
    return MAX ? lanes_max(x) : lanes_sum(x);
}
DEVICE float block_sum(float x) { return block_reduce<false>(x); }
DEVICE float block_max(float x) { return block_reduce<true>(x); }

DEVICE uint8_t* block_at(const Blocks& blocks, int id) { return blocks.first + id * blocks.stride; }

// A row of a launch, from which the other positions of its sequence are found.
struct Row : RowInfo {
    int index;

    DEVICE bool is_idle() const { return flags & ROW_IDLE; }

    // The row of the launch that has this position of the same span.
    DEVICE int index_of(int other_position) const { return index + other_position - position; }
};

DEVICE Row row_at(const Control& control, int index) {
    const int4 words = reinterpret_cast<const int4*>(control.rows)[index];
    return {{words.x, words.y, words.z, uint16_t(words.w), uint16_t(words.w >> 16)}, index};
}

DEVICE bool is_halted(const Control& control) { return control.halt && *control.halt; }

DEVICE void await_previous(const Control& control) {
    wait_for_previous_kernel();
    if (control.stamp && threadIdx.x + blockIdx.x + blockIdx.y + blockIdx.z == 0) *control.stamp = nanoseconds();
}

// A kernel may start before the one ahead of it ends, and until it calls this it may read only
// weights, rows and page tables. False means that the step was halted, and the kernel must write nothing.
DEVICE bool await_inputs(const Control& control) {
    await_previous(control);
    return !is_halted(control);
}

// The first call of a kernel that has nothing to do early.
DEVICE bool begin(const Control& control) {
    release_next_kernel();
    return await_inputs(control);
}
