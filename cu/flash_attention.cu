// Attention on tensor cores. A warp has 16 queries. Those of a block share one key head, so each
// cached row is read once for its whole group, in decode as in prefill.

#include "attention.cuh"

#if HAS_TENSOR_CORES

// Rows in shared memory are padded by this many bytes, which spreads a tile over the banks.
constexpr int ROW_PADDING = 16;

DEVICE uint4 to_halves(const Eight& x) {
    const auto pair = [](float low, float high) { return pack_halves(saturate_half(low), saturate_half(high)); };
    return make_uint4(pair(x.low.x, x.low.y), pair(x.low.z, x.low.w), pair(x.high.x, x.high.y), pair(x.high.z, x.high.w));
}

// Starts to fill a tile with `width` channels of KEYS positions. Eight threads share a row.
template <int KEYS>
DEVICE void stage_tile(uint8_t* tile, int stride, const Cache& cache, const Work& w, int first, int start, int width) {
#pragma unroll
    for (int key = threadIdx.x / 8; key < KEYS; key += 16) {
        uint8_t* row = cache_row(cache, w.clamped(first + key));
        uint8_t* to = tile + key * stride;
        if (cache.format == KV_F16) {
            for (int c = threadIdx.x % 8 * 8; c < width; c += 64) copy_async(to + 2 * c, row + 2 * (start + c));
        } else {
#pragma unroll 1
            for (int c = threadIdx.x % 8 * 8; c < width; c += 64) {
                *reinterpret_cast<uint4*>(to + 2 * c) = to_halves(load_cached(cache, row, start + c));
            }
        }
    }
    commit_copies();
}

// SLICE is how many value channels a block sums, and KEYS how many positions it takes at a time.
template <int SLICE, int KEYS> DEVICE void flash_attention(const AttentionArgs& a) {
    constexpr int VALUE_STRIDE = 2 * SLICE + ROW_PADDING;
    if (!begin(a.control)) return;
    const Work w = find_work(a);
    if (w.keys.first >= w.keys.end) return;
    const int lane = threadIdx.x % WARP, first_query = threadIdx.x / WARP * 16;
    const int key_stride = 2 * a.key_width + ROW_PADDING;
    uint8_t* const values = shared_memory();
    uint8_t* const keys = values + KEYS * VALUE_STRIDE;
    uint8_t* const queries = keys + KEYS * key_stride;
    const int key_start = w.kv_head * a.key_width;
    const int value_start = w.kv_head * (a.values.width / a.kv_heads) + w.slice * SLICE;

    // Keys and values take turns: each loads while the other is in use.
    stage_tile<KEYS>(keys, key_stride, a.keys, w, w.keys.first, key_start, a.key_width);
    stage_tile<KEYS>(values, VALUE_STRIDE, a.values, w, w.keys.first, value_start, SLICE);
    for (int i = threadIdx.x / 8; i < ceil_div(w.queries, 16) * 16; i += 16) {
        const uint8_t* q = reinterpret_cast<const uint8_t*>(query_values(a, w.query(i)));
#pragma unroll 2
        for (int c = threadIdx.x % 8 * 8; c < a.key_width; c += 64) {
            *reinterpret_cast<uint4*>(queries + i * key_stride + 2 * c) = to_halves(format_f32::eight(q, c));
        }
    }

    // A thread holds parts of two queries, eight apart.
    const bool active = first_query < w.queries;
    const Query own[2] = {w.query(first_query + lane / 4), w.query(first_query + lane / 4 + 8)};
    const Span seen[2] = {visible_keys(a, w.position + own[0].row), visible_keys(a, w.position + own[1].row)};
    const float scale = a.scale * LOG2_E;
    float top[2] = {NO_SCORE, NO_SCORE}, weight[2] = {}, sums[SLICE / 8][4] = {};
    for (int first = w.keys.first; first < w.keys.end; first += KEYS) {
        const bool more = first + KEYS < w.keys.end;
        float scores[KEYS / 8][4] = {};
        wait_for_copies<1>();
        __syncthreads();
        if (active) {
            const uint8_t* q = queries + (first_query + lane % 16) * key_stride + lane / 16 * 16;
            const uint8_t* k = keys + (lane / 16 * 8 + lane % 8) * key_stride + lane / 8 % 2 * 16;
#pragma unroll 4
            for (int at = 0; at < 2 * a.key_width; at += 32) {
                uint32_t left[4], right[4];
                load_tiles(left, q + at);
#pragma unroll
                for (int n = 0; n < KEYS / 8; n += 2) {
                    load_tiles(right, k + 8 * n * key_stride + at);
                    mma(scores[n], left, right[0], right[1]);
                    mma(scores[n + 1], left, right[2], right[3]);
                }
            }
        }
        wait_for_copies<0>();
        __syncthreads();
        if (more) stage_tile<KEYS>(keys, key_stride, a.keys, w, first + KEYS, key_start, a.key_width);

        if (active) {
#pragma unroll
            for (int r = 0; r < 2; r++) {
                const bool whole = first >= seen[r].first && first + KEYS <= seen[r].end;
                float best = NO_SCORE;
#pragma unroll
                for (int i = 0; i < KEYS / 4; i++) scores[i / 2][2 * r + i % 2] *= scale;
                if (!whole) {
#pragma unroll
                    for (int i = 0; i < KEYS / 4; i++) {
                        const int key = first + i / 2 * 8 + lane % 4 * 2 + i % 2;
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
            const uint8_t* v = values + lane % 16 * VALUE_STRIDE + lane / 16 * 16;
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2) {
                const uint32_t left[4] = {
                    pack_halves(scores[n][0], scores[n][1]), pack_halves(scores[n][2], scores[n][3]),
                    pack_halves(scores[n + 1][0], scores[n + 1][1]), pack_halves(scores[n + 1][2], scores[n + 1][3])};
#pragma unroll
                for (int c = 0; c < SLICE / 8; c += 2) {
                    uint32_t right[4];
                    load_tiles_transposed(right, v + 8 * n * VALUE_STRIDE + 16 * c);
                    mma(sums[c], left, right[0], right[1]);
                    mma(sums[c + 1], left, right[2], right[3]);
                }
            }
        }
        if (more) {
            __syncthreads();
            stage_tile<KEYS>(values, VALUE_STRIDE, a.values, w, first + KEYS, value_start, SLICE);
        }
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        const float total = lanes_sum(weight[r], 4);
        if (first_query + lane / 4 + 8 * r >= w.queries) continue;
        const Result result = place_result(a, own[r], top[r], total, lane % 4 == 0 && w.slice == 0);
        float2* out = reinterpret_cast<float2*>(result.sums + w.slice * SLICE) + lane % 4;
#pragma unroll
        for (int n = 0; n < SLICE / 8; n++) {
            out[4 * n] = make_float2(sums[n][2 * r] * result.factor, sums[n][2 * r + 1] * result.factor);
        }
    }
}

KERNEL(flash_attention_64, AttentionArgs, 128, 3) { flash_attention<64, 64>(a); }
KERNEL(flash_attention_128, AttentionArgs, 128, 3) { flash_attention<128, 64>(a); }
KERNEL(flash_attention_256, AttentionArgs, 128, 2) { flash_attention<256, 32>(a); }

#endif
