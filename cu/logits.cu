// Sends the host what it needs to sample, in place of the whole vocabulary.

#include "device.cuh"

#include "args/logits.h"

// A NaN must reach the sampler, which stops the run for it as for infinity.
DEVICE float shown(float logit) { return logit == logit ? logit : INFINITY; }

// Grid: runs of segments by rows, with a warp for each segment.
KERNEL(best_of_segments, SegmentArgs, 512, 1) {
    __shared__ Candidate found[512 / WARP];
    if (!begin(a.control)) return;
    const int warps = blockDim.x / WARP, lane = threadIdx.x % WARP, segments = ceil_div(a.vocabulary, SEGMENT);
    const int start = (blockIdx.x * warps + threadIdx.x / WARP) * SEGMENT;
    const float* row = a.logits + size_t(blockIdx.y) * a.vocabulary;
    Candidate best{unsigned(start), __int_as_float(0xff800000)};
#pragma unroll
    for (int i = lane; i < SEGMENT; i += WARP) {
        const float logit = start + i < a.vocabulary ? shown(row[start + i]) : -INFINITY;
        if (logit > best.logit) best = {unsigned(start + i), logit};
    }
    for (int step = WARP / 2; step > 0; step /= 2) {
        const Candidate other{shuffle_xor(best.id, step), shuffle_xor(best.logit, step)};
        if (other.logit > best.logit || (other.logit == best.logit && other.id < best.id)) best = other;
    }
    if (lane == 0) found[threadIdx.x / WARP] = best;
    __syncthreads();
    // One warp writes them all, as each write crosses the bus.
    const int segment = blockIdx.x * warps + threadIdx.x;
    if (threadIdx.x < warps && segment < segments) a.best[blockIdx.y * segments + segment] = found[threadIdx.x];
}

// Integers that are higher for a likelier id, and for the lower one of a tie.
DEVICE uint64_t rank_of(unsigned id, float logit) {
    const uint32_t bits = __float_as_uint(logit + 0.0f);  // Both zeros alike.
    return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~id;
}

DEVICE uint64_t segment_rank(const ShortlistArgs& a, int segment) {
    const Candidate* best = a.segments + size_t(blockIdx.x) * ceil_div(a.vocabulary, SEGMENT) + segment;
    const int2 words = load_fresh(reinterpret_cast<const int2*>(best));
    return rank_of(words.x, __int_as_float(words.y));
}

// Each of SHORTLIST teams of threads finds the best of some segments, so that at least so many ids
// reach the least of those. Few others do, and only segments whose best does need a look.
KERNEL(shortlist, ShortlistArgs, SAMPLER_THREADS, 1) {
    constexpr int TEAM = SAMPLER_THREADS / SHORTLIST, ROOM = 4096;
    __shared__ uint64_t team_bests[SHORTLIST], ranks[ROOM];
    __shared__ int listed[ROOM / 2], listed_count, count;
    if (!begin(a.control)) return;
    const float* row = a.logits + size_t(blockIdx.x) * a.vocabulary;
    const int whole_segments = a.limit / SEGMENT;
    // Neighbouring segments go to different teams, as a vocabulary's likely ids are near each other.
    const int first = threadIdx.x % TEAM * SHORTLIST + threadIdx.x / TEAM;
    uint64_t best = 0, least = ~0ull;
    for (int segment = first; segment < whole_segments; segment += SAMPLER_THREADS) best = max(best, segment_rank(a, segment));
    for (int step = TEAM / 2; step > 0; step /= 2) best = max(best, shuffle_xor(best, step));
    if (threadIdx.x % TEAM == 0) team_bests[threadIdx.x / TEAM] = best;
    if (threadIdx.x == 0) listed_count = count = 0;
    __syncthreads();
    for (uint64_t team_best : team_bests) least = min(least, team_best);

    for (int segment = threadIdx.x; segment * SEGMENT < a.limit; segment += SAMPLER_THREADS) {
        if (segment_rank(a, segment) >= least) listed[atomicAdd(&listed_count, 1) % (ROOM / 2)] = segment;
    }
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < min(listed_count, ROOM / 2) * SEGMENT; i += SAMPLER_THREADS) {
        const int id = listed[i / SEGMENT] * SEGMENT + i % SEGMENT;
        const uint64_t rank = rank_of(id, shown(row[min(id, a.limit - 1)]));
        if (id < a.limit && rank >= least) ranks[atomicAdd(&count, 1) % ROOM] = rank;
    }
    __syncthreads();

    Candidate* const list = a.lists + blockIdx.x * SHORTLIST;
    if (count > ROOM || listed_count > ROOM / 2) {
        if (threadIdx.x == 0) list->id = unsigned(NO_TOKEN);
        return;
    }
    for (int i = threadIdx.x; i < count; i += SAMPLER_THREADS) {
        const uint64_t own = ranks[i];
        int place = 0;
        for (int other = 0; other < count; other++) place += ranks[other] > own;
        if (place < SHORTLIST) list[place] = {~unsigned(own), shown(row[~unsigned(own)])};
    }
}

// Picks one of the block's threads in proportion to its weight: the first to finish a race in which
// each takes an exponentially distributed time. Every thread must call it with the same `random`.
DEVICE int race(float weight, uint64_t random) {
    __shared__ int winner;
    uint64_t bits = random + 0x9e3779b97f4a7c15 * (threadIdx.x + 1);
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    const float uniform = fminf((uint32_t(bits >> 32) + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f);
    const float lead = weight > 0.0f ? logf(weight) - logf(-log1pf(-uniform)) : NO_SCORE;
    __syncthreads();
    if (threadIdx.x == 0) winner = SAMPLER_THREADS;
    if (lead == block_max(lead)) atomicMin(&winner, int(threadIdx.x));
    __syncthreads();
    return winner;
}

// Draws by rejection, so that nothing is sorted. A token that top-p cuts off takes all lighter
// ones with it, and the next draw is among those that remain.
KERNEL(draw, DrawArgs, SAMPLER_THREADS, 1) {
    __shared__ Draw draw;
    __shared__ int drawn;
    if (!begin(a.control)) return;
    if (threadIdx.x == 0) draw = a.draws[blockIdx.x];
    __syncthreads();
    const float* row = a.logits + size_t(draw.row) * a.vocabulary;
    const auto each_id = [&](auto take) {
#pragma unroll 8
        for (int id = threadIdx.x; id < a.limit; id += SAMPLER_THREADS) take(id, row[id]);
    };
    float top = NO_SCORE;
    each_id([&](int, float logit) { top = fmaxf(top, shown(logit)); });
    top = block_max(top);
    if (top == INFINITY || top == NO_SCORE) return;

    const float rate = fminf(1.44269504f / draw.temperature, 1e30f), min_p = fminf(draw.min_p, 1.0f);
    const auto weight_of = [&](float logit) { return fast_exp2((logit - top) * rate); };
    Candidate cut{0, -INFINITY};
    const auto weight_left = [&](int id, float logit) {
        const float weight = weight_of(logit);
        return weight >= min_p && (logit > cut.logit || (logit == cut.logit && id < cut.id)) ? weight : 0.0f;
    };
    float total = 0.0f, own = 0.0f;
    each_id([&](int id, float logit) { total += weight_of(logit), own += weight_left(id, logit); });
    total = block_sum(total);

    constexpr uint64_t TURN = 0xd1342543de82ef95;
    for (uint64_t random = draw.random;; random += 2 * TURN) {
        // First a thread's ids, and then one of those.
        const int id = race(own, random) + threadIdx.x * SAMPLER_THREADS;
        if (threadIdx.x == race(id < a.limit ? weight_left(id, row[id]) : 0.0f, random + TURN)) drawn = id;
        __syncthreads();
        if (draw.top_p >= 1.0f) break;
        cut = {unsigned(drawn), row[drawn]};
        own = 0.0f;
        each_id([&](int other, float logit) { own += weight_left(other, logit); });
        const float heavier = block_sum(own);
        if (heavier == 0.0f || heavier < draw.top_p * total) break;
    }
    if (threadIdx.x == 0) a.draws[blockIdx.x].token = drawn;
}
