// Formats with blocks of 32 or 64 weights.
#pragma once

#include "group.cuh"

// Codes `4 * i` and on, from four words: all the low nibbles, then all the high ones.
DEVICE uint32_t nibbles(const uint32_t* words, int i) { return words[i % 4] >> 4 * (i / 4) & EACH(15); }

// Twice the value of each E2M1 code: 0, 1, 2, 3, 4, 6, 8, 12, and their negatives.
DEVICE Words<4> fp4_doubled() { return {{0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc}}; }

// Half of a UE4M3 number. Its bits, moved into an f16, give 1/256 of it, subnormals included.
DEVICE float halved_ue4m3(uint32_t byte) {
    return byte == 0x7f ? 0.0f : 128.0f * half_to_float((byte & 0x7f) << 7);
}

DEVICE void set_scale_and_offset(Group& w, uint32_t halves) {
    w.scale[0] = half_to_float(halves);
    w.min[0] = -half_to_float(halves >> 16);
}

struct format_q4_0 : Layout<32, 18> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const auto q = load_words<4, ALIGN>(b + 2);
        Group w;
#pragma unroll
        for (int i = 0; i < 8; i++) w.codes[i] = less_bias(nibbles(q.word, i), 8);
        w.scale[0] = load_half(b);
        return w;
    }
};

struct format_q4_1 : Layout<32, 20, WHOLE, WITH_MINS> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const auto q = load_words<5, ALIGN>(b);
        Group w;
#pragma unroll
        for (int i = 0; i < 8; i++) w.codes[i] = nibbles(q.word + 1, i);
        set_scale_and_offset(w, q[0]);
        return w;
    }
};

struct format_q5_0 : Layout<32, 22> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const auto q = load_words<5, ALIGN>(b + 2);
        Group w;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            // A clear fifth bit takes 16 away, which sets the top nibble.
            const uint32_t negative = top_bit_masks(spread_nibble(~q[0], i, 7));
            w.codes[i] = nibbles(q.word + 1, i) | (negative & ~EACH(15));
        }
        w.scale[0] = load_half(b);
        return w;
    }
};

struct format_q5_1 : Layout<32, 24, WHOLE, WITH_MINS> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const auto q = load_words<6, ALIGN>(b);
        Group w;
#pragma unroll
        for (int i = 0; i < 8; i++)
            w.codes[i] = nibbles(q.word + 2, i) | (spread_nibble(q[1], i, 4) & EACH(16));
        set_scale_and_offset(w, q[0]);
        return w;
    }
};

struct format_q8_0 : Layout<32, 34> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const auto q = load_words<8, ALIGN>(b + 2);
        Group w;
#pragma unroll
        for (int i = 0; i < 8; i++) w.codes[i] = q[i];
        w.scale[0] = load_half(b);
        return w;
    }
};

struct format_iq4_nl : Layout<32, 18> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const auto q = load_words<4, ALIGN>(b + 2);
        Group w;
#pragma unroll
        for (int i = 0; i < 4; i++) look_up_nibbles(q[i], non_linear_levels(), w.codes[i], w.codes[i + 4]);
        w.scale[0] = load_half(b);
        return w;
    }
};

struct format_mxfp4 : Layout<32, 17> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const auto q = load_words<4, ALIGN>(b + 1);
        Group w;
#pragma unroll
        for (int i = 0; i < 4; i++) look_up_nibbles(q[i], fp4_doubled(), w.codes[i], w.codes[i + 4]);
        // 2^(exponent - 128), which halves the doubled codes. The two smallest are subnormal.
        const uint32_t exponent = b[0];
        w.scale[0] = __uint_as_float(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
        return w;
    }
};

struct format_nvfp4 : Layout<64, 36, HALVED> {
    static DEVICE Group unpack(const uint8_t* row, int group, const uint8_t*) {
        const uint8_t* b = block(row, group);
        const uint32_t s = group & 1;
        const auto q = load_words<4, ALIGN>(b + 4 + 16 * s);
        Group w;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int first = 4 * (i / 2) + i % 2;
            look_up_nibbles(q[i], fp4_doubled(), w.codes[first], w.codes[first + 2]);
        }
        w.scale[0] = halved_ue4m3(b[2 * s]);
        w.scale[1] = halved_ue4m3(b[2 * s + 1]);
        return w;
    }
};
