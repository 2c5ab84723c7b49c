//! The softmax of a whole vocabulary, and draws from it without a sort. The loops are written in
//! lanes, which the compiler turns into vector code with the same bits on every machine.

use crate::util::Rng;

const LANES: usize = 16;
/// A draw walks the sums of blocks, and then one block.
const BLOCK: usize = 256;

/// Each token's odds against the likeliest.
#[derive(Default)]
pub struct Weights {
    /// Padded to whole blocks.
    values: Vec<f32>,
    block_sums: Vec<f32>,
}

impl Weights {
    /// Takes a row of logits, which may be changed in what is returned until they are weighed.
    pub fn load(&mut self, logits: &[f32]) -> &mut [f32] {
        self.values.clear();
        self.values.extend_from_slice(logits);
        self.values.resize(logits.len().next_multiple_of(BLOCK), f32::NEG_INFINITY);
        self.block_sums.resize(self.values.len() / BLOCK, 0.0);
        &mut self.values[..logits.len()]
    }

    /// Turns the logits into weights, and returns the largest logit. If that is not finite, or
    /// any is NaN, so is the result, and the weights mean nothing.
    pub fn weigh(&mut self, temperature: f32) -> f32 {
        let (mut most, mut nans) = ([f32::NEG_INFINITY; LANES], [0; LANES]);
        for logits in self.values.as_chunks::<LANES>().0 {
            for lane in 0..LANES {
                most[lane] = if logits[lane] > most[lane] { logits[lane] } else { most[lane] };
                nans[lane] |= u32::from(logits[lane].is_nan());
            }
        }
        let best = most.into_iter().fold(f32::NEG_INFINITY, f32::max);
        let scale = temperature.recip().min(f32::MAX);
        self.map(|_, logit| exp((logit - best) * scale));
        if nans.contains(&1) { f32::NAN } else { best }
    }

    pub fn total(&self) -> f64 {
        self.block_sums.iter().copied().map(f64::from).sum()
    }

    /// Draws among the fewest heaviest tokens that hold `top_p` of the weight, less those lighter
    /// than `min_p`. A token from outside them is thrown back, with all that are no heavier, so
    /// that most draws take one round and none takes many.
    pub fn draw(&mut self, top_p: f32, min_p: f32, rng: &mut Rng) -> u32 {
        let nucleus = f64::from(top_p) * self.total();
        if min_p > 0.0 {
            self.map(|_, weight| if weight >= min_p { weight } else { 0.0 });
        }
        loop {
            let token = self.token_at(rng.next_u64() as f64 / 2f64.powi(64) * self.total());
            if top_p >= 1.0 {
                return token;
            }
            let own = self.values[token as usize];
            let is_ahead = |id: u32, weight| (weight > own) | (weight == own) & (id < token);
            self.map(|id, weight| if is_ahead(id, weight) { weight } else { 0.0 });
            let ahead = self.total();
            if ahead < nucleus || ahead == 0.0 {
                return token;
            }
        }
    }

    /// The token whose weight spans `target` in the running sum. It never has none.
    fn token_at(&self, mut target: f64) -> u32 {
        let mut find = |weights: &[f32]| {
            let mut last = 0;
            for (index, &weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0)
            {
                last = index;
                if target < f64::from(weight) {
                    break;
                }
                target -= f64::from(weight);
            }
            last
        };
        let start = find(&self.block_sums) * BLOCK;
        (start + find(&self.values[start..start + BLOCK])) as u32
    }

    #[inline(always)]
    fn map(&mut self, change: impl Fn(u32, f32) -> f32) {
        let blocks = self.values.as_chunks_mut::<BLOCK>().0.iter_mut().zip(&mut self.block_sums);
        for (index, (block, sum)) in blocks.enumerate() {
            let start = (index * BLOCK) as u32;
            for (offset, value) in block.iter_mut().enumerate() {
                *value = change(start + offset as u32, *value);
            }
            let mut sums = [0.0; LANES];
            for values in block.as_chunks::<LANES>().0 {
                sums = std::array::from_fn(|lane| sums[lane] + values[lane]);
            }
            *sum = sums.iter().sum();
        }
    }
}

/// `e` to a power of at most 0, within 3e-7 of itself. It is 1 at 0, and 0 below -80.
#[inline(always)]
fn exp(power: f32) -> f32 {
    /// Adding this rounds to a whole number, which is left in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let counts = power > -80.0;
    let power = if counts { power } else { 0.0 };
    let rounded = power * std::f32::consts::LOG2_E + ROUNDER;
    let octaves = rounded - ROUNDER;
    let rest = power - octaves * LN_2[0] - octaves * LN_2[1];
    let mut series = 1.0 / 720.0;
    for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + term;
    }
    let scaled = f32::from_bits(f32::to_bits(series).wrapping_add(rounded.to_bits() << 23));
    if counts { scaled } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_are_those_of_the_exact_exponential() {
        for power in (0..8000).map(|step| step as f32 * -0.01) {
            let error = f64::from(exp(power)) / f64::from(power).exp() - 1.0;
            assert!(error.abs() < 3e-7, "{power}: {error}");
        }
        assert_eq!([exp(0.0), exp(-81.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
    }

    #[test]
    fn top_p_keeps_the_heaviest_and_then_the_lowest_ids_across_blocks() {
        let mut logits = [0.0; 600];
        logits[599] = 400f32.ln();
        let (mut weights, mut rng, mut counts) = (Weights::default(), Rng::new(1), [0; 600]);
        for _ in 0..2000 {
            weights.load(&logits);
            weights.weigh(1.0);
            counts[weights.draw(0.7, 0.0, &mut rng) as usize] += 1;
        }
        // The nucleus weighs 699.3 of 999: the last token, and the first 300.
        assert!(counts[300..599].iter().all(|&count| count == 0));
        assert!(counts[256..300].iter().sum::<usize>() > 90);
        assert!((1070..1215).contains(&counts[599]), "{}", counts[599]);
    }
}
