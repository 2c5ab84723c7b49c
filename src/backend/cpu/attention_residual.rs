//! Mixes a token's earlier residuals.

use super::Context;
use super::rows::{add_scaled, each_row, row};
use super::simd::{self, vectorized};
use crate::plan::{AttentionResidual, MAX_RESIDUALS, exp};

pub fn run(cx: &mut Context, op: &AttentionResidual) {
    let mut inputs: [&[f32]; MAX_RESIDUALS] = Default::default();
    inputs.iter_mut().zip(&op.inputs).for_each(|(slot, &input)| *slot = cx.values.read(input));
    let (inputs, query) = (&inputs[..op.inputs.len()], cx.weights.floats(op.query));
    each_row(cx.workers, cx.values.write(op.out), query.len(), |index, out| {
        let inputs = inputs.iter().map(|input| row(input, index, query.len()));
        let scores = &mut [0.0; MAX_RESIDUALS][..inputs.len()];
        scores.iter_mut().zip(inputs.clone()).for_each(|(to, x)| *to = score(x, query, op.eps));
        let best = scores.iter().copied().fold(f32::MIN, f32::max);
        scores.iter_mut().for_each(|score| *score = exp(*score - best));
        let total: f32 = scores.iter().sum();
        out.fill(0.0);
        inputs.zip(scores).for_each(|(x, share)| add_scaled(out, x, *share / total));
    });
}

vectorized! {
    fn score(x: &[f32], query: &[f32], eps: f32) -> f32 {
        simd::dot(x, query) / (simd::dot(x, x) / x.len() as f32 + eps).sqrt()
    }
}
