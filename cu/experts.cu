// Routing, and the GPU's side of the mailbox through which it asks the host for missing experts.

#include "activation.cuh"
#include "rows.cuh"

#include "args/experts.h"

DEVICE void point_at_slot(Job& job, const SlotLayout& layout, int expert, const uint8_t* slot) {
#pragma unroll
    for (int role = 0; role < 3; role++) {
        const uint32_t in_file = layout.file_offsets[role] + expert * layout.file_strides[role];
        job.matrices[role] = slot + layout.part_starts[role] + (in_file & 0xff0);
    }
}

template <class T> DEVICE void publish(T* address, T value) { *static_cast<volatile T*>(address) = value; }

// Gives the lowest key to the experts outside the best groups.
DEVICE void drop_groups(const RouteArgs& a, float* keys, float* totals) {
    const int size = a.experts / a.groups;
    for (int group = threadIdx.x; group < a.groups; group += blockDim.x) {
        float best = NO_SCORE, second = NO_SCORE;
        for (int e = group * size; e < (group + 1) * size; e++) {
            second = fmaxf(second, fminf(best, keys[e]));
            best = fmaxf(best, keys[e]);
        }
        totals[group] = best + second;
    }
    __syncthreads();
    for (int e = threadIdx.x; e < a.experts; e += blockDim.x) {
        const int group = e / size;
        int rank = 0;
        for (int i = 0; i < a.groups; i++) rank += totals[i] > totals[group] || (totals[i] == totals[group] && i < group);
        if (rank >= a.used_groups) keys[e] = NO_SCORE;
    }
    __syncthreads();
}

// Each expert counts those that beat it, which takes one pass where repeated maxima would take
// `top_k`.
DEVICE void choose(const RouteArgs& a, const float* keys, const float* scores, int* chosen, float* weights) {
    for (int e = threadIdx.x; e < a.experts; e += blockDim.x) {
        const float key = keys[e];
        const auto beats = [&](float other, int index) { return int(other > key || (other == key && index < e)); };
        int rank = 0;
#pragma unroll 8
        for (int i = 0; i < a.experts; i += 4) {
            const float4 k = load4(keys + i);
            rank += beats(k.x, i) + beats(k.y, i + 1) + beats(k.z, i + 2) + beats(k.w, i + 3);
        }
        if (rank < a.top_k) chosen[rank] = e, weights[rank] = scores[e];
    }
}

DEVICE float lone_score(int scoring, float logit) {
    return scoring == SCORING_SIGMOID ? sigmoid(logit) : sqrtf(softplus(logit));
}

// Leaves a row's picks in `chosen` and in the output.
DEVICE void pick(const RouteArgs& a, size_t row, int* chosen) {
    __shared__ float weights[MAX_TOP_K];
    const int padded = ceil_div(a.experts, 4) * 4;
    float* keys = reinterpret_cast<float*>(shared_memory());
    float* scores = keys + padded;
    const auto logit_of = [&](int e) { return a.logits ? a.logits[row * a.experts + e] : 0.0f; };
    const bool softmax = a.scoring == SCORING_SOFTMAX;
    // Renormalizing cancels the softmax's denominator, so then the logits rank the experts.
    const bool raw = softmax && a.normalize && !a.bias && !a.groups && !a.given;

    float top = NO_SCORE, total = 0.0f;
    if (softmax && !raw) {
        for (int e = threadIdx.x; e < a.experts; e += blockDim.x) top = fmaxf(top, logit_of(e));
        top = block_max(top);
        for (int e = threadIdx.x; e < a.experts; e += blockDim.x) total += portable_exp(logit_of(e) - top);
        total = block_sum(total);
    }
    for (int e = threadIdx.x; e < padded; e += blockDim.x) {
        const bool real = e < a.experts;
        const float logit = real ? logit_of(e) : 0.0f, bias = real && a.bias ? a.bias[e] : 0.0f;
        scores[e] = raw ? logit : softmax ? portable_exp(logit - top) / total : lone_score(a.scoring, logit);
        // NaN ranks last, so that picks are valid indices whatever the weights hold.
        keys[e] = real ? fmaxf(scores[e] + bias, NO_SCORE) : 2 * NO_SCORE;
    }
    __syncthreads();
    if (a.groups) drop_groups(a, keys, scores + padded);
    if (!a.given) {
        choose(a, keys, scores, chosen, weights);
    } else if (threadIdx.x < a.top_k) {
        const float* given = a.given + row * 2 * a.top_k + threadIdx.x;
        chosen[threadIdx.x] = int(given[0]);
        weights[threadIdx.x] = given[a.top_k] * scores[int(given[0])];
    }
    __syncthreads();
    if (threadIdx.x >= WARP) return;
    const bool mine = threadIdx.x < a.top_k;
    float weight = !mine ? 0.0f : raw ? portable_exp(weights[threadIdx.x] - weights[0]) : weights[threadIdx.x];
    if (a.normalize) weight /= fmaxf(lanes_sum(weight), 0x1p-14f);
    if (mine) {
        a.picks[row * 2 * a.top_k + threadIdx.x] = chosen[threadIdx.x];
        a.picks[(row * 2 + 1) * a.top_k + threadIdx.x] = weight * a.scale;
    }
}

// Groups the pairs into a job for each distinct expert. Returns whether this thread's job missed.
DEVICE bool make_jobs(const RouteArgs& a, const int* chosen, int pairs) {
    const int pair = threadIdx.x;
    if (pair >= pairs) return false;
    const int expert = chosen[pair];
    const uint8_t* slot = reinterpret_cast<const uint8_t*>(a.directory[expert]);
    int first = 0, count = 0, before = 0;
    for (int other = 0; other < pairs; other++) {
        first += chosen[other] < expert;
        count += chosen[other] == expert;
        before += chosen[other] == expert && other < pair;
    }
    a.pairs[first + before] = pair;
    Job job{{}, first, before == 0 ? count : 0};
    point_at_slot(job, a.layout, expert, slot);
    a.jobs[pair] = job;
    return before == 0 && !slot;
}

// In decode the block has a thread for every pair.
KERNEL(route, RouteArgs, 1024, 1) {
    __shared__ int chosen[MAX_PAIRS];
    __shared__ int misses;
    if (a.bias && 32 * threadIdx.x < a.experts) prefetch(a.bias + 32 * threadIdx.x);
    if (a.directory && 16 * threadIdx.x < a.experts) prefetch(a.directory + 16 * threadIdx.x);
    if (!begin(a.control)) return;
    if (threadIdx.x == 0) misses = 0;
    for (int i = 0; i < a.rows_per_block; i++) pick(a, size_t(blockIdx.x) * a.rows_per_block + i, chosen + i * a.top_k);

    const int pairs = a.rows_per_block * a.top_k;
    if (a.jobs && make_jobs(a, chosen, pairs)) atomicAdd(&misses, 1);
    if (a.log && threadIdx.x < pairs) a.log[threadIdx.x] = chosen[threadIdx.x];
    if (!a.mailbox) return;
    __syncthreads();
    if (threadIdx.x < pairs) a.mailbox->picks[threadIdx.x] = chosen[threadIdx.x];
    if (misses > 0 && a.host_x) {
        for (int i = 4 * threadIdx.x; i < a.x_floats; i += 4 * blockDim.x) store4(a.host_x + i, load4(a.x + i));
    }
    __syncthreads();
    if (threadIdx.x > 0) return;
    if (a.jobs) a.relay->misses = misses, a.relay->executed = a.relay->progress = a.relay->lane_pair_count = 0;
    const uint32_t sequence = *a.sequence;
    __threadfence_system();
    publish(&a.mailbox->posted, sequence);
}

// Turns the rest of the step into no-ops, and tells the host where to resume.
DEVICE void halt(const FetchArgs& a, int reason, int executed) {
    *a.halt = {reason, a.op, executed};
    *a.control.halt = a.op + 1;
}

DEVICE Order load_order(const Order* order) {
    const uint4 addresses = load_fresh(reinterpret_cast<const uint4*>(order));
    const int4 rest = load_fresh(reinterpret_cast<const int4*>(order) + 1);
    const auto address = [](uint32_t low, uint32_t high) { return reinterpret_cast<uint8_t*>(uint64_t(high) << 32 | low); };
    return {address(addresses.x, addresses.y), address(addresses.z, addresses.w), rest.x, rest.y, rest.z, rest.w};
}

// Makes the jobs and the directory what they will be once the order is carried out.
DEVICE void record(const FetchArgs& a, const Order& order) {
    Job& job = a.jobs[order.job];
    if (order.flags & ORDER_LANE) {
        const int first = atomicAdd(&a.relay->lane_pair_count, job.count);
        for (int i = 0; i < job.count; i++) a.relay->lane_pairs[first + i] = a.pairs[job.first + i];
        job.count = 0;
        return;
    }
    point_at_slot(job, a.layout, order.expert, order.target);
    if (order.evicted >= 0) a.directory[order.evicted] = 0;
    if (order.flags & ORDER_CACHE) a.directory[a.first_expert + order.expert] = reinterpret_cast<uint64_t>(order.target);
}

// One warp polls the host, and passes its orders on through device memory.
DEVICE void relay_orders(const FetchArgs& a, int misses) {
    const uint32_t sequence = *a.sequence;
    const uint64_t start = nanoseconds();
    int relayed = a.relay->executed, reason = 0;
    while (relayed < misses && !reason) {
        uint32_t progress = 0;
        if (threadIdx.x == 0) {
            const uint64_t answer = load_fresh(&a.mailbox->progress);
            progress = answer >> 32 == sequence ? uint32_t(answer) : 0;
            if (progress & PROGRESS_CLOSED) reason = HALT_DECLINED;
            else if (nanoseconds() - start > a.patience_ns) reason = HALT_TIMEOUT;
        }
        const int posted = shuffle(progress, 0) & PROGRESS_COUNT;
        reason = shuffle(reason, 0);
        if (posted <= relayed) {
            pause_briefly();
            continue;
        }
        __threadfence_system();
        for (int i = relayed + threadIdx.x; i < posted; i += WARP) a.relay->orders[i] = load_order(&a.mailbox->orders[i]);
        __threadfence();
        __syncwarp();
        if (threadIdx.x == 0) publish(&a.relay->progress, uint32_t(posted));
        for (int i = relayed + threadIdx.x; i < posted; i += WARP) record(a, a.relay->orders[i]);
        relayed = posted;
    }
    if (threadIdx.x > 0) return;
    publish(&a.relay->progress, uint32_t(relayed | PROGRESS_CLOSED));
    if (relayed < misses) halt(a, reason, relayed);
}

DEVICE void carry_out(const FetchArgs& a, const Order& order) {
    constexpr int AT_ONCE = 4;
    uint4* source = reinterpret_cast<uint4*>(order.source);
    uint4* target = reinterpret_cast<uint4*>(order.target);
    const int words = a.slot_bytes / 16, threads = (gridDim.x - 1) * blockDim.x;
    for (int first = (blockIdx.x - 1) * blockDim.x + threadIdx.x; first < words; first += AT_ONCE * threads) {
        uint4 incoming[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i * threads < words) incoming[i] = load_fresh(source + first + i * threads);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int word = first + i * threads;
            if (word >= words) break;
            if (order.flags & ORDER_WRITE_BACK) source[word] = target[word];
            target[word] = incoming[i];
        }
    }
    if (order.flags & ORDER_WRITE_BACK) __threadfence_system();
}

// Brings in a layer's misses, each as it arrives. Block 0 waits for the host and the others copy.
// A halt by this very launch stops no block, as the orders before it must still be carried out.
KERNEL(fetch_experts, FetchArgs, 256, 1) {
    __shared__ uint32_t progress;
    release_next_kernel();
    await_previous(a.control);
    const int misses = a.relay->misses, halted = *a.control.halt;
    if (misses == 0 || (halted && halted != a.op + 1)) return;
    if (blockIdx.x == 0) {
        if (threadIdx.x < WARP) relay_orders(a, misses);
        return;
    }
    for (int done = a.relay->executed;;) {
        __syncthreads();
        if (threadIdx.x == 0) {
            uint32_t seen;
            while (seen = load_fresh(&a.relay->progress), int(seen) <= done) pause_briefly();
            __threadfence();
            progress = seen;
        }
        __syncthreads();
        for (; done < int(progress & PROGRESS_COUNT); done++) {
            const Order order = load_order(&a.relay->orders[done]);
            if (!(order.flags & ORDER_LANE)) carry_out(a, order);
        }
        if (progress & PROGRESS_CLOSED) return;
    }
}

// One block waits for the CPU lane, and puts its outputs where the GPU would have.
KERNEL(collect_lane, FetchArgs, 1024, 1) {
    __shared__ bool arrived;
    if (!begin(a.control)) return;
    const int pairs = a.relay->lane_pair_count;
    if (pairs == 0) return;
    __syncthreads();  // Every thread has passed the halt flag before one can set it.
    if (threadIdx.x == 0) {
        const uint32_t sequence = *a.sequence;
        const uint64_t start = nanoseconds();
        while (arrived = load_fresh(&a.mailbox->lane_done) == sequence, !arrived && nanoseconds() - start <= a.patience_ns) {
            pause_briefly();
        }
        if (!arrived) halt(a, HALT_TIMEOUT, a.relay->misses);
        __threadfence_system();
    }
    __syncthreads();
    if (!arrived) return;
    const int words = a.width / 4;
    constexpr int AT_ONCE = 4;
    for (int first = threadIdx.x; first < pairs * words; first += AT_ONCE * blockDim.x) {
        size_t at[AT_ONCE];
        float4 y[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int word = first + i * blockDim.x;
            if (word >= pairs * words) break;
            at[i] = size_t(a.relay->lane_pairs[word / words]) * a.width + word % words * 4;
            y[i] = load_fresh(reinterpret_cast<const float4*>(a.host_outputs + at[i]));
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i * blockDim.x < pairs * words) store4(a.outputs + at[i], y[i]);
        }
    }
}
