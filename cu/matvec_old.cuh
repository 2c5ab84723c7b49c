template <class F, int MAX_INPUTS> DEVICE void matvec_old(const MatmulArgs& a) {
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
            stage(staged, piece, groups_bytes<F>(count), lane, a.lanes);
            commit_copies();
            const bool live = index != blockIdx.x || first > 0 || a.top_k || await_inputs(a.control);
            const int x_first = tile.first_col / 32 + first;
            // A single input's codes are fetched a turn ahead, the first while the weights arrive.
            Codes next;
            if (MAX_INPUTS == 1) next = load_codes(a.x, sources[0] + x_first + min(lane, count - 1));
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

