// RMS normalization of a row by a whole block. A thread takes four channels.
#pragma once

#include "rows.cuh"

#include "args/rows.h"

// Loops that shuffle run over this many channels, so that warps stay whole.
DEVICE int padded(int width) { return ceil_div(width, 4 * WARP) * 4 * WARP; }

// `first` is this thread's first four channels, which the caller already has.
DEVICE void normalize_row(const NormArgs& a, size_t row, float4 first) {
    const int width = a.out.width, start = 4 * threadIdx.x, stride = 4 * blockDim.x;
    const float* x = a.x + row * width;
    const auto gain = [&](int c) { return a.weight && c < width ? load4(a.weight + c) : splat(1.0f); };
    const float4 first_gain = gain(start);
    float4 squares = times(first, first);
    for (int c = start + stride; c < width; c += stride) squares = fma4(load4(x + c), load4(x + c), squares);
    const float mean = block_sum(squares.x + squares.y + squares.z + squares.w) / width;
    const float4 scale = splat(rsqrtf(mean + a.eps));
    store_channels(a.out, row, start, times(times(first, scale), first_gain));
    for (int c = start + stride; c < padded(width); c += stride) {
        store_channels(a.out, row, c, c < width ? times(times(load4(x + c), scale), gain(c)) : splat(0.0f));
    }
}

DEVICE void prefetch_gain(const NormArgs& a) {
    for (int c = 32 * threadIdx.x; a.weight && c < a.out.width; c += 32 * blockDim.x) prefetch(a.weight + c);
}
