#pragma once

#include "common.h"

enum { MAX_BLEND_INPUTS = 24 };

typedef struct {
    Control control;
    PTR(const float) inputs[MAX_BLEND_INPUTS];
    int count;
    PTR(const float) query;
    float eps;
    Rows out;
} BlendArgs;
