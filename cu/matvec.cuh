// Quantized weights times up to 16 rows, on integer dot products.
//
// Blocks are barely aligned, so each warp first copies its weight rows to shared memory in wide
// loads. That needs no input, and so overlaps the kernel before. A lane sums every `lanes`-th group
// of its row in ascending order, whatever the number of inputs.
#pragma once

#include "formats/formats.cuh"
#include "matmul.cuh"

// 32 quantized activations.
struct Codes {
    int codes[8];
    float scale;
    int sums[2];
};

DEVICE Codes load_codes(const Rows& x, size_t group) {
    const int4* words = reinterpret_cast<const int4*>(x.codes) + 2 * group;
    const int4 low = words[0], high = words[1];
    const int2 scale = reinterpret_cast<const int2*>(x.scales)[group];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w},
            __int_as_float(scale.x),
            {short(scale.y), scale.y >> 16}};
}

// The block asks for all of a run of groups at once, where its loop would wait for each in turn.
DEVICE void prefetch_codes(const Rows& x, int first, int count) {
    for (int g = threadIdx.x; g < count; g += blockDim.x) {
        prefetch_near(x.codes + 32 * size_t(first + g));
        if (g % 4 == 0) prefetch_near(x.scales + first + g);
    }
}

template <class F> DEVICE float accumulate(const Group& weights, const Codes& x, float sum) {
    return fmaf(group_dot<F>(weights, x.codes, x.sums[0], x.sums[1]), x.scale, sum);
}

// The format's table in shared memory. The block must synchronize before it reads.
template <class F> DEVICE const uint8_t* share_table() {
    if constexpr (F::TABLE_BYTES == 0) {
        return nullptr;
    } else {
        __shared__ uint4 table[F::TABLE_BYTES / 16];
        for (int i = threadIdx.x; i < F::TABLE_BYTES / 16; i += blockDim.x) {
            table[i] = reinterpret_cast<const uint4*>(F::table())[i];
        }
        return reinterpret_cast<const uint8_t*>(table);
    }
}

template <class F, int MAX_INPUTS> DEVICE void matvec(const MatmulArgs& a) {
    const uint8_t* table = share_table<F>();
    if (!await_weights(a)) return;
    if (F::TABLE_BYTES > 0) __syncthreads();
    const Inputs inputs = block_inputs(a);
    if (inputs.count == 0) return await_previous(a.control);

    const int lane = threadIdx.x & (a.lanes - 1), slot = threadIdx.x >> (__ffs(a.lanes) - 1);
    const int groups = a.cols / 32, row_bytes = groups_bytes<F>(groups);
    uint8_t* staged = shared_memory() + slot * a.stage_bytes;
    int sources[MAX_INPUTS];
#pragma unroll
    for (int i = 0; i < MAX_INPUTS; i++) {
        // A lone row needs no look at the list of pairs.
        const bool first_row = i >= inputs.count || (MAX_INPUTS == 1 && a.top_k);
        sources[i] = first_row ? 0 : inputs.source(i) * (a.x.width / 32);
    }

    for (int index = blockIdx.x; index < a.tiles; index += gridDim.x) {
        const Tile tile = find_tile(a, index, MATVEC_WARPS * WARP >> (__ffs(a.lanes) - 1));
        const uint8_t* row = tile.row(slot, row_bytes);
        float sums[MAX_INPUTS] = {};
        for (int first = 0; first < groups; first += a.stage_groups) {
            const int count = min(a.stage_groups, groups - first);
            const uint8_t* piece = row + groups_bytes<F>(first);
            if (a.control.tune & 1) stage<false>(staged, piece, groups_bytes<F>(count), lane, a.lanes);
            else stage<true>(staged, piece, groups_bytes<F>(count), lane, a.lanes);
            commit_copies();
            const bool live = index != blockIdx.x || first > 0 || a.top_k || await_inputs(a.control);
            const int x_first = tile.first_col / 32 + first;
            // A single input's codes are fetched a turn ahead, the first while the weights arrive.
            Codes next;
            if (MAX_INPUTS == 1) next = load_codes(a.x, sources[0] + x_first + min(lane, count - 1));
            if (MAX_INPUTS == 1 && index == blockIdx.x && !(a.control.tune & 2)) prefetch_codes(a.x, sources[0] + x_first, count);
            wait_for_copies<0>();
            if (!live) return;
            __syncwarp();
#pragma unroll(MAX_INPUTS == 1 ? 2 : 1)
            for (int g = lane; g < count; g += a.lanes) {
                const Group weights = F::unpack(staged + misalignment(piece), g, table);
                if constexpr (MAX_INPUTS == 1) {
                    const Codes x = next;
                    next = load_codes(a.x, sources[0] + x_first + min(g + a.lanes, count - 1));
                    sums[0] = accumulate<F>(weights, x, sums[0]);
                } else {
#pragma unroll
                    for (int i = 0; i < MAX_INPUTS; i++) {
                        // Inputs come in twos, so that their loads overlap.
                        if (i % 2 == 0 && i >= inputs.count) break;
                        sums[i] = accumulate<F>(weights, load_codes(a.x, sources[i] + x_first + g), sums[i]);
                    }
                }
            }
            __syncwarp();
        }
#pragma unroll
        for (int i = 0; i < MAX_INPUTS; i++) {
            if (i >= inputs.count) break;
            const float sum = lanes_sum(sums[i], a.lanes);
            if (lane == 0) tile.store(slot, inputs.target(i), sum);
        }
    }
}

// Bulk products for cards without tensor cores. Of a tile's 256 threads, each unpacks one group a
// turn and sums four weight rows by eight inputs.
template <class F> DEVICE void plain_gemm(const MatmulArgs& a) {
    constexpr int STEP = 4, SIDE = 16, ROWS = PLAIN_TILE_ROWS / SIDE, INPUTS = TILE_INPUTS / SIDE;
    // An odd number of words, which spreads neighbouring rows over the banks.
    struct Padded {
        Group group;
        int unused;
    };
    __shared__ Padded weights[STEP][PLAIN_TILE_ROWS];
    __shared__ Codes codes[STEP][TILE_INPUTS];
    const uint8_t* table = share_table<F>();
    if (!begin(a.control)) return;
    const Inputs inputs = block_inputs(a);
    const Tile tile = find_tile(a, blockIdx.x, PLAIN_TILE_ROWS);
    const int groups = a.cols / 32, own_group = threadIdx.x % STEP, own_row = threadIdx.x / STEP;
    const int across = threadIdx.x % SIDE, down = threadIdx.x / SIDE;
    const uint8_t* row = tile.row(own_row, groups_bytes<F>(groups));

    float sums[INPUTS][ROWS] = {};
    for (int first = 0; first < groups; first += STEP) {
        const int g = min(first + own_group, groups - 1);
        __syncthreads();
        weights[own_group][own_row].group = F::unpack(row, g, table);
        for (int i = own_row; i < inputs.count; i += PLAIN_TILE_ROWS) {
            codes[own_group][i] = load_codes(a.x, (inputs.source(i) * a.x.width + tile.first_col) / 32 + g);
        }
        __syncthreads();
#pragma unroll 1
        for (int step = 0; step < min(STEP, groups - first); step++) {
            Group w[ROWS];
#pragma unroll
            for (int r = 0; r < ROWS; r++) w[r] = weights[step][across + SIDE * r].group;
#pragma unroll
            for (int i = 0; i < INPUTS; i++) {
                if (down + SIDE * i >= inputs.count) break;
                const Codes x = codes[step][down + SIDE * i];
#pragma unroll
                for (int r = 0; r < ROWS; r++) sums[i][r] = accumulate<F>(w[r], x, sums[i][r]);
            }
        }
    }
    store_plain_tile(tile, inputs, sums);
}
