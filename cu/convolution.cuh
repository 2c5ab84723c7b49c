// Short causal convolutions. A thread takes four channels of one row of a step.
#pragma once

#include "history.cuh"

#include "args/convolution.h"

DEVICE float4 filtered(const Filter& f, const Row& row, int c) {
    const int n = f.length;
    const float* taps = f.taps + size_t(c) * n;
    const auto input = [&](int tap) { return input_at(f.input, row, n - 1 - tap, c); };
    // Every published model has four taps, which come in one load.
    if (n == 4) {
        const float4 x0 = input(0), x1 = input(1), x2 = input(2), x3 = input(3);
        const auto sum = [&](int i, float a, float b, float c, float d) {
            const float4 w = load4(taps + 4 * i);
            return fmaf(w.w, d, fmaf(w.z, c, fmaf(w.y, b, w.x * a)));
        };
        return make_float4(sum(0, x0.x, x1.x, x2.x, x3.x), sum(1, x0.y, x1.y, x2.y, x3.y),
                           sum(2, x0.z, x1.z, x2.z, x3.z), sum(3, x0.w, x1.w, x2.w, x3.w));
    }
    float4 sum = splat(0.0f);
    for (int t = 0; t < n; t++) sum = fma4(make_float4(taps[t], taps[n + t], taps[2 * n + t], taps[3 * n + t]), input(t), sum);
    return sum;
}

// What a span's first row will need besides its input.
DEVICE void prefetch_filter(const Filter& f, const Row& row, int c) {
    prefetch(f.taps + size_t(c) * f.length);
    for (int back = 1; back < f.length && back <= row.position; back++) prefetch(history_row(f.input, row, row.position - back) + c);
}
