// Inputs that are read at earlier positions too. A thread takes four channels.
#pragma once

#include "rows.cuh"
#include "slice.cuh"

#include "args/history.h"

DEVICE float* history_row(const History& h, unsigned position) { return h.ring + size_t(position % h.kept) * h.x.width; }

// Rows before the step, which starts at `position`, are negative.
DEVICE float4 input_at(const History& h, int position, int row, int c) {
    if (position + row < 0) return splat(0.0f);
    return load4((row < 0 ? history_row(h, position + row) : head_of(h.x, row, 0)) + c);
}

// The ring has room for a decode step beside the rows that it reads, so there this may run with
// `input_at` in any order. A longer step must do its reading first.
DEVICE void remember_input(const History& h, int position, int row, int c) {
    store4(history_row(h, position + row) + c, input_at(h, position, row, c));
}
