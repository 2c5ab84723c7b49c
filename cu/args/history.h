#pragma once

#include "slice.h"

// An input that is read at earlier positions too.
typedef struct {
    Strided x;
    Blocks rings;  // In each slot, the input at position p is row p % kept.
    int kept;
} History;

typedef struct {
    Control control;
    History history;
} RememberArgs;
