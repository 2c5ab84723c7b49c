// Kernel arguments are declared once, here and beside this file; bindgen makes the Rust twins.
#pragma once

#ifdef __cplusplus
#define PTR(T) T*
#else
#define PTR(T) unsigned long long
#endif

// The first field of every kernel's arguments.
typedef struct {
    PTR(const int) position;  // Of the step's first row.
    PTR(int) halt;            // One more than the op that halted the step. Null where none can.
    PTR(unsigned long long) stamp;  // For a profile: when the kernel's inputs were ready.
} Control;

// What goes with 32 activation codes: value = scale * code.
typedef struct {
    float scale;
    short sums[2];  // Of each half's codes.
} GroupScale;

// Rows of activations, in the forms that their readers want. Unwanted ones are null.
typedef struct {
    PTR(float) floats;
    PTR(signed char) codes;
    PTR(GroupScale) scales;
    PTR(unsigned short) halves;  // Rows are padded with zeros to a multiple of HALVES_STEP.
    PTR(float) half_scales;      // One a row: value = scale * half.
    int width;
} Rows;

enum { HALVES_STEP = 128 };

// One expert's work in a launch: entries `first` to `first + count` of a list of pairs. A pair is
// `row * top_k + pick`.
typedef struct {
    PTR(const unsigned char) matrices[3];
    int first;
    int count;
} Job;
