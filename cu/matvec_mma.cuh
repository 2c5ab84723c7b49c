// Decode's products for several inputs, on tensor cores, with the bits of `matvec`: a group's
// integer sum is exact, and the groups are then added in the same order.
//
// A thread unpacks one group of two weight rows straight into its fragments. An mma would add a
// quad's four groups together, so the other side is block diagonal: two of its columns hold two
// inputs' codes for each group, and zeros for the others. Each thread then gets its own products.
#pragma once

#include "matvec.cuh"

#if HAS_TENSOR_CORES

// A block's place in its work. Each pass over a tile sums eight strands, a chunk of eight groups a turn.
struct Cursor {
    int tile = blockIdx.x, pass = 0, turn = 0, stage = 0;

    DEVICE int first_group(int passes) const { return 8 * (turn * passes + pass); }

    // Returns whether a new tile starts.
    DEVICE bool advance(int passes, int turns) {
        stage = stage + 1 == MMA_STAGES ? 0 : stage + 1;
        if (++turn < turns) return false;
        turn = 0;
        if (++pass < passes) return false;
        pass = 0, tile += gridDim.x;
        return true;
    }
};

// Adds one group's products with two inputs to `sums`: by weight row, then by input.
template <class F> DEVICE void add_pair(const Group (&w)[2], const int4 (&codes)[2], int4 scales, bool inside, float (&sums)[4]) {
    // Added to a small integer, these bits are that float plus the integer: a cheap conversion.
    constexpr float BIAS = 12582912.0f;
    constexpr int BITS = 0x4b400000;
    int dots[2][4] = {{BITS, BITS, BITS, BITS}, {BITS, BITS, BITS, BITS}};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int weights[4] = {w[0].codes[2 * i], w[1].codes[2 * i], w[0].codes[2 * i + 1], w[1].codes[2 * i + 1]};
        const int4 x = codes[i / 2];
        mma(dots[F::SPLIT ? i / 2 : 1], weights, i % 2 ? x.z : x.x, i % 2 ? x.w : x.y);
    }
    if (!inside) return;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int scale = i % 2 ? scales.z : scales.x, code_sums = i % 2 ? scales.w : scales.y;
        const float low = __int_as_float(dots[0][i]) - BIAS, high = __int_as_float(dots[1][i]) - BIAS;
        sums[i] = fmaf(scale_dot<F>(w[i / 2], low, high, short(code_sums), code_sums >> 16), __int_as_float(scale), sums[i]);
    }
}

// Two warps share 16 weight rows: one has the even strands, and the other the odd ones.
template <class F> DEVICE void matvec_mma(const MatmulArgs& a) {
    constexpr int PAIRS = DECODE_TILE_INPUTS / 2, STORES = DECODE_TILE_INPUTS / 4;
    __shared__ float halves[2][DECODE_TILE_INPUTS][MMA_TILE_ROWS + 16];
    const uint8_t* table = share_table<F>();
    if (!await_weights(a)) return;
    const Inputs inputs = block_inputs(a);
    if (inputs.count == 0) return await_previous(a.control);

    const int groups = a.cols / 32, row_bytes = groups_bytes<F>(groups);
    const int passes = a.lanes / 8, turns = ceil_div(groups, a.lanes);
    const int weight_bytes = MMA_TILE_ROWS * a.stage_bytes;
    const auto staged = [&](const Cursor& at) { return shared_memory() + at.stage * (weight_bytes + MMA_INPUT_BYTES); };

    // Four threads copy each weight row's chunk, and sixteen each input's.
    const int copied_input = threadIdx.x / 16, piece = threadIdx.x % 16;
    const int source = inputs.source(min(copied_input, inputs.count - 1)) * (a.x.width / 32);
    const uint8_t* copied_row;
    int copied_group;
    const auto aim = [&](const Cursor& at) {
        const Tile tile = find_tile(a, min(at.tile, a.tiles - 1), MMA_TILE_ROWS);
        copied_row = tile.row(threadIdx.x / 4, row_bytes), copied_group = source + tile.first_col / 32;
    };
    const auto copy_weights = [&](const Cursor& at) {
        const int first = at.first_group(passes);
        if (at.tile >= a.tiles || first >= groups) return;
        const int bytes = groups_bytes<F>(min(8, groups - first));
        stage(staged(at) + threadIdx.x / 4 * a.stage_bytes, copied_row + groups_bytes<F>(first), bytes, threadIdx.x % 4, 4);
    };
    const auto copy_inputs = [&](const Cursor& at) {
        const int group = at.first_group(passes) + piece / 2;
        if (at.tile < a.tiles && group < groups && copied_input < inputs.count) {
            uint8_t* const to = staged(at) + weight_bytes;
            const size_t from = copied_group + group;
            copy_async(to + copied_input * MMA_CODE_BYTES + 16 * piece, a.x.codes + 32 * from + 16 * (piece % 2));
            int2* const scales = reinterpret_cast<int2*>(to + DECODE_TILE_INPUTS * MMA_CODE_BYTES + piece / 2 * MMA_SCALE_BYTES);
            if (piece % 2) copy_async_cached(scales + copied_input, reinterpret_cast<const int2*>(a.x.scales) + from);
        }
        commit_copies();
    };
    Cursor ahead, now;
    const auto move_ahead = [&] {
        if (ahead.advance(passes, turns)) aim(ahead);
    };
    aim(ahead);
    copy_weights(ahead);
    if (!a.top_k && !await_inputs(a.control)) return commit_copies(), wait_for_copies<0>();
    copy_inputs(ahead);
    move_ahead();
#pragma unroll 1
    for (int i = 2; i < MMA_STAGES; i++) copy_weights(ahead), copy_inputs(ahead), move_ahead();

    const int quad = threadIdx.x % 4, line = threadIdx.x % WARP / 4, odd = threadIdx.x / WARP % 2;
    const int own_row = threadIdx.x / (2 * WARP) * 16 + line, strand = 2 * quad + odd;
    int4 codes[2] = {};
    while (now.tile < a.tiles) {
        const int index = now.tile;
        int leads[2];
#pragma unroll
        for (int r = 0; r < 2; r++) leads[r] = F::ALIGN == 16 ? 0 : misalignment(find_tile(a, index, MMA_TILE_ROWS).row(own_row + 8 * r, row_bytes));
        float totals[2][STORES] = {};
#pragma unroll 1
        for (int pass = 0; pass < passes; pass++) {
            float sums[PAIRS][4] = {};
#pragma unroll 1
            for (int turn = 0; turn < turns; turn++) {
                wait_for_copies<MMA_STAGES - 2>();
                __syncthreads();
                copy_weights(ahead), copy_inputs(ahead), move_ahead();

                const int first = now.first_group(passes);
                const bool inside = first + strand < groups;
                const uint8_t* const chunk = staged(now);
                now.advance(passes, turns);
                if (first >= groups) continue;
                Group w[2];
#pragma unroll
                for (int r = 0; r < 2; r++) {
                    const int lead = F::ALIGN == 16 ? 0 : (leads[r] + groups_bytes<F>(first)) % 16;
                    w[r] = F::unpack(chunk + (own_row + 8 * r) * a.stage_bytes + lead, inside ? strand : 0, table);
                }
                const int4* const own_codes = reinterpret_cast<const int4*>(chunk + weight_bytes + line % 2 * MMA_CODE_BYTES) + 2 * strand;
                const uint8_t* const scales = chunk + weight_bytes + DECODE_TILE_INPUTS * MMA_CODE_BYTES + strand * MMA_SCALE_BYTES;
#pragma unroll
                for (int pair = 0; pair < PAIRS; pair++) {
                    if (pair > 0 && 2 * pair >= inputs.count) break;
                    if (line / 2 == quad) codes[0] = own_codes[pair * MMA_CODE_BYTES / 8], codes[1] = own_codes[pair * MMA_CODE_BYTES / 8 + 1];
                    add_pair<F>(w, codes, reinterpret_cast<const int4*>(scales)[pair], inside, sums[pair]);
                }
            }

            // Each shuffle halves the sums that a thread looks after. The two warps' meet last.
#pragma unroll
            for (int pair = 0; pair < PAIRS; pair++) {
                if (pair > 0 && 2 * pair >= inputs.count) break;
                const float(&s)[4] = sums[pair];
                const bool lower = quad & 2, second = quad & 1;
                const float x = (lower ? s[2] : s[0]) + shuffle_xor(lower ? s[0] : s[2], 2);
                const float y = (lower ? s[3] : s[1]) + shuffle_xor(lower ? s[1] : s[3], 2);
                halves[odd][2 * pair + second][own_row + 8 * lower] = (second ? y : x) + shuffle_xor(second ? x : y, 1);
            }
            __syncthreads();
#pragma unroll
            for (int n = 0; n < STORES; n++) {
                const int input = threadIdx.x / MMA_TILE_ROWS + 4 * n, row = threadIdx.x % MMA_TILE_ROWS;
                if (input >= inputs.count) break;
                const float sum = halves[0][input][row] + halves[1][input][row];
                totals[0][n] += pass < 2 ? sum : 0.0f;
                totals[1][n] += pass < 2 ? 0.0f : sum;
            }
        }

        const Tile tile = find_tile(a, index, MMA_TILE_ROWS);
#pragma unroll
        for (int n = 0; n < STORES; n++) {
            const int input = threadIdx.x / MMA_TILE_ROWS + 4 * n;
            if (input < inputs.count) tile.store(threadIdx.x % MMA_TILE_ROWS, inputs.target(input), totals[0][n] + totals[1][n]);
        }
    }
}

#endif
