//! The formats of 32 weights and one scale. A span holds eight such blocks, or fewer at the end.

use half::f16;

use super::fit::{Line, Runs};
use super::lanes::{LANES, Lanes, ROUNDER};
use super::{Span, half_scale, pack};

/// A search would gain nothing that shows at 8 bits, so this rounds as every other writer does.
pub fn rounded_q8_0(values: &[f32; 32]) -> [u8; 34] {
    let scale = peak(values).abs() / 127.0;
    let mut block = [0; 34];
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    block[2..].copy_from_slice(&round(values, scale, 0.0, 127.0));
    block
}

/// Without importance, q4_0 is the format that people choose for its speed.
pub fn rounded_q4_0(values: &[f32; 32]) -> [u8; 18] {
    let scale = peak(values) / -8.0;
    let mut block = [0; 18];
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    pack::<16, 4>(&round(values, scale, 8.0, 15.0), 0, &mut block[2..]);
    block
}

/// The value of greatest magnitude.
#[inline]
fn peak(values: &[f32; 32]) -> f32 {
    let [mut least, mut greatest] = [Lanes::default(); 2];
    for &values in values.as_chunks().0 {
        (least, greatest) = (least.min(Lanes(values)), greatest.max(Lanes(values)));
    }
    let least = least.0.into_iter().fold(0.0, |a, b| if b < a { b } else { a });
    let greatest = greatest.0.into_iter().fold(0.0, |a, b| if b > a { b } else { a });
    if -least > greatest { least } else { greatest }
}

#[inline]
fn round(values: &[f32; 32], scale: f32, zero_code: f32, highest_code: f32) -> [u8; 32] {
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    let mut codes = [0; 32];
    for (code, value) in codes.iter_mut().zip(values) {
        let exact = value * inverse + zero_code;
        let exact = if exact < highest_code { exact } else { highest_code };
        // Setting the lowest bit sends ties away from zero, and moves nothing else across one.
        *code = (f32::from_bits(exact.to_bits() | 1) + ROUNDER).to_bits() as u8;
    }
    codes
}

pub fn q4_0(span: &Span, out: &mut [u8]) {
    let (scales, codes) =
        fit(span, [-8.0, 7.0], &[-8.9, -8.6, -8.3, -8.0, -7.7, -7.4, -7.1, -6.7, 6.8, 7.3]);
    for (index, block) in out.chunks_exact_mut(18).enumerate() {
        block[..2].copy_from_slice(&scales[index].to_le_bytes());
        pack::<16, 4>(&codes[32 * index..][..32], 0, &mut block[2..]);
    }
}

pub fn q5_0(span: &Span, out: &mut [u8]) {
    let (scales, codes) = fit(span, [-16.0, 15.0], &[-16.7, -16.25, -15.8, -15.3, -14.8]);
    for (index, block) in out.chunks_exact_mut(22).enumerate() {
        let codes = &codes[32 * index..][..32];
        block[..2].copy_from_slice(&scales[index].to_le_bytes());
        pack::<1, 1>(codes, 4, &mut block[2..6]);
        pack::<16, 4>(codes, 0, &mut block[6..]);
    }
}

fn fit(span: &Span, range: [f32; 2], peak_codes: &[f32]) -> ([f16; LANES], [u8; 256]) {
    let runs = Runs::<32>::new(&span.values, &span.costs, range);
    let scales = runs.fit_scale(peak_codes).scale.0.map(half_scale);
    let mut codes = [0; 256];
    runs.write_codes(
        Line { scale: Lanes(scales.map(f16::to_f32)), offset: 0.0.into() },
        &mut codes,
    );
    (scales, codes)
}
