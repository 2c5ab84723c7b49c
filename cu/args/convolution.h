#pragma once

#include "slice.h"

typedef struct {
    Strided x;
    PTR(const float) taps;  // `length` for each channel, the last for the present row.
    PTR(float) history;     // A ring: the input at position p is row p % kept.
    int length;
    int kept;
} Filter;

// out = add + x + filter(x)
typedef struct {
    Control control;
    Filter filter;
    PTR(const float) add;
    int remembers;  // Whether to extend the history too.
    Rows out;
} ConvolveArgs;

typedef struct {
    Control control;
    Filter filter;
    int first_row;
} RememberArgs;
