// RMS normalization of a row by a whole block. A thread takes four channels.
#pragma once

#include "rows.cuh"

#include "args/rows.h"

// Loops that shuffle run over this many channels, so that warps stay whole.
DEVICE int padded(int width) { return ceil_div(width, 4 * WARP) * 4 * WARP; }

DEVICE float4 gain_at(const NormArgs& a, int c) { return a.weight && c < a.out.width ? load4(a.weight + c) : splat(1.0f); }

// What a row is multiplied by, given each thread's sums of squares.
DEVICE float4 norm_scale(const NormArgs& a, float4 squares) {
    return splat(rsqrtf(block_sum(squares.x + squares.y + squares.z + squares.w) / a.out.width + a.eps));
}

// `first` is this thread's first four channels, which the caller already has.
DEVICE void normalize_row(const NormArgs& a, size_t row, float4 first) {
    const int width = a.out.width, start = 4 * threadIdx.x, stride = 4 * blockDim.x;
    const float* x = a.x + row * width;
    const float4 first_gain = gain_at(a, start);
    float4 squares = times(first, first);
#pragma unroll 1
    for (int c = start + stride; c < width; c += stride) squares = fma4(load4(x + c), load4(x + c), squares);
    const float4 scale = norm_scale(a, squares);
    store_channels(a.out, row, start, times(times(first, scale), first_gain));
#pragma unroll 1
    for (int c = start + stride; c < padded(width); c += stride) {
        store_channels(a.out, row, c, c < width ? times(times(load4(x + c), scale), gain_at(a, c)) : splat(0.0f));
    }
}

DEVICE void prefetch_gain(const NormArgs& a) {
#pragma unroll 1
    for (int c = 32 * threadIdx.x; a.weight && c < a.out.width; c += 32 * blockDim.x) prefetch(a.weight + c);
}
