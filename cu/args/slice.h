#pragma once

#include "common.h"

// `width` channels of each head of each row.
typedef struct {
    PTR(const float) start;
    int row_stride;
    int head_stride;
    int width;
} Strided;

enum { MAX_CONCAT_PARTS = 4 };

typedef struct {
    Control control;
    Strided parts[MAX_CONCAT_PARTS];
    int head_width;
    Rows out;
} ConcatArgs;
