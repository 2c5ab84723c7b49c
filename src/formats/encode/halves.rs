//! f16, rounded to nearest even. F16C gives the same bits as the portable code.

use half::f16;

use super::each_block;

pub fn encode(values: &[f32], out: &mut [u8]) {
    let done = eights(values, out);
    each_block(&values[done..], &mut out[2 * done..], |&[x]| f16::from_f32(x).to_le_bytes());
}

/// Encodes as many leading values as the processor takes eight at a time, and returns their count.
#[cfg(target_arch = "x86_64")]
fn eights(values: &[f32], out: &mut [u8]) -> usize {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use crate::formats::Simd;

    #[target_feature(enable = "avx2,f16c")]
    fn convert(values: &[[f32; 8]], out: &mut [[u8; 16]]) {
        for (&values, out) in values.iter().zip(out) {
            // SAFETY: both types are eight floats.
            let values = unsafe { transmute::<[f32; 8], __m256>(values) };
            let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values);
            // SAFETY: any 16 bytes are a valid array.
            *out = unsafe { transmute::<__m128i, [u8; 16]>(halves) };
        }
    }

    if Simd::best() < Simd::Avx2 {
        return 0;
    }
    let values = values.as_chunks().0;
    // SAFETY: that level includes AVX2 and F16C.
    unsafe { convert(values, out.as_chunks_mut().0) };
    8 * values.len()
}

#[cfg(not(target_arch = "x86_64"))]
fn eights(_: &[f32], _: &mut [u8]) -> usize {
    0
}
