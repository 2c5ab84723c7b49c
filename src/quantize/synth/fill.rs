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
    /// Random i32 indices, no two in a row the same. These are the running sums of their shares.
    Distinct(Vec<f32>),
}

impl Fill {
    /// `None` if the recipe decides.
    pub fn format(&self) -> Option<Format> {
        match self {
            Self::Random(_) => None,
            Self::RandomRows(_) | Self::Constant(_) => Some(Format::F32),
            Self::Distinct(_) => Some(Format::I32),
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
        let count = out.len() / self.format.block_bytes();
        let mut uniform =
            |rms: f32| (0..count).map(|_| (2.0 * rng.unit() - 1.0) * 3f32.sqrt() * rms).collect();
        let values: Vec<f32> = match self.fill {
            Fill::Random(rms) => uniform(rms),
            Fill::RandomRows(ref rms) => uniform(rms[row]),
            Fill::Constant(value) => vec![value; count],
            Fill::Distinct(ref sums) => return distinct(sums, &mut rng, out.as_chunks_mut().0),
        };
        encode(self.format, &values, None, out);
    }
}

fn distinct(sums: &[f32], rng: &mut Rng, out: &mut [[u8; 4]]) {
    let (total, ends) = sums.split_last().expect("a model has experts");
    for at in 0..out.len() {
        let mut draws = std::iter::repeat_with(|| {
            let point = rng.unit() * total;
            (ends.partition_point(|&end| end <= point) as i32).to_le_bytes()
        });
        out[at] = draws.find(|draw| !out[..at].contains(draw)).expect("draws never end");
    }
}
