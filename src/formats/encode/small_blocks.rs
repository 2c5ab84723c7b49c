//! The formats of 32 weights and one scale. A span holds eight such blocks, or fewer at the end.

use half::f16;

use super::fit::{Line, Runs};
use super::lanes::{LANES, Lanes};
use super::{Span, half_scale, pack};

/// A search would gain nothing that shows at 8 bits, so this rounds as every other writer does.
pub fn q8_0(values: &[f32; 32], out: &mut [u8; 34]) {
    let peak = f32::from_bits(values.iter().fold(0, |peak, x| peak.max(x.abs().to_bits())));
    let scale = peak / 127.0;
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    out[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (codes, &values) in out[2..].as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
        // Setting the lowest bit sends ties away from zero, and moves nothing else across one.
 let scaled = values.map(|value: f32| f32::from_bits((value * inverse).to_bits() | 1));
*codes = Lanes(scaled).bytes();
    }
}

pub fn q4_0(span: &Span, out: &mut [u8]) {
    let (scales, codes) = fit(span, [-8.0, 7.0], &[-8.7, -8.25, -7.8, -7.3]);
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
