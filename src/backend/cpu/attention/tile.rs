//! The inner loops of attention, over one tile of keys or values.

use std::ops::Range;

use crate::backend::cpu::simd::{self, LANES, Vector};
use crate::plan::exp;

pub const TILE_KEYS: usize = 64;
/// Rows are padded with zeros to a whole number of strips.
pub const STRIP: usize = 4 * LANES;

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Strip([[f32; LANES]; 4]);

#[inline(always)]
pub fn floats(strips: &[Strip]) -> &[f32] {
    // SAFETY: a strip is `STRIP` floats without padding.
    unsafe { std::slice::from_raw_parts(strips.as_ptr().cast(), strips.len() * STRIP) }
}

#[inline(always)]
pub fn floats_mut(strips: &mut [Strip]) -> &mut [f32] {
    // SAFETY: a strip is `STRIP` floats without padding, and we hold the only borrow.
    unsafe { std::slice::from_raw_parts_mut(strips.as_mut_ptr().cast(), strips.len() * STRIP) }
}

pub fn strips(rows: usize, width: usize) -> Vec<Strip> {
    vec![Strip::default(); rows * width.div_ceil(STRIP)]
}

/// Scores two queries against the keys in `slots`, and some beside them, four keys at a time.
#[inline(always)]
pub fn score_pair<V: Vector>(
    queries: &[Strip],
    keys: &[Strip],
    slots: Range<usize>,
    scores: &mut [[f32; TILE_KEYS]; 2],
) {
    let strips = queries.len() / 2;
    let (a, b) = (&queries[..strips], &queries[strips..][..strips]);
    for slot in (slots.start / 4 * 4..slots.end).step_by(4) {
        let key = |index: usize| &keys[(slot + index) * strips..][..strips];
        let keys = [key(0), key(1), key(2), key(3)];
        let mut sums = [V::splat(0.0); LANES];
        for strip in 0..strips {
            for part in 0..4 {
                let (a, b) = (V::load(&a[strip].0[part]), V::load(&b[strip].0[part]));
                for (index, key) in keys.iter().enumerate() {
                    let key = V::load(&key[strip].0[part]);
                    sums[index] = a.mul_add(key, sums[index]);
                    sums[4 + index] = b.mul_add(key, sums[4 + index]);
                }
            }
        }
        let sums = V::sums(sums).to_array();
        scores[0][slot..][..4].copy_from_slice(&sums[..4]);
        scores[1][slot..][..4].copy_from_slice(&sums[4..]);
    }
}

/// Turns a tile's scores into weights, and rescales the query's results to the new peak.
#[inline(always)]
pub fn soften(
    scores: &mut [f32; TILE_KEYS],
    visible: Range<usize>,
    peak: &mut f32,
    sum: &mut f32,
    output: &mut [f32],
) {
    if visible.len() < TILE_KEYS {
        scores[..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..].fill(f32::NEG_INFINITY);
    }
    let higher = |a: f32, b: f32| if a > b { a } else { b };
    let mut peaks = [*peak; LANES];
    for scores in scores.as_chunks::<LANES>().0 {
        peaks = std::array::from_fn(|lane| higher(peaks[lane], scores[lane]));
    }
    let new_peak = peaks.into_iter().fold(*peak, higher);
    if new_peak > *peak {
        let factor = weight(*peak - new_peak);
        output.iter_mut().for_each(|output| *output *= factor);
        (*peak, *sum) = (new_peak, *sum * factor);
    }
    scores.iter_mut().for_each(|score| *score = weight(*score - new_peak));
    *sum += simd::dot(scores, &[1.0; TILE_KEYS]);
}

/// The weight of a score this far from the peak. Negligible ones are exactly zero, so that masked
/// keys leave no trace and no slow subnormals arise.
#[inline(always)]
pub fn weight(distance: f32) -> f32 {
    let weight = exp(distance);
    if distance < -40.0 { 0.0 } else { weight }
}

/// Adds weighted values to two queries' outputs.
#[inline(always)]
pub fn mix_pair<V: Vector>(
    weights: [&[f32]; 2],
    values: &[Strip],
    stride: usize,
    outputs: &mut [Strip],
) {
    let (a, b) = outputs.split_at_mut(outputs.len() / 2);
    for (strip, (a, b)) in a.iter_mut().zip(b).enumerate() {
        let mut sums = [[V::splat(0.0); 2]; 4];
        for (part, sums) in sums.iter_mut().enumerate() {
            *sums = [V::load(&a.0[part]), V::load(&b.0[part])];
        }
        for ((value, &a), &b) in values.chunks_exact(stride).zip(weights[0]).zip(weights[1]) {
            for (sums, value) in sums.iter_mut().zip(&value[strip].0) {
                let value = V::load(value);
                *sums = [value.mul_add(V::splat(a), sums[0]), value.mul_add(V::splat(b), sums[1])];
            }
        }
        for (part, sums) in sums.iter().enumerate() {
            (a.0[part], b.0[part]) = (sums[0].to_array(), sums[1].to_array());
        }
    }
}
