// Reading parts of values, and writing values of any width.
#pragma once

#include "rows.cuh"

#include "args/slice.h"

DEVICE const float* head_of(const Strided& x, size_t row, int head) {
    return x.start + row * x.row_stride + head * x.head_stride;
}

// Rows whose width is no multiple of four are unaligned, and have no form but floats.
DEVICE void store_any_width(const Rows& out, size_t row, int channel, float4 x) {
    if (out.width % 4 == 0) return store_channels(out, row, channel, x);
    const float values[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (channel + i < out.width) out.floats[row * out.width + channel + i] = values[i];
    }
}
