// Small kernels, right and wrong, with which ../test_emulator.py checks the emulator itself.

#include "device.cuh"

struct Probe {
    uint8_t* input;
    float* output;
    int count;
};

KERNEL(probe_sum, Probe, 256, 1) {
    const float* values = reinterpret_cast<const float*>(a.input);
    const float sum = block_sum(values[blockIdx.x * blockDim.x + threadIdx.x]);
    if (threadIdx.x == 0) a.output[blockIdx.x] = sum;
}

// Multiplies two row-major 16 x 16 matrices of halves, `count` times over.
KERNEL(probe_product, Probe, 32, 1) {
    const int lane = threadIdx.x;
    uint8_t* tiles = shared_memory();
    for (int at = 16 * lane; at < 1024; at += 512) copy_async(tiles + at, a.input + at);
    commit_copies();
    wait_for_copies<0>();
    __syncwarp();
    uint32_t left[4], right[4];
    float sums[2][4] = {};
    for (int i = 0; i < a.count; i++) {
        load_tiles(left, tiles + lane % 16 * 32 + lane / 16 * 16);
        load_tiles_transposed(right, tiles + 512 + lane % 16 * 32 + lane / 16 * 16);
        mma(sums[0], left, right[0], right[1]);
        mma(sums[1], left, right[2], right[3]);
    }
    for (int half = 0; half < 2; half++)
        for (int i = 0; i < 4; i++)
            a.output[(lane / 4 + i / 2 * 8) * 16 + half * 8 + lane % 4 * 2 + i % 2] = sums[half][i];
}

// Reads what nothing has written yet: static and dynamic shared memory, and a copy under way.
KERNEL(probe_unwritten, Probe, 1, 1) {
    __shared__ float fixed[8];
    float* dynamic = reinterpret_cast<float*>(shared_memory());
    a.output[0] = load_fresh(fixed + a.count);
    a.output[1] = dynamic[0];
    for (int batch = 0; batch < 2; batch++) {
        copy_async(dynamic + 4 * batch, a.input);
        commit_copies();
    }
    wait_for_copies<1>();
    a.output[2] = dynamic[4];
    a.output[3] = dynamic[0];
}

KERNEL(probe_race, Probe, 64, 1) { a.output[0] = threadIdx.x; }

// Says that it has started, and waits for the host's answer.
KERNEL(probe_mailbox, Probe, 64, 1) {
    if (threadIdx.x == 0) {
        a.output[0] = 1;
        while (load_fresh(a.output + 1) == 0) pause_briefly();
    }
    __syncthreads();
    if (threadIdx.x == 63) a.output[2] = a.output[1] + 1;
}

KERNEL(probe_overrun, Probe, 64, 1) { a.output[blockIdx.x * blockDim.x + threadIdx.x] = 0; }
KERNEL(probe_shared_overrun, Probe, 64, 1) { shared_memory()[threadIdx.x] = 0; }
KERNEL(probe_shift, Probe, 64, 1) { a.output[0] = a.count << threadIdx.x; }

KERNEL(probe_array_overrun, Probe, 64, 1) {
    __shared__ float values[63];
    values[threadIdx.x] = 0;
}

KERNEL(probe_misaligned, Probe, 64, 1) {
    const float4 four = *reinterpret_cast<const float4*>(a.input + 8);
    a.output[0] = four.x;
}

KERNEL(probe_exited_lane, Probe, 64, 1) {
    if (threadIdx.x != 40) lanes_sum(1);
}

KERNEL(probe_skipped_barrier, Probe, 64, 1) {
    if (threadIdx.x != 40) __syncthreads();
}

KERNEL(probe_split_barrier, Probe, 64, 1) {
    if (threadIdx.x < 32) __syncthreads();
    else __syncthreads();
}
