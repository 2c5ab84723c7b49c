// What a spare card runs before and after the products of the experts that it holds.

#include "mailbox.cuh"

#include "args/spare.h"

// A thread and a job for each pair. The job is empty if the pair's expert is elsewhere.
KERNEL(spare_jobs, SpareArgs, 256, 1) {
    const int pair = blockIdx.x * blockDim.x + threadIdx.x;
    if (!begin(a.control) || pair >= a.pair_count) return;
    const int expert = int(a.picks[pair / a.top_k * 2 * a.top_k + pair % a.top_k]);
    const uint8_t* slot = reinterpret_cast<const uint8_t*>(a.directory[expert]);
    ExpertJob job{{}, pair, slot ? 1 : 0};
    if (slot) point_at_slot(job, a.layout, expert, slot);
    a.jobs[pair] = job;
    a.pairs[pair] = pair;
}

// A block for each pair. The slots of other pairs belong to the CPU lane or to other cards.
KERNEL(spare_outputs, SpareArgs, 256, 1) {
    if (!begin(a.control) || a.jobs[blockIdx.x].count == 0) return;
    const size_t start = size_t(blockIdx.x) * a.width;
    for (int i = 4 * threadIdx.x; i < a.width; i += 4 * blockDim.x) {
        store4(a.host_outputs + start + i, load4(a.outputs + start + i));
    }
}
