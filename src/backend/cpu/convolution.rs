//! Short causal convolutions.

use super::Context;
use super::history::{self, Past};
use super::rows::{self, each_row, scale_and_add};
use super::simd::vectorized;
use crate::plan::{Convolution, Convolve};

pub fn convolve(cx: &mut Context, op: &Convolve) {
    let (x, width) = (cx.values.read(op.convolution.x.x), op.out.width);
    let (add, out) = (op.add.map(|add| cx.values.read(add)), cx.values.write(op.out));
    run(cx, &op.convolution, out, |row, out| {
        scale_and_add(out, 1.0, Some(rows::row(x, row, width)));
        scale_and_add(out, 1.0, add.map(|add| rows::row(add, row, width)));
    });
}

/// Convolves the step's rows into `out`, calls `finish(index, row)` on each, and extends the history.
pub fn run(
    cx: &mut Context,
    convolution: &Convolution,
    out: &mut [f32],
    finish: impl Fn(usize, &mut [f32]) + Sync,
) {
    let &Convolution { x: slice, length, .. } = convolution;
    let (x, taps) = (cx.values.read(slice.x), cx.weights.floats(convolution.taps));
    let (spans, states) = (cx.spans, &*cx.states);
    each_row(cx.workers, out, slice.width, |row, out| {
        let span = spans.of_row(row);
        let (past, end) =
            (Past::new((slice, x), span, states, convolution.history), span.position_of(row) + 1);
        out.fill(0.0);
        for tap in 0..length {
            let Some(position) = (end + tap).checked_sub(length) else { continue };
            add_tap(out, past.at(position), &taps[tap..], length);
        }
        finish(row, out);
    });
    history::extend(cx, convolution.history, slice, x);
}

vectorized! {
    fn add_tap(sums: &mut [f32], input: &[f32], taps: &[f32], stride: usize) {
        for ((sum, x), tap) in sums.iter_mut().zip(input).zip(taps.iter().step_by(stride)) {
            *sum = tap.mul_add(*x, *sum);
        }
    }
}
