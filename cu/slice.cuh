// Reading parts of values.
#pragma once

#include "device.cuh"

#include "args/slice.h"

DEVICE const float* head_of(const Strided& x, size_t row, int head) {
    return x.start + row * x.row_stride + head * x.head_stride;
}
