// Sends the host what it needs to sample, in place of the whole vocabulary.

#include "device.cuh"

#include "args/logits.h"

// Grid: runs of segments by rows, with a warp for each segment.
KERNEL(best_of_segments, SegmentArgs, 512, 1) {
    __shared__ Candidate found[512 / WARP];
    if (!begin(a.control)) return;
    const int warps = blockDim.x / WARP, lane = threadIdx.x % WARP, segments = ceil_div(a.vocabulary, SEGMENT);
    const int start = (blockIdx.x * warps + threadIdx.x / WARP) * SEGMENT;
    const float* row = a.logits + size_t(blockIdx.y) * a.vocabulary;
    Candidate best{unsigned(start), __int_as_float(0xff800000)};
#pragma unroll
    for (int i = lane; i < SEGMENT; i += WARP) {
        if (start + i < a.vocabulary && row[start + i] > best.logit) best = {unsigned(start + i), row[start + i]};
    }
    for (int step = WARP / 2; step > 0; step /= 2) {
        const Candidate other{shuffle_xor(best.id, step), shuffle_xor(best.logit, step)};
        if (other.logit > best.logit || (other.logit == best.logit && other.id < best.id)) best = other;
    }
    if (lane == 0) found[threadIdx.x / WARP] = best;
    __syncthreads();
    // One warp writes them all, as each write crosses the bus.
    const int segment = blockIdx.x * warps + threadIdx.x;
    if (threadIdx.x < warps && segment < segments) a.best[blockIdx.y * segments + segment] = found[threadIdx.x];
}

KERNEL(gather_segments, GatherArgs, SEGMENT, 1) {
    if (!begin(a.control)) return;
    const int id = a.segments[blockIdx.x] * SEGMENT + threadIdx.x;
    if (id < a.vocabulary) a.out[blockIdx.x * SEGMENT + threadIdx.x] = a.row[id];
}
