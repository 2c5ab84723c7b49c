//! The cache policy: how likely each expert is to be picked soon.
//!
//! A score is the sum of two decaying counts of picks. The slow one is frequency, which keeps a
//! cache smaller than one token's experts useful. The fast one is recency, which follows the text.

use super::{Catalog, ExpertId};

const FREQUENCY_HALF_LIFE_TOKENS: f32 = 64.0;
const RECENCY_HALF_LIFE_TOKENS: f32 = 4.0;
/// What a pick adds to recency. It adds one to frequency.
const RECENCY_WEIGHT: f32 = 4.0;
/// A census or a prompt, however long, weighs no more than this many decoded tokens.
const PRIOR_TOKENS: usize = 32;
/// Counts below this become zero, as arithmetic on subnormal floats is slow.
const NEGLIGIBLE: f32 = 1e-20;

pub struct Heat {
    frequency: Vec<f32>,
    recency: Vec<f32>,
    /// Picks of the bulk prefill under way.
    bulk: Vec<u64>,
    picks_per_token: usize,
    epoch: u64,
}

impl Heat {
    pub fn new(catalog: &Catalog) -> Self {
        Self {
            frequency: vec![0.0; catalog.len()],
            recency: vec![0.0; catalog.len()],
            bulk: vec![0; catalog.len()],
            picks_per_token: catalog.picks_per_token(),
            epoch: 0,
        }
    }

    /// Never negative.
    pub fn score(&self, id: ExpertId) -> f32 {
        self.frequency[id.index()] + self.recency[id.index()]
    }

    /// The score that one more pick would give.
    pub fn score_if_picked(&self, id: ExpertId) -> f32 {
        self.score(id) + 1.0 + RECENCY_WEIGHT
    }

    /// While this stays the same, no score falls.
    pub(super) fn epoch(&self) -> u64 {
        self.epoch
    }

    /// One decoded row picked this expert.
    pub fn touch(&mut self, id: ExpertId) {
        self.frequency[id.index()] += 1.0;
        self.recency[id.index()] += RECENCY_WEIGHT;
    }

    /// One token has been decoded.
    pub fn tick(&mut self) {
        decay(&mut self.frequency, FREQUENCY_HALF_LIFE_TOKENS);
        decay(&mut self.recency, RECENCY_HALF_LIFE_TOKENS);
        self.epoch += 1;
    }

    /// Starts from a census: a count of picks for every expert.
    pub fn seed(&mut self, counts: &[u64]) {
        add_prior(&mut self.frequency, counts, self.picks_per_token);
    }

    /// Rows of a bulk prefill picked this expert. Its score stays as it is until
    /// [`credit_bulk`](Self::credit_bulk), so that a prompt streams past the cache.
    pub fn count_bulk(&mut self, id: ExpertId, rows: usize) {
        self.bulk[id.index()] += rows as u64;
    }

    /// A bulk prefill has ended.
    pub fn credit_bulk(&mut self) {
        let tokens = add_prior(&mut self.frequency, &self.bulk, self.picks_per_token);
        self.bulk.fill(0);
        // Time passes too, or the chunks of a long prompt would pile up without bound.
        if tokens > 0.0 {
            decay(&mut self.frequency, FREQUENCY_HALF_LIFE_TOKENS / tokens);
            decay(&mut self.recency, RECENCY_HALF_LIFE_TOKENS / tokens);
            self.epoch += 1;
        }
    }
}

fn decay(counts: &mut [f32], half_life_steps: f32) {
    let factor = (-1.0 / half_life_steps).exp2();
    for count in counts {
        *count = if *count < NEGLIGIBLE { 0.0 } else { *count * factor };
    }
}

/// Adds `counts`, scaled down to at most `PRIOR_TOKENS`. Returns how many tokens they weigh.
fn add_prior(frequency: &mut [f32], counts: &[u64], picks_per_token: usize) -> f32 {
    let picks: f32 = counts.iter().map(|&count| count as f32).sum();
    let tokens = picks / picks_per_token.max(1) as f32;
    let scale = (PRIOR_TOKENS as f32 / tokens).min(1.0);
    for (frequency, &count) in frequency.iter_mut().zip(counts) {
        *frequency += count as f32 * scale;
    }
    tokens * scale
}
