// Per-head norms and rotations, and appends to the caches.

#include "cache.cuh"

// The angle is reduced in whole turns, with the product's rounding error put back, so it is as
// exact at the millionth position as at the first.
DEVICE void rotate(float* head, const Transform& t, int position, int lane) {
    for (int i = lane; i < t.pairs; i += WARP) {
        const float p = position, high = t.turns[2 * i], turns = p * high;
        const float fraction = (turns - rintf(turns)) + fmaf(p, t.turns[2 * i + 1], fmaf(p, high, -turns));
        float sine, cosine;
        sincospif(2.0f * fraction, &sine, &cosine);
        float& x = head[t.first_channel + (t.neox ? i : 2 * i)];
        float& y = head[t.first_channel + (t.neox ? i + t.pairs : 2 * i + 1)];
        const float turned_x = x * cosine - y * sine, turned_y = x * sine + y * cosine;
        x = t.magnitude * turned_x;
        y = t.magnitude * turned_y;
    }
}

// Grid: rows by runs of heads, with a warp for each head.
KERNEL(transform_heads, HeadsArgs, HEADS_WARPS * WARP, 1) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int index = blockIdx.y * HEADS_WARPS + warp, item = 0;
    const bool idle = index >= a.total_heads;
    while (!idle && index >= a.items[item].heads) index -= a.items[item++].heads;
    const Transform t = a.items[item];
    if (t.weight && 32 * lane < t.width) prefetch(t.weight + 32 * lane);
    if (16 * lane < t.pairs) prefetch(t.turns + 32 * lane);
    if (!begin(a.control) || idle) return;

    const int position = *a.control.position + blockIdx.x;
    const size_t start = (size_t(blockIdx.x) * t.heads + index) * t.width;
    float* head = reinterpret_cast<float*>(shared_memory()) + warp * a.widest;
    float squares = 0.0f;
#pragma unroll 4
    for (int c = lane; c < t.width; c += WARP) {
        const float x = t.x[start + c];
        squares = fmaf(x, x, squares);
        head[c] = t.weight ? x * t.weight[c] : x;
    }
    const float scale = t.normalize ? rsqrtf(lanes_sum(squares) / t.width + t.eps) : 1.0f;
    __syncwarp();
    rotate(head, t, position, lane);
    __syncwarp();

    for (int c = lane; c - lane < t.width; c += WARP) {
        const float x = c < t.width ? head[c] * scale : 0.0f;
        if (!t.out) {
            store_cached(t.cache, cache_row(t.cache, position), index * t.width + c, x, c < t.width);
        } else if (c < t.width) {
            t.out[start + c] = x;
        }
    }
}
