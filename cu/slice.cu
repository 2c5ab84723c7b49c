// Copies parts of values side by side.

#include "rows.cuh"
#include "slice.cuh"

// Grid: rows by runs of channels. A thread takes four channels, which may span parts.
KERNEL(concat, ConcatArgs, 256, 1) {
    if (!begin(a.control)) return;
    const size_t row = blockIdx.x;
    const int first = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    float x[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (first + i >= a.out.width) break;
        const int head = (first + i) / a.head_width;
        int channel = (first + i) % a.head_width;
#pragma unroll
        for (int part = 0; part < MAX_CONCAT_PARTS; part++) {
            if (channel >= 0 && channel < a.parts[part].width) x[i] = head_of(a.parts[part], row, head)[channel];
            channel -= a.parts[part].width;
        }
    }
    store_any_width(a.out, row, first, make_float4(x[0], x[1], x[2], x[3]));
}
