// Unquantized weights.
#pragma once

#include "rows.cuh"

struct Eight {
    float4 low, high;
};

DEVICE float low_half(uint32_t pair) { return half_to_float(uint16_t(pair)); }
DEVICE float high_half(uint32_t pair) { return half_to_float(uint16_t(pair >> 16)); }

template <bool ONCE, class T> DEVICE T load(const void* address) {
    return ONCE ? __ldcs(static_cast<const T*>(address)) : *static_cast<const T*>(address);
}

struct format_f32 {
    static constexpr int BYTES = 4;
    static DEVICE float one(const uint8_t* row, int i) { return reinterpret_cast<const float*>(row)[i]; }
    template <bool ONCE = false> static DEVICE Eight eight(const uint8_t* row, int first) {
        const float* values = reinterpret_cast<const float*>(row) + first;
        return {load<ONCE, float4>(values), load<ONCE, float4>(values + 4)};
    }
};

template <bool BRAIN> struct Format16 {
    static constexpr int BYTES = 2;
    static DEVICE float low(uint32_t pair) { return BRAIN ? __uint_as_float(pair << 16) : low_half(pair); }
    static DEVICE float high(uint32_t pair) { return BRAIN ? __uint_as_float(pair & 0xffff0000) : high_half(pair); }
    static DEVICE uint32_t as_halves(uint32_t pair) { return BRAIN ? pack_halves(low(pair), high(pair)) : pair; }

    static DEVICE float one(const uint8_t* row, int i) { return low(reinterpret_cast<const uint16_t*>(row)[i]); }
    template <bool ONCE = false> static DEVICE Eight eight(const uint8_t* row, int first) {
        const uint4 v = load<ONCE, uint4>(row + 2 * first);
        return {make_float4(low(v.x), high(v.x), low(v.y), high(v.y)),
                make_float4(low(v.z), high(v.z), low(v.w), high(v.w))};
    }
};

using format_f16 = Format16<false>;
using format_bf16 = Format16<true>;

DEVICE float dot(const Eight& a, const Eight& b, float sum) {
    const float4 parts = fma4(a.high, b.high, times(a.low, b.low));
    return sum + ((parts.x + parts.y) + (parts.z + parts.w));
}
