// What the tensor-core attention kernels share. A warp has 16 queries, and a thread holds parts of
// two of them, eight apart.
#pragma once

#include "attention.cuh"

// Starts to copy `width` channels of a cached row to shared memory as halves, among eight threads.
DEVICE void stage_row(uint8_t* to, const Cache& cache, uint8_t* row, int start, int width) {
    if (cache.format == KV_F16) {
        for (int c = threadIdx.x % 8 * 8; c < width; c += 64) copy_async(to + 2 * c, row + 2 * (start + c));
    } else {
#pragma unroll 1
        for (int c = threadIdx.x % 8 * 8; c < width; c += 64) {
            *reinterpret_cast<uint4*>(to + 2 * c) = to_halves(load_cached(cache, row, start + c));
        }
    }
}

// Adds the products of 16 channels of the queries and of a tile's keys, which start at `keys`.
template <int TILES> DEVICE void score_step(float (&scores)[TILES][4], const uint32_t (&queries)[4], const uint8_t* keys, int stride) {
    const int lane = threadIdx.x % WARP;
    keys += (lane / 16 * 8 + lane % 8) * stride + lane / 8 % 2 * 16;
#pragma unroll
    for (int n = 0; n < TILES; n += 2) {
        uint32_t right[4];
        load_tiles(right, keys + 8 * n * stride);
        mma(scores[n], queries, right[0], right[1]);
        mma(scores[n + 1], queries, right[2], right[3]);
    }
}

// A warp's running softmax, KEYS keys at a time, and its weighted sums of SLICE value channels.
template <int SLICE, int KEYS> struct Softmax {
    int first_query;  // This thread's, in the block.
    Span seen[2];
    float top[2] = {NO_SCORE, NO_SCORE}, weight[2] = {}, sums[SLICE / 8][4] = {};

    DEVICE Softmax(const AttentionArgs& a, const Work& w, int warp_query)
        : first_query(warp_query + threadIdx.x % WARP / 4), seen{w.seen_by(a, first_query), w.seen_by(a, first_query + 8)} {}

    // Adds to the scores of the keys from `first` on, which are yet to be scaled.
    DEVICE void add_distance_bias(const AttentionArgs& a, const Work& w, float (&scores)[KEYS / 8][4], int first) const {
        if (!a.by_distance || first + KEYS + a.extent <= seen[0].end) return;
        const float unscale = 1.0f / a.scale;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const Query query = w.query(first_query + 8 * r);
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * r + i % 2];
                score = fmaf(distance_bias(a, w, query, key_of(first, i)), unscale, score);
            }
        }
    }

    // The key of this thread's i-th score for a query.
    static DEVICE int key_of(int first, int i) { return first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

    // Turns the scores of the keys from `first` on into weights.
    DEVICE void weigh(float (&scores)[KEYS / 8][4], int first, float scale) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const bool whole = first >= seen[r].first && first + KEYS <= seen[r].end;
            float best = NO_SCORE;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) scores[i / 2][2 * r + i % 2] *= scale;
            if (!whole) {
#pragma unroll
                for (int i = 0; i < KEYS / 4; i++) {
                    const int key = key_of(first, i);
                    // Lower than any top, so that a tile with no visible key adds nothing.
                    if (key < seen[r].first || key >= seen[r].end) scores[i / 2][2 * r + i % 2] = 2 * NO_SCORE;
                }
            }
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) best = fmaxf(best, scores[i / 2][2 * r + i % 2]);
            const float new_top = fmaxf(top[r], lanes_max(best, 4)), fade = fast_exp2(top[r] - new_top);
            top[r] = new_top;
            weight[r] *= fade;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * r + i % 2];
                score = fast_exp2(score - new_top);
                weight[r] += score;
            }
#pragma unroll
            for (int n = 0; n < SLICE / 8; n++) sums[n][2 * r] *= fade, sums[n][2 * r + 1] *= fade;
        }
    }

    DEVICE void add_values(const float (&weights)[KEYS / 8][4], const uint8_t* values, int stride) {
        const int lane = threadIdx.x % WARP;
        values += lane % 16 * stride + lane / 16 * 16;
#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
            const uint32_t left[4] = {
                pack_halves(weights[n][0], weights[n][1]), pack_halves(weights[n][2], weights[n][3]),
                pack_halves(weights[n + 1][0], weights[n + 1][1]), pack_halves(weights[n + 1][2], weights[n + 1][3])};
#pragma unroll
            for (int c = 0; c < SLICE / 8; c += 2) {
                uint32_t right[4];
                load_tiles_transposed(right, values + 8 * n * stride + 16 * c);
                mma(sums[c], left, right[0], right[1]);
                mma(sums[c + 1], left, right[2], right[3]);
            }
        }
    }

    DEVICE void store(const AttentionArgs& a, const Work& w, int slice) const {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float total = lanes_sum(weight[r], 4);
            if (first_query + 8 * r >= w.queries) continue;
            const bool leader = threadIdx.x % 4 == 0 && slice == 0;
            const Result result = place_result(a, w, w.query(first_query + 8 * r), top[r], total, leader);
            float2* out = reinterpret_cast<float2*>(result.sums + slice * SLICE) + threadIdx.x % 4;
#pragma unroll
            for (int n = 0; n < SLICE / 8; n++) {
                out[4 * n] = make_float2(sums[n][2 * r] * result.factor, sums[n][2 * r + 1] * result.factor);
            }
        }
    }
};
