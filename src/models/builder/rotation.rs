//! The frequencies of rotary position embedding, with linear and YaRN scaling.

use std::f64::consts::TAU;

use super::Builder;
use crate::error::{Result, ensure, fail};
use crate::plan::{Pairing, Rope};

/// A model reads this from the usual keys, and changes whatever it does differently.
#[derive(Clone)]
pub struct Rotation {
    /// How many of a head's first channels turn.
    pub channels: usize,
    pub base: f64,
    /// What slow pairs are divided by, or all pairs without YaRN.
    pub factor: f64,
    pub yarn: Option<Yarn>,
    /// One more divisor for each pair, or none.
    pub divisors: Vec<f32>,
    pub magnitude: f32,
}

#[derive(Clone, Copy)]
pub struct Yarn {
    pub original_context: f64,
    /// Pairs that make more turns than this in the original context keep their frequency.
    pub beta_fast: f64,
    /// Pairs that make fewer are fully slowed.
    pub beta_slow: f64,
    /// Whether the ramp between them starts and ends on whole pairs.
    pub truncate: bool,
}

impl Rotation {
    pub fn read(m: &mut Builder, head_width: usize) -> Result<Self> {
        let channels = fitting(m.count_or("rope.dimension_count", head_width)?, head_width)?;
        let declared =
            m.factor_or("rope.scaling.factor", m.factor_or("rope.scale_linear", 1.0)?)?;
        let (factor, yarn) = match m.text("rope.scaling.type")?.unwrap_or("linear") {
            "none" => (1.0, None),
            "linear" => (declared, None),
            "yarn" => (declared, Some(Yarn::read(m)?)),
            other => fail!("rope scaling '{other}' is not supported; none, linear and yarn are"),
        };
        let yarn_gain = if yarn.is_some() { 1.0 + 0.1 * factor.max(1.0).ln() } else { 1.0 };
        let divisors = m.has("rope_freqs").then(|| m.read("rope_freqs", &[channels / 2]));
        Ok(Self {
            channels,
            base: m.factor_or("rope.freq_base", 10_000.0)?.into(),
            factor: factor.into(),
            yarn,
            divisors: divisors.transpose()?.unwrap_or_default(),
            magnitude: yarn_gain * m.factor_or("rope.scaling.attn_factor", 1.0)?,
        })
    }

    /// The same model's rotation on windowed layers, where nothing is scaled.
    pub fn for_windows(&self, m: &Builder, head_width: usize, usual_base: f64) -> Result<Self> {
        let channels = m.count_or("rope.dimension_count_swa", self.channels.min(head_width))?;
        Ok(Self {
            channels: fitting(channels, head_width)?,
            base: m.factor_or("rope.freq_base_swa", usual_base as f32)?.into(),
            factor: 1.0,
            yarn: None,
            divisors: Vec::new(),
            magnitude: 1.0,
        })
    }

    pub fn record(&self, m: &mut Builder, pairing: Pairing) -> Rope {
        m.rope(&self.frequencies(), pairing, self.magnitude)
    }

    /// The rotation that undoes this one.
    pub fn record_inverse(&self, m: &mut Builder, pairing: Pairing) -> Rope {
        let backwards: Vec<f64> = self.frequencies().iter().map(|radians| -radians).collect();
        m.rope(&backwards, pairing, 1.0 / self.magnitude)
    }

    /// Radians per position, for each pair.
    fn frequencies(&self) -> Vec<f64> {
        let frequency = |pair: usize| {
            let plain = self.base.powf(-2.0 * pair as f64 / self.channels as f64);
            let divisor = self.divisors.get(pair).map_or(1.0, |&divisor| divisor.into());
            let slowed = self.yarn.map_or(1.0, |yarn| yarn.ramp(self, pair));
            plain / divisor * (1.0 - slowed + slowed / self.factor)
        };
        (0..self.channels / 2).map(frequency).collect()
    }
}

fn fitting(channels: usize, head_width: usize) -> Result<usize> {
    let fits = channels <= head_width && channels.is_multiple_of(2);
    ensure!(fits, "cannot rotate {channels} channels of a head that has {head_width}");
    Ok(channels)
}

impl Yarn {
    pub fn read(m: &Builder) -> Result<Self> {
        let trained = m.require("context_length")?;
        Ok(Self {
            original_context: m.factor_or("rope.scaling.original_context_length", trained)?.into(),
            beta_fast: m.factor_or("rope.scaling.yarn_beta_fast", 32.0)?.into(),
            beta_slow: m.factor_or("rope.scaling.yarn_beta_slow", 1.0)?.into(),
            truncate: m.get("rope.scaling.yarn_truncate")?.unwrap_or(true),
        })
    }

    /// How far a pair is slowed, from 0 to 1.
    fn ramp(&self, rotation: &Rotation, pair: usize) -> f64 {
        let channels = rotation.channels as f64;
        let pair_making = |turns: f64| {
            channels * (self.original_context / (TAU * turns)).ln() / (2.0 * rotation.base.ln())
        };
        let (low, high) = (pair_making(self.beta_fast), pair_making(self.beta_slow));
        let (low, high) = if self.truncate { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(channels - 1.0));
        ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yarn_keeps_fast_pairs_and_divides_slow_ones() {
        let yarn =
            Yarn { original_context: 32768.0, beta_fast: 32.0, beta_slow: 1.0, truncate: true };
        let rotation = Rotation {
            channels: 128,
            base: 1e6,
            factor: 4.0,
            yarn: Some(yarn),
            divisors: Vec::new(),
            magnitude: 1.0,
        };
        let frequencies = rotation.frequencies();
        for (pair, want) in [(23, 6.978306e-3), (32, 6.029412e-4), (40, 4.445699e-5)] {
            assert!((frequencies[pair] / want - 1.0).abs() < 1e-6, "pair {pair}");
        }
    }
}
