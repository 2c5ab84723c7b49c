#pragma once

#include "history.h"

typedef struct {
    History input;
    PTR(const float) taps;  // `length` for each channel, the last for the present row.
    int length;
} Filter;

// out = add + x + filter(x)
typedef struct {
    Control control;
    Filter filter;
    PTR(const float) add;
    int remembers;  // Whether to extend the history too.
    Rows out;
} ConvolveArgs;
