//! Short causal convolutions.

use super::Context;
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
    let (history, width, first) =
        (cx.states.floats_mut(convolution.history), slice.width, cx.position);
    let kept = history.len() / width;
    each_row(cx.workers, out, width, |row, out| {
        out.fill(0.0);
        for tap in 0..length {
            let Some(position) = (first + row + 1 + tap).checked_sub(length) else { continue };
            let input = match position.checked_sub(first) {
                Some(row) => &x[slice.floats(row, 0)],
                None => rows::row(history, position % kept, width),
            };
            add_tap(out, input, &taps[tap..], length);
        }
        finish(row, out);
    });
    for row in cx.rows.saturating_sub(kept)..cx.rows {
        history[(first + row) % kept * width..][..width].copy_from_slice(&x[slice.floats(row, 0)]);
    }
}

vectorized! {
    fn add_tap(sums: &mut [f32], input: &[f32], taps: &[f32], stride: usize) {
        for ((sum, x), tap) in sums.iter_mut().zip(input).zip(taps.iter().step_by(stride)) {
            *sum = tap.mul_add(*x, *sum);
        }
    }
}
