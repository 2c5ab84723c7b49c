// Blocks of 256 weights whose groups have small integer scales. `s` is the group within its block.
#pragma once

#include "group.cuh"

// Group `s`'s two bits at the bottom of each byte, from 64 bytes in which four groups share each.
template <int ALIGN> DEVICE Words<8> two_bits(const uint8_t* at, uint32_t s) {
    return load_words<8, ALIGN>(at + 32 * (s / 4), 2 * (s % 4));
}

// The same for four bits, from 128 bytes in which two groups share each.
DEVICE Words<8> four_bits(const uint8_t* at, uint32_t s) {
    return load_words<8, 16>(at + 32 * (s / 2), 4 * (s % 2));
}

// The scale and minimum of q4_K and q5_K, worked out side by side in two bytes.
DEVICE void set_six_bit_scales(Group& w, const uint8_t* b, uint32_t s) {
    const auto head = load_words<4, 16>(b);
    const uint32_t column = 0x40 + 0x11 * (s % 4);
    const uint32_t early = permute(head[1], head[2], column);
    const uint32_t late = (permute(head[3], head[3] >> 4, column) & 0x0f0f) | (early >> 2 & 0x3030);
    const uint32_t both = s < 4 ? early & 0x3f3f : late;
    w.scale[0] = half_to_float(head[0]) * int(both & 0xff);
    w.min[0] = half_to_float(head[0] >> 16) * int(both >> 8);
}

struct format_q2_K : Layout<256, 84, HALVED, WITH_MINS> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const uint32_t s = group & 7;
        const auto q = two_bits<ALIGN>(b + 16, s);
        Group w;
#pragma unroll
        for (int i = 0; i < 8; i++) w.codes[i] = q[i] & EACH(3);
        const uint32_t fields = load_u16(b + 2 * s), d = load_words<1, ALIGN>(b + 80)[0];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            w.scale[half] = half_to_float(d) * int(fields >> 8 * half & 15);
            w.min[half] = half_to_float(d >> 16) * int(fields >> (8 * half + 4) & 15);
        }
        return w;
    }
};

struct format_q3_K : Layout<256, 110, HALVED> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const uint32_t s = group & 7;
        const auto high = load_words<8, ALIGN>(b, s), low = two_bits<ALIGN>(b + 32, s);
        Group w;
        // A clear high bit takes 4 away, which sets the top six bits.
#pragma unroll
        for (int i = 0; i < 8; i++) w.codes[i] = (~high[i] & EACH(1)) * 0xfc + (low[i] & EACH(3));
        const uint32_t bottom = load_u16(b + 96 + 2 * (s % 4)) >> 4 * (s / 4) & 0x0f0f;
        const uint32_t both = (load_u16(b + 104 + 2 * (s % 2)) >> 2 * (s / 2) & 0x0303) * 16 + bottom;
        const float d = load_half(b + 108);
        w.scale[0] = d * (int(both & 0xff) - 32);
        w.scale[1] = d * (int(both >> 8) - 32);
        return w;
    }
};

struct format_q4_K : Layout<256, 144, WHOLE, WITH_MINS> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const uint32_t s = group & 7;
        const auto q = four_bits(b + 16, s);
        Group w;
#pragma unroll
        for (int i = 0; i < 8; i++) w.codes[i] = q[i] & EACH(15);
        set_six_bit_scales(w, b, s);
        return w;
    }
};

struct format_q5_K : Layout<256, 176, WHOLE, WITH_MINS> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const uint32_t s = group & 7;
        const auto high = load_words<8, ALIGN>(b + 16), low = four_bits(b + 48, s);
        Group w;
#pragma unroll
        for (int i = 0; i < 8; i++)
            w.codes[i] = (low[i] & EACH(15)) | (funnel_right(high[i], high[i], s - 4) & EACH(16));
        set_six_bit_scales(w, b, s);
        return w;
    }
};

struct format_q6_K : Layout<256, 210, HALVED> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const uint32_t s = group & 7;
        const auto low = load_words<8, ALIGN>(b + 64 * (s / 4) + 32 * (s % 2), 2 * (s & 2));
        const auto high = two_bits<ALIGN>(b + 128, s);
        Group w;
        // `less_bias(code, 32)`, with its addition folded into the masking of the low bits.
#pragma unroll
        for (int i = 0; i < 8; i++)
            w.codes[i] = ((high[i] & EACH(3)) * 16 + ((low[i] & EACH(15)) | EACH(96))) ^ EACH(128);
        const uint32_t both = load_u16(b + 192 + 2 * s);
        const float d = load_half(b + 208);
        w.scale[0] = d * int8_t(both);
        w.scale[1] = d * int8_t(both >> 8);
        return w;
    }
};

struct format_iq4_xs : Layout<256, 136> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const uint32_t s = group & 7;
        const auto head = load_words<2, ALIGN>(b);
        const auto q = load_words<4, ALIGN>(b + 8 + 16 * s);
        Group w;
#pragma unroll
        for (int i = 0; i < 4; i++) look_up_nibbles(q[i], non_linear_levels(), w.codes[i], w.codes[i + 4]);
        const int scale = (head[1] >> 4 * s & 15) | (head[0] >> (12 + 2 * s) & 48);
        w.scale[0] = half_to_float(head[0]) * (scale - 32);
        return w;
    }
};
