// Takes in the rows that the host has left in a ring. Grid: rows by runs of channels.

#include "rows.cuh"

#include "args/port.h"

KERNEL(import_rows, ImportArgs, 256, 1) {
    if (!begin(a.control)) return;
    const int c = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    const size_t row = blockIdx.x, from = (*a.control.position + row) % a.kept, width = a.out.width;
    if (c < a.out.width) store4(a.out.floats + row * width + c, load4(a.ring + from * width + c));
}
