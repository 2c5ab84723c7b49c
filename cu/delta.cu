// The gated delta rule: one kernel for a decode step, and three for a prefill step. An update cannot
// be undone, so a tentative step keeps a journal of its tokens, and those that stay are replayed.

#include "delta.cuh"

DEVICE int span_rows(const Row& row) { return row.span_end - row.span_start; }

// A decode kernel has a block for each head of each row, and that of a span's first row works.
DEVICE bool leads_span(const Row& row) { return row.position == row.span_start && !row.is_idle(); }

// Copies what the recurrence needs of a head's tokens to the journal, or back. A warp takes a row.
template <bool TO_JOURNAL> DEVICE void copy_entries(const DeltaArgs& a, const Row& first, int head, Token* tokens) {
    float* const journal = reinterpret_cast<float*>(block_at(a.matrices, first.slot)) + size_t(a.heads) * a.width * a.width;
    const int c = lane_channel();
    const auto copy = [](float* entry, float* token, bool present) {
        if (!TO_JOURNAL) store4(token, present ? load4(entry) : splat(0.0f));
        if (TO_JOURNAL && present) store4(entry, load4(token));
    };
    for (int row = threadIdx.x / WARP; row < span_rows(first); row += blockDim.x / WARP) {
        float* entry = journal + size_t(head * SPAN_ROWS + row) * a.entry_floats;
        Token& token = tokens[row];
        copy(entry + c, token.inputs[KEY] + c, c < a.width);
        copy(entry + a.width + c, token.inputs[VALUE] + c, c < a.width);
        if (a.by_channel) copy(entry + 2 * a.width + c, token.decays + c, c < a.width);
        if (c == 0) copy(entry + a.entry_floats - 4, &token.rates.rate, true);
    }
    __syncthreads();
}

// Grid: value heads by rows. Everything that the step reads is loaded before the recurrence, a
// warp for each role, so that a single row waits for memory once.
template <bool BY_CHANNEL> DEVICE void step(const DeltaArgs& a) {
    __shared__ Token tokens[SPAN_ROWS];
    __shared__ float4 factors[SPAN_ROWS][WARP];
    const int head = blockIdx.x, warp = threadIdx.x / WARP, warps = blockDim.x / WARP, c = lane_channel();
    const int key_head = head % a.key_heads;
    const auto head_for = [&](int role) { return role == VALUE ? head : key_head; };
    release_next_kernel();
    const Row first = row_at(a.control, blockIdx.y);
    if (!leads_span(first)) return await_previous(a.control);
    const int rows = span_rows(first), tentative = first.flags & ROW_TENTATIVE;
    // The matrix was last written in another step, so it can come early.
    Share share(a, first, head, 0);
    if (c < a.width && warp < RATES) prefetch_filter(a.inputs[warp], first, head_for(warp) * a.width + c);
    if (c < a.width && warp == RATES) {
        prefetch(a.decay_scales + head);
        prefetch(a.decay_biases + (BY_CHANNEL ? head * a.width + c : head));
        if (a.gains) prefetch(a.gains + c);
    }
    if (!await_inputs(a.control)) return;

    for (int task = warp; task < ROLES * rows; task += warps) {
        const int i = task / ROLES, role = task % ROLES, own = head_for(role);
        Row row = first;
        row.position += i, row.index += i;
        Token& token = tokens[i];
        if (role == GATES) {
            factors[i][c / 4] = output_factors(a, row.index, head);
        } else if (role == RATES) {
            if (c >= a.width) store4(token.decays + c, splat(0.0f));
            find_rates(a, row.index, head, &token.rates, token.decays);
        } else {
            store4(token.inputs[role] + c, head_input(a, role, row, own));
            if (own == head && c < a.width) remember_input(a.inputs[role].input, row, head * a.width + c);
        }
    }
    __syncthreads();
    if (tentative) copy_entries<true>(a, first, head, tokens);
    // An output replaces the value that only its own lanes have read.
    for (int i = 0; i < rows; i++) share.emit(share.advance<BY_CHANNEL>(tokens[i]), tokens[i].inputs[VALUE]);
    __syncthreads();
    for (int i = warp; i < rows; i += warps) {
        finish_head(a, first.index + i, head, load4(tokens[i].inputs[VALUE] + c), factors[i][c / 4]);
    }
    if (!tentative) share.store();
}

KERNEL(delta_step, DeltaArgs, DELTA_THREADS * DELTA_WIDTH, 1) { step<false>(a); }
KERNEL(delta_step_by_channel, DeltaArgs, DELTA_THREADS * DELTA_WIDTH, 1) { step<true>(a); }

// Grid: value heads by spans, each given as one row that ends where the kept rows do.
// It reads only what an earlier step left, so layers overlap.
template <bool BY_CHANNEL> DEVICE void replay(const DeltaArgs& a) {
    __shared__ Token tokens[SPAN_ROWS];
    release_next_kernel();
    const Row first = row_at(a.control, blockIdx.y);
    if (first.is_idle()) return await_previous(a.control);
    Share share(a, first, blockIdx.x, 0);
    copy_entries<false>(a, first, blockIdx.x, tokens);
    for (int row = 0; row < span_rows(first); row++) share.update<BY_CHANNEL>(tokens[row]);
    if (await_inputs(a.control)) share.store();
}

KERNEL(delta_replay, DeltaArgs, DELTA_THREADS * DELTA_WIDTH, 1) { replay<false>(a); }
KERNEL(delta_replay_by_channel, DeltaArgs, DELTA_THREADS * DELTA_WIDTH, 1) { replay<true>(a); }

// Where a prefill step keeps one head of one row.
DEVICE float* prepared(const DeltaArgs& a, int role, size_t row, int head) {
    if (role == VALUE) return a.out.floats + (row * a.heads + head) * a.width;
    return (role == QUERY ? a.queries : a.keys) + (row * a.key_heads + head) * a.width;
}

// Grid: rows by runs of heads, those of the queries, the keys and the values in turn.
KERNEL(delta_prepare, DeltaArgs, DELTA_WARPS * WARP, 4) {
    const int row = blockIdx.x, index = blockIdx.y * DELTA_WARPS + threadIdx.x / WARP;
    const int role = min(index / a.key_heads, int(VALUE)), head = index - role * a.key_heads;
    if (!begin(a.control) || head >= a.heads) return;
    const float4 x = head_input(a, role, row_at(a.control, row), head);
    if (lane_channel() < a.width) store4(prepared(a, role, row, head) + lane_channel(), x);
    const size_t at = size_t(row) * a.heads + head;
    if (role == VALUE) find_rates(a, row, head, a.rates + at, a.decays + at * a.width);
}

constexpr int SCAN_THREADS = DELTA_THREADS * DELTA_SCAN_CHANNELS, CHUNK = Share::LANES;

// Grid: runs of value channels by heads. A chunk of tokens arrives while the one before it is used.
template <bool BY_CHANNEL> DEVICE void scan(const DeltaArgs& a) {
    __shared__ Token chunks[2][CHUNK];
    if (!begin(a.control)) return;
    const int head = blockIdx.y, key_head = head % a.key_heads, c = lane_channel();
    const auto copy = [&](float* to, const float* from) {
        if (c < a.width) copy_async(to + c, from + c);
        if (c >= a.width) store4(to + c, splat(0.0f));
    };
    const auto fetch = [&](int first) {
#pragma unroll
        for (int turn = 0; turn < CHUNK; turn += SCAN_THREADS / WARP) {
            const int i = turn + threadIdx.x / WARP, row = first + i;
            if (row >= a.rows) break;
            const size_t at = size_t(row) * a.heads + head;
            Token& token = chunks[first / CHUNK % 2][i];
            copy(token.inputs[QUERY], prepared(a, QUERY, row, key_head));
            copy(token.inputs[KEY], prepared(a, KEY, row, key_head));
            if (BY_CHANNEL) copy(token.decays, a.decays + at * a.width);
            if (c / DELTA_SCAN_CHANNELS == blockIdx.x) copy(token.inputs[VALUE], prepared(a, VALUE, row, head));
            if (c == 0) copy_async(&token.rates, a.rates + at);
        }
        commit_copies();
    };

    fetch(0);
    Share share(a, row_at(a.control, 0), head, blockIdx.x * DELTA_SCAN_CHANNELS);
    for (int first = 0; first < a.rows; first += CHUNK) {
        wait_for_copies<0>();
        __syncthreads();
        fetch(first + CHUNK);
        const Token* tokens = chunks[first / CHUNK % 2];
        float* raw = prepared(a, VALUE, first, head);
        if (first + CHUNK <= a.rows) {
            float2 partials[CHUNK];
#pragma unroll
            for (int i = 0; i < CHUNK; i++) partials[i] = share.advance<BY_CHANNEL>(tokens[i]);
            share.emit_all(partials, raw, a.out.width);
        } else {
#pragma unroll 1
            for (int i = 0; first + i < a.rows; i++) share.emit(share.advance<BY_CHANNEL>(tokens[i]), raw + i * a.out.width);
        }
    }
    share.store();
}

KERNEL(delta_scan, DeltaArgs, SCAN_THREADS, 2) { scan<false>(a); }
KERNEL(delta_scan_by_channel, DeltaArgs, SCAN_THREADS, 3) { scan<true>(a); }

// Grid: rows by runs of heads.
KERNEL(delta_finish, DeltaArgs, DELTA_WARPS * WARP, 4) {
    const int row = blockIdx.x, head = blockIdx.y * DELTA_WARPS + threadIdx.x / WARP;
    if (!begin(a.control) || head >= a.heads) return;
    const float4 raw = lane_channel() < a.width ? load4(prepared(a, VALUE, row, head) + lane_channel()) : splat(0.0f);
    finish_head(a, row, head, raw, output_factors(a, row, head));
}
