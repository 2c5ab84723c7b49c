//! Tabulates each query's bias by distance.

use super::Context;
use super::rows::{each_row, row};
use super::simd::vectorized;
use crate::plan::Distances;

pub fn run(cx: &mut Context, op: &Distances) {
    let (q, mix) = (cx.values.read(op.q), cx.values.read(op.bias.mix));
    let (profiles, spans) = (cx.weights.floats(op.bias.profiles), cx.spans);
    each_row(cx.workers, cx.values.write(op.sharpened_q), op.q.width, |index, out| {
        let factor = op.bias.sharpening.at(spans.position(index));
        out.iter_mut().zip(row(q, index, op.q.width)).for_each(|(out, q)| *out = q * factor);
    });
    let (count, extent) = (op.bias.mix.width / op.heads, op.table.width / op.heads);
    each_row(cx.workers, cx.values.write(op.table), extent, |query, out| {
        let factor = op.bias.sharpening.at(spans.position(query / op.heads));
        blend(profiles, row(mix, query, count), factor, out);
    });
}

vectorized! {
    fn blend(profiles: &[f32], mix: &[f32], factor: f32, out: &mut [f32]) {
        out.fill(0.0);
        for (profile, share) in profiles.chunks_exact(out.len()).zip(mix) {
            let share = share * factor;
            out.iter_mut().zip(profile).for_each(|(out, x)| *out = x.mul_add(share, *out));
        }
    }
}
