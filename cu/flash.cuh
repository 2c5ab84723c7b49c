// What the tensor-core attention kernels share. A warp has M tiles of 16 queries, and a thread holds
// parts of every eighth query.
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

// Adds the products of 16 channels of M tiles of queries and of the keys that start at `keys`.
template <int M, int TILES>
DEVICE void score_step(float (&scores)[M][TILES][4], const uint32_t (&queries)[M][4], const uint8_t* keys, int stride) {
    const int lane = threadIdx.x % WARP;
    keys += (lane / 16 * 8 + lane % 8) * stride + lane / 8 % 2 * 16;
#pragma unroll
    for (int n = 0; n < TILES; n += 2) {
        uint32_t right[4];
        load_tiles(right, keys + 8 * n * stride);
#pragma unroll
        for (int m = 0; m < M; m++) {
            mma(scores[m][n], queries[m], right[0], right[1]);
            mma(scores[m][n + 1], queries[m], right[2], right[3]);
        }
    }
}

// A warp's running softmax, KEYS keys at a time, and its weighted sums of SLICE value channels.
template <int SLICE, int KEYS, int M = 1> struct Softmax {
    using Scores = float[M][KEYS / 8][4];
    int first_query;  // This thread's, in the block. Its `r`th is 8r further on.
    Span seen[2 * M];
    float top[2 * M], weight[2 * M] = {}, sums[M][SLICE / 8][4] = {};

    DEVICE Softmax(const AttentionArgs& a, const Work& w, int warp_query) : first_query(warp_query + threadIdx.x % WARP / 4) {
#pragma unroll
        for (int r = 0; r < 2 * M; r++) seen[r] = w.seen_by(a, first_query + 8 * r), top[r] = NO_SCORE;
    }

    // This thread's i-th score for its r-th query, and that score's key.
    static DEVICE float& score_of(Scores& scores, int r, int i) { return scores[r / 2][i / 2][2 * (r % 2) + i % 2]; }
    static DEVICE int key_of(int first, int i) { return first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

    // Adds to the scores of the keys from `first` on, which are yet to be scaled.
    DEVICE void add_distance_bias(const AttentionArgs& a, const Work& w, Scores& scores, int first) const {
        if (!a.by_distance || first + KEYS + a.extent <= seen[0].end) return;
        const float unscale = 1.0f / a.scale;
#pragma unroll
        for (int r = 0; r < 2 * M; r++) {
            const Query query = w.query(first_query + 8 * r);
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                float& score = score_of(scores, r, i);
                score = fmaf(distance_bias(a, w, query, key_of(first, i)), unscale, score);
            }
        }
    }

    // Turns the scores of the keys from `first` on into weights. `scale` is positive.
    DEVICE void weigh(Scores& scores, int first, float scale) {
        float fades[2 * M];
        bool fading = false;
#pragma unroll
        for (int r = 0; r < 2 * M; r++) {
            if (first < seen[r].first || first + KEYS > seen[r].end) {
#pragma unroll
                for (int i = 0; i < KEYS / 4; i++) {
                    const int key = key_of(first, i);
                    if (key < seen[r].first || key >= seen[r].end) score_of(scores, r, i) = -INFINITY;
                }
            }
            float best = -INFINITY;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) best = fmaxf(best, score_of(scores, r, i));
            const float new_top = fmaxf(top[r], lanes_max(best, 4) * scale);
            fades[r] = fast_exp2(top[r] - new_top);
            fading |= new_top != top[r];
            top[r] = new_top;
            weight[r] *= fades[r];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                float& score = score_of(scores, r, i);
                score = fast_exp2(fmaf(score, scale, -new_top));
                weight[r] += score;
            }
        }
        // Deep in a context a new top is rare, and without one every fade is exactly 1.
        if (!votes(fading)) return;
#pragma unroll
        for (int r = 0; r < 2 * M; r++) {
#pragma unroll
            for (int i = 0; i < SLICE / 4; i++) sums[r / 2][i / 2][2 * (r % 2) + i % 2] *= fades[r];
        }
    }

    DEVICE void add_values(const Scores& weights, const uint8_t* values, int stride) {
        const int lane = threadIdx.x % WARP;
        values += lane % 16 * stride + lane / 16 * 16;
#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
            uint32_t left[M][4];
#pragma unroll
            for (int i = 0; i < 4 * M; i++) {
                const float* pair = &weights[i / 4][n + i % 4 / 2][i % 2 * 2];
                left[i / 4][i % 4] = pack_halves(pair[0], pair[1]);
            }
#pragma unroll
            for (int c = 0; c < SLICE / 8; c += 2) {
                uint32_t right[4];
                load_tiles_transposed(right, values + 8 * n * stride + 16 * c);
#pragma unroll
                for (int m = 0; m < M; m++) {
                    mma(sums[m][c], left[m], right[0], right[1]);
                    mma(sums[m][c + 1], left[m], right[2], right[3]);
                }
            }
        }
    }

    // Two neighbouring channels of the r-th query's sum.
    DEVICE float2 sum_of(int r, int n) const { return make_float2(sums[r / 2][n][2 * (r % 2)], sums[r / 2][n][2 * (r % 2) + 1]); }

    DEVICE void store(const AttentionArgs& a, const Work& w, int slice) const {
#pragma unroll
        for (int r = 0; r < 2 * M; r++) {
            const float total = lanes_sum(weight[r], 4);
            if (first_query + 8 * r >= w.queries) continue;
            const bool leader = threadIdx.x % 4 == 0 && slice == 0;
            const Result result = place_result(a, w, w.query(first_query + 8 * r), top[r], total, leader);
            float2* out = reinterpret_cast<float2*>(result.sums + slice * SLICE) + threadIdx.x % 4;
#pragma unroll
            for (int n = 0; n < SLICE / 8; n++) out[4 * n] = make_float2(sum_of(r, n).x * result.factor, sum_of(r, n).y * result.factor);
        }
    }
};
