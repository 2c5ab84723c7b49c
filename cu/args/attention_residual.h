#pragma once

#include "common.h"

enum { MAX_RESIDUALS = 24 };

typedef struct {
    Control control;
    PTR(const float) inputs[MAX_RESIDUALS];
    int count;
    PTR(const float) query;
    float eps;
    Rows out;
} AttentionResidualArgs;
