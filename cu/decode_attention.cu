// Decode's attention on tensor cores, where a key head has at most 16 queries. Each warp takes a
// quarter of every tile of keys and runs by itself, and the block joins their sums at the end.

#include "attention.cuh"

#if HAS_TENSOR_CORES
#include "flash.cuh"

constexpr int WARPS = 4, WARP_KEYS = 16, QUERIES = 16;

// False means that the step was halted.
template <int WIDTH> DEVICE bool attend(const AttentionArgs& a, const Work& w) {
    constexpr int STRIDE = 2 * WIDTH + TILE_ROW_PADDING, TILE_KEYS = WARPS * WARP_KEYS;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;

    uint8_t* const keys = shared_memory() + 2 * warp * WARP_KEYS * STRIDE;
    uint8_t* const values = keys + WARP_KEYS * STRIDE;
    uint8_t* const queries = shared_memory() + 2 * TILE_KEYS * STRIDE;
    const int key_start = w.kv_head * WIDTH, value_start = w.kv_head * (a.values.width / a.kv_heads);
    const auto stage = [&](uint8_t* tile, const Cache& cache, int first, int start) {
        const bool contiguous = w.is_contiguous(a, cache, first, WARP_KEYS);
        uint8_t* const rows = contiguous ? cache_row(cache, w.first_row, first) : nullptr;
#pragma unroll 1
        for (int i = lane / 8; i < WARP_KEYS; i += WARP / 8) {
            stage_row(tile + i * STRIDE, cache, contiguous ? rows + i * cache.row_bytes : w.row(a, cache, first + i), start, WIDTH);
        }
        commit_copies();
    };
    const int start = w.keys.first + warp * WARP_KEYS;
    // In dense attention, rows before this step's are final, and halves are read past the L1 cache.
    const bool final = is_dense(a) && a.keys.format == KV_F16 && start + WARP_KEYS <= w.first_row.span_start;
    if (!final && !await_inputs(a.control)) return false;
    stage(keys, a.keys, start, key_start);
    stage(values, a.values, start, value_start);
    if (final && !await_inputs(a.control)) return false;

    const uint8_t* q = reinterpret_cast<const uint8_t*>(query_values(a, w.query(threadIdx.x / 8)));
#pragma unroll
    for (int c = 0; c < WIDTH; c += 64) {
        const int channel = c + threadIdx.x % 8 * 8;
        *reinterpret_cast<uint4*>(queries + threadIdx.x / 8 * STRIDE + 2 * channel) = to_halves(format_f32::eight(q, channel));
    }
    __syncthreads();

    // Keys and values take turns: each loads while the other is in use.
    Softmax<WIDTH, WARP_KEYS> softmax(a, w, 0);
    for (int first = start; first < w.keys.end; first += TILE_KEYS) {
        const bool more = first + TILE_KEYS < w.keys.end;
        float scores[1][WARP_KEYS / 8][4] = {};
        wait_for_copies<1>();
        __syncwarp();
#pragma unroll
        for (int at = 0; at < 2 * WIDTH; at += 32) {
            uint32_t left[1][4];
            load_tiles(left[0], queries + lane % 16 * STRIDE + lane / 16 * 16 + at);
            score_step(scores, left, keys + at, STRIDE);
        }
        __syncwarp();
        more ? stage(keys, a.keys, first + TILE_KEYS, key_start) : commit_copies();
        softmax.add_distance_bias(a, w, scores, first);
        softmax.weigh(scores, first, a.scale * LOG2_E);
        wait_for_copies<1>();
        __syncwarp();
        softmax.add_values(scores, values, STRIDE);
        __syncwarp();
        if (more) stage(values, a.values, first + TILE_KEYS, value_start);
    }

    // A query's sums, top and weight take the room of a key and a value.
    constexpr int FLOATS = STRIDE / 2;
    wait_for_copies<0>();
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float2* own = reinterpret_cast<float2*>(keys) + (lane / 4 + 8 * r) * FLOATS / 2;
#pragma unroll
        for (int n = 0; n < WIDTH / 8; n++) own[4 * n + lane % 4] = softmax.sum_of(r, n);
        own[WIDTH / 2] = make_float2(softmax.top[r], lanes_sum(softmax.weight[r], 4));
    }
    __syncthreads();
    for (int i = 4 * threadIdx.x; i < w.queries * WIDTH; i += 4 * blockDim.x) {
        const int query = i / WIDTH, channel = i % WIDTH;
        Partial joined;
#pragma unroll
        for (int from = 0; from < WARPS; from++) {
            const float* part = reinterpret_cast<const float*>(shared_memory()) + (from * QUERIES + query) * FLOATS;
            joined.absorb(load4(part + channel), make_float2(part[WIDTH], part[WIDTH + 1]));
        }
        store4(place_result(a, w, w.query(query), joined.top, joined.weight, channel == 0).sums + channel, joined.sum);
    }
    return true;
}

template <int WIDTH> DEVICE void decode_attention(const AttentionArgs& a) {
    // Without picks, a block knows its keys before the kernel ahead has written the last of them.
    release_next_kernel();
    if (a.picks.data && !await_inputs(a.control)) return;
    each_split(a, [&](const Work& w) { return attend<WIDTH>(a, w); });
}

KERNEL(decode_attention_64, AttentionArgs, WARPS * WARP, 4) { decode_attention<64>(a); }
KERNEL(decode_attention_128, AttentionArgs, WARPS * WARP, 3) { decode_attention<128>(a); }
KERNEL(decode_attention_256, AttentionArgs, WARPS * WARP, 2) { decode_attention<256>(a); }

#endif
