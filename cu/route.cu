// Picks experts, a warp to a row, and in decode looks them up and posts them to the host.

#include "activation.cuh"
#include "mailbox.cuh"

// Integers that order as the floats do. NaN ranks last, so picks are valid whatever the weights hold.
DEVICE int rank_key(float x) {
    const int bits = __float_as_int(fmaxf(x, NO_SCORE) + 0.0f);
    return bits ^ (bits >> 31 & INT32_MAX);
}

DEVICE float key_value(int key) { return __int_as_float(key ^ (key >> 31 & INT32_MAX)); }

// One row's logits, as scores.
struct Scores {
    const float* logits;  // Null where all are 0.
    int scoring;
    bool raw;  // Renormalizing cancels the softmax's denominator, so then the logits serve.
    float top = NO_SCORE, total = 0.0f;

    DEVICE Scores(const RouteArgs& a, size_t row)
        : logits(a.logits ? a.logits + row * a.experts : nullptr),
          scoring(a.scoring),
          raw(scoring == SCORING_SOFTMAX && a.normalize && !a.bias && !a.groups && !a.given) {
        if (scoring != SCORING_SOFTMAX || raw) return;
        for (int e = threadIdx.x % WARP; e < a.experts; e += WARP) top = fmaxf(top, logit(e));
        top = lanes_max(top);
        for (int e = threadIdx.x % WARP; e < a.experts; e += WARP) total += portable_exp(logit(e) - top);
        total = lanes_sum(total);
    }

    DEVICE float logit(int expert) const { return logits ? logits[expert] : 0.0f; }

    DEVICE float of(float logit) const {
        if (raw) return logit;
        if (scoring == SCORING_SOFTMAX) return portable_exp(logit - top) / total;
        return scoring == SCORING_SIGMOID ? sigmoid(logit) : sqrtf(softplus(logit));
    }
};

// Gives the lowest key to the experts outside the best groups.
DEVICE void drop_groups(const RouteArgs& a, int* keys, float* totals) {
    const int size = a.experts / a.groups, lane = threadIdx.x % WARP;
    __syncwarp();
    for (int group = lane; group < a.groups; group += WARP) {
        int best = INT32_MIN, second = INT32_MIN;
        for (int e = group * size; e < (group + 1) * size; e++) {
            second = max(second, min(best, keys[e]));
            best = max(best, keys[e]);
        }
        totals[group] = key_value(best) + key_value(second);
    }
    __syncwarp();
    for (int group = lane; group < a.groups; group += WARP) {
        int rank = 0;
        for (int i = 0; i < a.groups; i++) rank += totals[i] > totals[group] || (totals[i] == totals[group] && i < group);
        for (int e = group * size; rank >= a.used_groups && e < (group + 1) * size; e++) keys[e] = rank_key(NO_SCORE);
    }
    __syncwarp();
}

// Returns the i-th best expert to lane i. A lane looks after every 32nd key.
DEVICE int choose(const RouteArgs& a, const Scores& scores, int* keys) {
    const int lane = threadIdx.x % WARP;
    // Loads come first and alone, so that they are all in flight together.
#pragma unroll 8
    for (int e = lane; e < a.experts; e += WARP) keys[e] = __float_as_int(scores.logit(e));
#pragma unroll 2
    for (int e = lane; e < a.experts; e += WARP) {
        keys[e] = rank_key(scores.of(__int_as_float(keys[e])) + (a.bias ? a.bias[e] : 0.0f));
    }
    if (a.groups) drop_groups(a, keys, reinterpret_cast<float*>(keys + a.experts));

    int chosen = 0;
#pragma unroll 1
    for (int rank = 0; rank < a.top_k; rank++) {
        int best = INT32_MIN, expert = 0;
#pragma unroll 4
        for (int e = lane; e < a.experts; e += WARP) {
            if (keys[e] > best) best = keys[e], expert = e;
        }
        expert = -warp_max(best == warp_max(best) ? -expert : INT32_MIN);
        if (expert % WARP == lane) keys[expert] = INT32_MIN;
        if (rank == lane) chosen = expert;
    }
    return chosen;
}

// A softmax of the logarithms of sigmoid scores, with a lane for each pick and then each shared
// expert. Stores the latter's weights, and returns the former's before their scale.
DEVICE float weigh_beside_shared(const RouteArgs& a, size_t row, float pick_logit) {
    const int shared = int(threadIdx.x % WARP) - a.top_k;
    const bool is_shared = shared >= 0 && shared < a.shared;
    const float logit = is_shared ? a.shared_logits[row * a.shared + shared] : pick_logit;
    const float logarithm = shared < a.shared ? -softplus(-logit) : NO_SCORE;
    const float score = portable_exp(logarithm - lanes_max(logarithm)), weight = score / lanes_sum(score);
    if (is_shared) a.shared_weights[row * a.shared + shared] = weight * a.scale;
    return weight;
}

// Leaves a row's picks in `chosen` and in the output.
DEVICE void pick(const RouteArgs& a, size_t row, int* keys, int* chosen) {
    const int lane = threadIdx.x % WARP;
    const bool mine = lane < a.top_k;
    const Scores scores(a, row);
    const size_t at = row * 2 * a.top_k + (mine ? lane : 0);
    const int expert = a.given ? int(a.given[at]) : choose(a, scores, keys);
    float weight = scores.of(scores.logit(expert));
    if (a.given) weight *= a.given[at + a.top_k];
    if (scores.raw) weight = portable_exp(weight - shuffle(weight, 0));
    if (a.shared) weight = weigh_beside_shared(a, row, scores.logit(expert));
    else if (a.normalize) weight /= fmaxf(lanes_sum(mine ? weight : 0.0f), 0x1p-14f);
    if (!mine) return;
    chosen[lane] = expert;
    a.picks[at] = expert;
    a.picks[at + a.top_k] = weight * a.scale;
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

// In decode, one block has all the rows and a thread for every pair.
KERNEL(route, RouteArgs, MAX_PAIRS, 1) {
    __shared__ int chosen[MAX_PAIRS];
    __shared__ int misses;
    if (a.bias && 32 * threadIdx.x < a.experts) prefetch(a.bias + 32 * threadIdx.x);
    if (a.directory && 16 * threadIdx.x < a.experts) prefetch(a.directory + 16 * threadIdx.x);
    if (!begin(a.control)) return;
    if (threadIdx.x == 0) misses = 0;
    const int warp = threadIdx.x / WARP;
    int* keys = reinterpret_cast<int*>(shared_memory()) + warp * (a.experts + a.groups);
    for (int i = warp; i < a.rows_per_block && warp < a.picking_warps; i += a.picking_warps) {
        pick(a, size_t(blockIdx.x) * a.rows_per_block + i, keys, chosen + i * a.top_k);
    }
    __syncthreads();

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
