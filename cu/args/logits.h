#pragma once

#include "common.h"

// The host finds the likeliest ids from each segment's best, and fetches only the segments that
// can hold them.
enum { SEGMENT = 128, MAX_GATHERED = 128 };

typedef struct {
    unsigned id;
    float logit;
} Candidate;

typedef struct {
    Control control;
    PTR(const float) logits;
    int vocabulary;
    PTR(Candidate) best;  // By row, then segment.
} SegmentArgs;

typedef struct {
    Control control;
    PTR(const float) row;
    int vocabulary;
    PTR(float) out;
    unsigned short segments[MAX_GATHERED];
} GatherArgs;
