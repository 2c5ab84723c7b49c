// What the router shares with the kernels that fetch its misses.
#pragma once

#include "rows.cuh"

#include "args/experts.h"

DEVICE void point_at_slot(ExpertJob& job, const SlotLayout& layout, int expert, const uint8_t* slot) {
#pragma unroll
    for (int role = 0; role < 3; role++) {
        const uint32_t in_file = layout.file_offsets[role] + expert * layout.file_strides[role];
        job.matrices[role] = slot + layout.part_starts[role] + (in_file & 0xff0);
    }
}

template <class T> DEVICE void publish(T* address, T value) { *static_cast<volatile T*>(address) = value; }
