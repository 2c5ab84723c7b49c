//! What a tensor holds. Any row can be made alone, so threads share out the file by position.

use super::random_blocks::RandomBlocks;
use crate::formats::{Format, encode};
use crate::util::Rng;

pub enum Fill {
    /// Random weights with a mean of 0 and this root mean square.
    Random(f32),
    /// Random f32 with a root mean square for each row.
    RandomRows(Vec<f32>),
    Constant(f32),
}

impl Fill {
    /// `None` if the recipe decides.
    pub fn format(&self) -> Option<Format> {
        match self {
            Self::Random(_) => None,
            Self::RandomRows(_) | Self::Constant(_) => Some(Format::F32),
        }
    }
}

pub struct RowMaker {
    format: Format,
    fill: Fill,
    seed: u64,
    blocks: Option<RandomBlocks>,
}

impl RowMaker {
    pub fn new(format: Format, fill: Fill, seed: u64) -> Self {
        let blocks = match fill {
            Fill::Random(rms) if format.is_quantized() => Some(RandomBlocks::new(format, rms)),
            _ => None,
        };
        Self { format, fill, seed, blocks }
    }

    pub fn make(&self, row: usize, out: &mut [u8]) {
        let mut rng = Rng::new(Rng::new(self.seed ^ row as u64).next_u64());
        if let Some(blocks) = &self.blocks {
            return blocks.fill(&mut rng, out);
        }
        let mut uniform = |rms: f32| (2.0 * rng.unit() - 1.0) * 3f32.sqrt() * rms;
        let values = (0..out.len() / self.format.block_bytes()).map(|_| match &self.fill {
            Fill::Random(rms) => uniform(*rms),
            Fill::RandomRows(rms) => uniform(rms[row]),
            Fill::Constant(value) => *value,
        });
        encode(self.format, &values.collect::<Vec<_>>(), None, out);
    }
}
