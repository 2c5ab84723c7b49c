//! Quantized blocks without quantizing: any bytes are valid codes, so only the scales are chosen.

use half::f16;

use crate::formats::{Format, decode};
use crate::util::Rng;

/// The same scale goes into every block.
pub struct RandomBlocks {
    format: Format,
    /// For a positive and a negative scale: the bytes to patch, as (offset, mask, bits).
    patches: [Vec<(usize, u8, u8)>; 2],
}

impl RandomBlocks {
    /// Blocks whose weights have a mean of 0 and about this root mean square.
    pub fn new(format: Format, rms: f32) -> Self {
        Self::with_scale(format, rms / Self::with_scale(format, 1.0).measure_rms())
    }

    fn with_scale(format: Format, scale: f32) -> Self {
        Self { format, patches: [scale, -scale].map(|scale| patches(format, scale)) }
    }

    fn measure_rms(&self) -> f32 {
        let mut values = vec![0.0; 1 << 14];
        let mut bytes = vec![0; self.format.bytes(values.len())];
        self.fill(&mut Rng::new(0), &mut bytes);
        decode(self.format, &bytes, &mut values);
        (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
    }

    pub fn fill(&self, rng: &mut Rng, out: &mut [u8]) {
        let (words, tail) = out.as_chunks_mut();
        words.iter_mut().for_each(|word| *word = rng.next_u64().to_le_bytes());
        tail.iter_mut().for_each(|byte| *byte = rng.next_u64() as u8);
        // Codes such as q4_0's -8 to 7 lean to one side, which random signs cancel.
        for block in out.chunks_exact_mut(self.format.block_bytes()) {
            for &(offset, mask, bits) in &self.patches[(rng.next_u64() & 1) as usize] {
                block[offset] = block[offset] & !mask | bits;
            }
        }
    }
}

fn patches(format: Format, scale: f32) -> Vec<(usize, u8, u8)> {
    let half_at = |offset: usize, value: f32| {
        let [low, high] = f16::from_f32(value).to_le_bytes();
        vec![(offset, 0xff, low), (offset + 1, 0xff, high)]
    };
    // The second scale takes away the mean code.
    let two_at = |offset, ratio: f32| [half_at(offset, scale), half_at(offset + 2, scale * ratio)];
    match format {
        Format::Q4_1 => two_at(0, -7.5).concat(),
        Format::Q5_1 => two_at(0, -15.5).concat(),
        Format::Q2K => two_at(80, 1.5).concat(),
        Format::Q4K => two_at(0, 7.5).concat(),
        Format::Q5K => two_at(0, 15.5).concat(),
        Format::Q3K => half_at(108, scale),
        Format::Q6K => half_at(208, scale),
        Format::Iq1M => {
            let bits = f16::from_f32(scale).to_bits();
            (0..4).map(|k| (49 + 2 * k, 0xf0, ((bits >> (4 * k)) << 4) as u8)).collect()
        }
        // These two have unsigned scales in coarse steps, and symmetric codes.
        Format::Mxfp4 => vec![(0, 0xff, (scale.abs().log2().round() + 127.0) as u8)],
        Format::Nvfp4 => {
            let ue4m3 = (f16::from_f32(scale.abs() / 256.0).to_bits() + 64) >> 7;
            (0..4).map(|offset| (offset, 0xff, ue4m3.clamp(1, 126) as u8)).collect()
        }
        _ => half_at(0, scale),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_of_every_format_have_the_size_asked_for() {
        for &format in Format::ALL.iter().filter(|format| format.is_quantized()) {
            let ratio = RandomBlocks::new(format, 0.02).measure_rms() / 0.02;
            let is_fp4 = matches!(format, Format::Mxfp4 | Format::Nvfp4);
            assert!((ratio - 1.0).abs() < if is_fp4 { 0.42 } else { 0.01 }, "{format}: {ratio}");
        }
    }
}
