#pragma once

#include "common.h"

// The head leaves each segment's best in host memory, which settles a greedy pick.
enum { SEGMENT = 128 };
enum { SHORTLIST = 64, SAMPLER_THREADS = 1024 };
enum { NO_TOKEN = -1 };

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

// A block for each row.
typedef struct {
    Control control;
    PTR(const float) logits;
    int vocabulary;
    int limit;
    PTR(const Candidate) segments;
    // By row, the SHORTLIST likeliest ids, best first. The first is NO_TOKEN if they were not found.
    PTR(Candidate) lists;
} ShortlistArgs;

// As `Draw` in the back end's interface.
typedef struct {
    unsigned long long random;
    int row;
    float temperature;
    float top_p;
    float min_p;
    int token;
    int padding;
} Draw;

// A block for each draw, which is in host memory.
typedef struct {
    Control control;
    PTR(const float) logits;
    int vocabulary;
    int limit;
    PTR(Draw) draws;
} DrawArgs;
