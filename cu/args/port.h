#pragma once

#include "common.h"

typedef struct {
    Control control;
    PTR(const float) ring;  // Position p is row p % kept.
    int kept;
    Rows out;
} ImportArgs;
