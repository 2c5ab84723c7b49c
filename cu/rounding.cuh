// Rounds heads to tiny floats, with the same bits as `src/backend/cpu/rounding.rs`.
#pragma once

#include "device.cuh"

#include "args/attention.h"

// The largest power of two within the magnitude of the f32 with these bits.
DEVICE float power_below(uint32_t bits) { return __uint_as_float(bits & 0x7f800000); }

// Exact for a power of two, and far quicker than a division.
DEVICE float inverse_power(float power) { return __uint_as_float(0x7f000000 - __float_as_uint(power)); }

DEVICE void hadamard(float* head, int channels, int lane) {
    for (int distance = 1; distance < channels; distance *= 2) {
        for (int pair = lane; pair < channels / 2; pair += WARP) {
            const int front = 2 * pair - (pair & (distance - 1));
            const float a = head[front], b = head[front + distance];
            head[front] = a + b;
            head[front + distance] = a - b;
        }
        __syncwarp();
    }
    const float factor = 1.0f / sqrtf(channels);
    for (int c = lane; c < channels; c += WARP) head[c] *= factor;
}

// A whole warp calls this on a head in shared memory. Channel c is left by lane `c % WARP`.
DEVICE void round_head(float* head, const HeadRounding& r, int lane) {
    if (r.hadamard) hadamard(head, r.channels, lane);
    for (int first = 0; first < r.channels; first += r.block) {
        const int end = min(first + r.block, r.channels);
        float peak = r.least_peak;
        for (int c = first + lane; c < end; c += WARP) peak = fmaxf(peak, fabsf(head[c]));
        const float scale = power_below(__float_as_uint(lanes_max(peak) / r.largest) + 0x7fffff);
        for (int c = first + lane; c < end; c += WARP) {
            const float scaled = head[c] * inverse_power(scale);
            const float step = fmaxf(power_below(__float_as_uint(scaled)), r.least_normal) * r.epsilon;
            head[c] = rintf(scaled * inverse_power(step)) * step * scale;
        }
    }
}
