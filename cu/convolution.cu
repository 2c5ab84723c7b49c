// Short causal convolutions. Grid: rows by runs of channels.

#include "convolution.cuh"

KERNEL(convolve, ConvolveArgs, 256, 1) {
    const int c = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    const bool inside = c < a.out.width;
    release_next_kernel();
    const Row row = row_at(a.control, blockIdx.x);
    if (inside && row.position == row.span_start) prefetch_filter(a.filter, row, c);
    if (!await_inputs(a.control)) return;
    float4 y = splat(0.0f);
    if (inside) {
        const float4 one = splat(1.0f);
        y = fma4(filtered(a.filter, row, c), one, input_at(a.filter.input, row, 0, c));
        if (a.add) y = fma4(y, one, load4(a.add + size_t(row.index) * a.out.width + c));
        if (a.remembers) remember_input(a.filter.input, row, c);
    }
    store_channels(a.out, row.index, c, y);
}
