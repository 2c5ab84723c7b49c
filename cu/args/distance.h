#pragma once

#include "common.h"

enum { DISTANCE_HEADS = 8, DISTANCE_THREADS = 256 };

typedef struct {
    Control control;
    PTR(const float) q;
    PTR(const float) mix;       // By row, head and profile.
    PTR(const float) profiles;  // By profile and distance.
    int heads;
    int head_width;
    int profile_count;
    int extent;
    float floor;
    float rate;
    PTR(float) sharpened_q;
    PTR(float) table;  // By row, head and distance.
} DistanceArgs;
