// Inputs that are read at earlier positions too. A thread takes four channels.
#pragma once

#include "rows.cuh"
#include "slice.cuh"

#include "args/history.h"

DEVICE float* history_row(const History& h, const Row& row, unsigned position) {
    return reinterpret_cast<float*>(block_at(h.rings, row.slot)) + size_t(position % h.kept) * h.x.width;
}

// The input `back` positions before a row. It is zero before the sequence's start.
DEVICE float4 input_at(const History& h, const Row& row, int back, int c) {
    const int position = row.position - back;
    if (position < 0) return splat(0.0f);
    return load4((position < row.span_start ? history_row(h, row, position) : head_of(h.x, row.index - back, 0)) + c);
}

// The ring has room for a decode span beside the rows that it reads, so there this may run with
// `input_at` in any order. A longer span must do its reading first.
DEVICE void remember_input(const History& h, const Row& row, int c) {
    if (row.is_idle() || row.span_end - row.position > h.kept) return;
    store4(history_row(h, row, row.position) + c, input_at(h, row, 0, c));
}
