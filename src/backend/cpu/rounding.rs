//! Rounds heads to tiny floats. `cu/rounding.cuh` gives the same bits.

use super::simd::vectorized;
use crate::plan::Rounding;

const EXPONENT_BITS: u32 = 0x7f80_0000;
const MANTISSA_BITS: u32 = 0x007f_ffff;

vectorized! {
    pub fn round(rounding: &Rounding, head: &mut [f32]) {
        let channels = &mut head[..rounding.channels];
        if rounding.hadamard {
            hadamard(channels);
        }
        for block in channels.chunks_mut(rounding.block) {
            let peak = block.iter().fold(rounding.least_peak, |peak, x| peak.max(x.abs()));
            let scale = power_below((peak / rounding.largest).to_bits() + MANTISSA_BITS);
            for x in block {
                let scaled = *x / scale;
                let step = power_below(scaled.to_bits()).max(rounding.least_normal) * rounding.epsilon;
                *x = (scaled / step).round_ties_even() * step * scale;
            }
        }
    }
}

/// The largest power of two within the magnitude of the f32 with these bits.
#[inline(always)]
fn power_below(bits: u32) -> f32 {
    f32::from_bits(bits & EXPONENT_BITS)
}

#[inline(always)]
pub fn hadamard(channels: &mut [f32]) {
    for distance in (0..channels.len().ilog2()).map(|stage| 1 << stage) {
        for run in channels.chunks_exact_mut(2 * distance) {
            let (front, back) = run.split_at_mut(distance);
            front.iter_mut().zip(back).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    let factor = 1.0 / (channels.len() as f32).sqrt();
    channels.iter_mut().for_each(|x| *x *= factor);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::Rng;

    const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

    fn e4m3() -> Vec<f32> {
        let value = |code: i32| match (code / 8, (code % 8) as f32) {
            (0, mantissa) => mantissa / 512.0,
            (exponent, mantissa) => (1.0 + mantissa / 8.0) * 2f32.powi(exponent - 7),
        };
        (0..127).map(value).collect()
    }

    /// The published definition, by search among a format's magnitudes.
    fn by_search(block: &[f32], magnitudes: &[f32], least_peak: f32) -> Vec<f32> {
        let peak = block.iter().fold(least_peak, |peak, x| peak.max(x.abs()));
        let scale = f64::from(peak / magnitudes[magnitudes.len() - 1]).log2().ceil().exp2();
        let nearest = |&x: &f32| {
            let value = |code: usize| f64::from(magnitudes[code]) * scale;
            let distance = |code| ((value(code) - f64::from(x.abs())).abs(), code % 2);
            let closer = |&a: &usize, &b: &usize| distance(a).partial_cmp(&distance(b)).unwrap();
            (value((0..magnitudes.len()).min_by(closer).unwrap()) as f32).copysign(x)
        };
        block.iter().map(nearest).collect()
    }

    fn noise(count: usize, size: f32) -> Vec<f32> {
        let mut rng = Rng::new(count as u64);
        (0..count).map(|_| (2.0 * rng.unit() - 1.0).powi(5) * size).collect()
    }

    fn rounded(rounding: Rounding, mut head: Vec<f32>) -> Vec<f32> {
        round(&rounding, &mut head);
        head
    }

    #[test]
    fn fp8_rounds_blocks_of_64_and_leaves_the_rotary_channels() {
        for size in [0.0, 3e-7, 0.02, 1.0, 449.0, 7e4] {
            let head = noise(512, size);
            let blocks = head[..448].chunks(64).flat_map(|block| by_search(block, &e4m3(), 1e-4));
            let want: Vec<f32> = blocks.chain(head[448..].iter().copied()).collect();
            assert_eq!(rounded(Rounding::fp8(448), head), want, "size {size}");
        }
    }

    #[test]
    fn fp4_rounds_blocks_of_32_after_the_hadamard_matrix() {
        // Whole numbers, so that the order of the sums cannot matter.
        let head: Vec<f32> = noise(128, 900.0).into_iter().map(f32::round).collect();
        let turned = (0..128usize).map(|a| {
            let sign = |b: usize| if (a & b).count_ones() % 2 == 1 { -1.0 } else { 1.0 };
            (0..128).map(|b| sign(b) * head[b]).sum::<f32>() / 128f32.sqrt()
        });
        let turned: Vec<f32> = turned.collect();
        let want: Vec<f32> = turned.chunks(32).flat_map(|x| by_search(x, &E2M1, 0.0)).collect();
        assert_eq!(rounded(Rounding::fp4(128), head), want);
        assert_eq!(rounded(Rounding::fp4(128), vec![0.0; 128]), [0.0; 128]);
    }

    #[test]
    fn a_tie_goes_to_the_even_code() {
        let fp4 = Rounding { hadamard: false, ..Rounding::fp4(2) };
        for (rounding, magnitudes) in [(Rounding::fp8(2), e4m3()), (fp4, E2M1.to_vec())] {
            for (code, pair) in magnitudes.windows(2).enumerate() {
                let got = rounded(rounding, vec![rounding.largest, (pair[0] + pair[1]) / -2.0]);
                assert_eq!(got, [rounding.largest, -pair[code % 2]]);
            }
        }
    }
}
