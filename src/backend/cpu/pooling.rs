//! Pools blocks of tokens.

use super::Context;
use super::history::{self, Past};
use super::rows::{each_row, row};
use super::simd::vectorized;
use crate::plan::{Pooling, exp};

/// Channels that are pooled together, so that their softmaxes fit on the stack.
const RUN: usize = 128;

pub fn pool(cx: &mut Context, op: &Pooling) {
    let inputs = [op.values, op.scores].map(|x| (x.into(), cx.values.read(x)));
    let (biases, spans, states) = (cx.weights.floats(op.biases), cx.spans, &*cx.states);
    each_row(cx.workers, cx.values.write(op.out), op.out.width, |index, out| {
        out.fill(0.0);
        let (span, end) = (spans.of_row(index), spans.position(index) + 1);
        if end.is_multiple_of(op.stride) {
            let pasts = [0, 1].map(|at| Past::new(inputs[at], span, states, op.histories[at]));
            for (start, out) in (0..).step_by(RUN).zip(out.chunks_mut(RUN)) {
                pool_run(op, pasts.each_ref(), biases, end, start, out);
            }
        }
    });
    for ((slice, x), history) in inputs.into_iter().zip(op.histories) {
        history::extend(cx, history, slice, x);
    }
}

vectorized! {
    /// Pools the channels from `start` on, of the blocks that end before the position `end`.
    fn pool_run(
        op: &Pooling,
        inputs: [&Past; 2],
        biases: &[f32],
        end: usize,
        start: usize,
        out: &mut [f32],
    ) {
        let (span, count) = (op.blocks * op.stride, out.len());
        let terms = (end.saturating_sub(span)..end).map(|position| {
            let first = (position + span - end) / op.stride * op.out.width + start;
            let biases = row(biases, position % op.stride, op.scores.width);
            [inputs[0].at(position), inputs[1].at(position), biases].map(|x| &x[first..][..count])
        });
        let (mut peaks, mut totals) = ([f32::MIN; RUN], [0.0; RUN]);
        for [_, scores, biases] in terms.clone() {
            (0..count).for_each(|c| peaks[c] = peaks[c].max(scores[c] + biases[c]));
        }
        for [values, scores, biases] in terms {
            for c in 0..count {
                let weight = exp(scores[c] + biases[c] - peaks[c]);
                out[c] = weight.mul_add(values[c], out[c]);
                totals[c] += weight;
            }
        }
        out.iter_mut().zip(totals).for_each(|(out, total)| *out /= total);
    }
}
