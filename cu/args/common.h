// Kernel arguments are declared once, here and beside this file; bindgen makes the Rust twins.
#pragma once

#ifdef __cplusplus
#define PTR(T) T*
#else
#define PTR(T) unsigned long long
#endif

enum {
    ROW_TENTATIVE = 1,  // Its span may be taken back.
    ROW_IDLE = 2,       // It pads the step to a graph's size, and must change no state.
};

// Where one row of a step is in its sequence.
typedef struct {
    int position;
    int span_start;  // The position of the first row that its sequence has in this step.
    int span_end;
    unsigned short slot;
    unsigned short flags;
} RowInfo;

// What the host sends up with each step. A `RowInfo` for each row follows it.
typedef struct {
    int halt;
    unsigned serial;  // Of the step. Never 0, which is what a mailbox starts with.
    int live_rows;    // Those before the idle ones.
    int padding;
} Header;

// The first field of every kernel's arguments.
typedef struct {
    PTR(const RowInfo) rows;  // From the launch's first row on.
    PTR(int) halt;            // One more than the op that halted the step. Null where none can.
    PTR(unsigned long long) stamp;  // For a profile: when the kernel's inputs were ready.
} Control;

// A state's part of each page or slot. Block `id` is at `first + id * stride`.
typedef struct {
    PTR(unsigned char) first;
    long long stride;
} Blocks;

// What goes with 32 activation codes: value = scale * code.
typedef struct {
    float scale;
    short sums[2];  // Of each half's codes.
} GroupScale;

// Rows of activations, in the forms that their readers want. Unwanted ones are null.
typedef struct {
    PTR(float) floats;
    PTR(signed char) q8;
    PTR(GroupScale) q8_scales;
    PTR(unsigned short) f16;  // Rows are padded with zeros to a multiple of F16_STEP.
    PTR(float) f16_scales;    // One a row: value = scale * half.
    int width;
} Rows;

enum { F16_STEP = 128 };

// The most rows that a sequence has in a decode step, and that a decode product takes at once.
enum { SPAN_ROWS = 16, DECODE_TILE_INPUTS = 16 };

// One expert's work in a launch: entries `first` to `first + count` of a list of pairs. A pair is
// `row * top_k + pick`.
typedef struct {
    PTR(const unsigned char) matrices[3];
    int first;
    int count;
} ExpertJob;
