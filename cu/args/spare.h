#pragma once

#include "experts.h"

// One layer's picks, for a card that holds a fixed set of experts beside the main card's cache.
typedef struct {
    Control control;
    PTR(const float) picks;
    PTR(const unsigned long long) directory;  // This bank's slot addresses, 0 for those elsewhere.
    PTR(ExpertJob) jobs;
    PTR(int) pairs;
    PTR(const float) outputs;
    PTR(float) host_outputs;
    SlotLayout layout;
    int top_k;
    int pair_count;
    int width;
} SpareArgs;
