// Tabulates each query's bias by distance, and sharpens the queries.

#include "device.cuh"

#include "args/distance.h"

// Grid: rows, runs of heads and runs of distances. A thread takes one distance of each head in the
// run, so that it loads the profiles once for all of them.
KERNEL(tabulate_distances, DistanceArgs, DISTANCE_THREADS, 1) {
    if (!begin(a.control)) return;
    const int heads = min(int(DISTANCE_HEADS), a.heads - int(blockIdx.y) * DISTANCE_HEADS);
    const size_t first_query = size_t(blockIdx.x) * a.heads + blockIdx.y * DISTANCE_HEADS;
    const float seen = a.control.rows[blockIdx.x].position + 1;
    const float factor = 1.0f + a.rate * logf(fmaxf(seen / a.floor, 1.0f));
    const int distance = blockIdx.z * blockDim.x + threadIdx.x;
    for (int c = distance; c < heads * a.head_width; c += gridDim.z * blockDim.x) {
        a.sharpened_q[first_query * a.head_width + c] = a.q[first_query * a.head_width + c] * factor;
    }
    if (distance >= a.extent) return;

    const float* mix = a.mix + first_query * a.profile_count;
    float sums[DISTANCE_HEADS] = {};
#pragma unroll 4
    for (int i = 0; i < a.profile_count; i++) {
        const float x = a.profiles[size_t(i) * a.extent + distance];
#pragma unroll
        for (int h = 0; h < DISTANCE_HEADS; h++) sums[h] = fmaf(x, mix[min(h, heads - 1) * a.profile_count + i], sums[h]);
    }
#pragma unroll
    for (int h = 0; h < DISTANCE_HEADS; h++) {
        if (h < heads) a.table[(first_query + h) * a.extent + distance] = sums[h] * factor;
    }
}
