// Extends a history after a prefill step. Grid: rows by runs of channels.

#include "history.cuh"

KERNEL(remember, RememberArgs, 256, 1) {
    if (!begin(a.control)) return;
    const int c = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (c < a.history.x.width) remember_input(a.history, row_at(a.control, blockIdx.x), c);
}
