//! The cache policy: how likely each expert is to be picked soon.
//!
//! A score is a weighted sum of two decaying counts of picks. The slow one is frequency, which
//! keeps a cache smaller than one token's experts useful. The fast one is recency, which follows
//! the text. How much recency tells differs between models and texts, so its weight is fitted to
//! the picks as they come.
//!
//! A bank's counts decay when it is next routed, not when the token ends. So an expert loses heat
//! only by being passed over, and layers still to come are not undervalued against those just run.

use std::cmp::Reverse;

use super::{Catalog, ExpertId};
use crate::plan::BankId;

const FREQUENCY_HALF_LIFE_TOKENS: f32 = 128.0;
const RECENCY_HALF_LIFE_TOKENS: f32 = 2.0;
const FIT_HALF_LIFE_TOKENS: f32 = 16.0;
const MAX_RECENCY_WEIGHT: f32 = 32.0;
/// A census or a prompt, however long, weighs no more than this many decoded tokens.
const PRIOR_TOKENS: f32 = 64.0;
/// What a pick of a prefill adds at once: only enough to order experts that have no heat.
const TIE_BREAK: f32 = 1e-9;
/// Counts below this become zero, as arithmetic on subnormal floats is slow.
const NEGLIGIBLE: f32 = 1e-12;

#[derive(Clone, Copy, Default)]
struct Counts {
    frequency: f32,
    recency: f32,
    /// Picks since the last decay, which belong to both.
    fresh: f32,
}

#[derive(Clone, Copy, Default)]
struct BankState {
    owes_decay: bool,
    version: u64,
}

pub struct Heat {
    catalog: Catalog,
    experts: Vec<Counts>,
    banks: Vec<BankState>,
    /// Picks of the prefill under way.
    prefill: Vec<u64>,
    fit: Fit,
    recency_weight: f32,
    /// The sequences in the step under way. Between them they count as one, so that a crowd neither
    /// outweighs what came before it nor makes time pass faster.
    sequences: usize,
}

impl Heat {
    pub fn new(catalog: &Catalog) -> Self {
        Self {
            catalog: catalog.clone(),
            experts: vec![Counts::default(); catalog.len()],
            banks: catalog.banks().map(|_| BankState::default()).collect(),
            prefill: vec![0; catalog.len()],
            fit: Fit::default(),
            recency_weight: 0.0,
            sequences: 1,
        }
    }

    /// Never negative.
    pub fn score(&self, id: ExpertId) -> f32 {
        let Counts { frequency, recency, fresh } = self.experts[id.index()];
        frequency + fresh + self.recency_weight * (recency + fresh)
    }

    /// The score that one more pick would give.
    pub fn score_if_picked(&self, id: ExpertId) -> f32 {
        self.score(id) + (1.0 + self.recency_weight) / self.sequences as f32
    }

    /// Every expert, in the order of `rank`.
    pub fn hottest(&self) -> Vec<ExpertId> {
        let mut ids: Vec<ExpertId> = self.catalog.ids().collect();
        self.rank(&mut ids);
        ids
    }

    /// Sorts hottest first: the order in which to fill the tiers. Equals alternate between layers.
    pub fn rank(&self, ids: &mut [ExpertId]) {
        ids.sort_by_key(|&id| (Reverse(self.score(id).to_bits()), self.catalog.locate(id).1));
    }

    /// Changes whenever a score of the bank does.
    pub(super) fn version(&self, bank: BankId) -> u64 {
        self.banks[bank.0].version
    }

    pub fn set_sequences(&mut self, sequences: usize) {
        self.sequences = sequences.max(1);
    }

    /// A decode step of so many rows has ended.
    pub fn end_decode(&mut self, rows: usize) {
        (0..rows.div_ceil(self.sequences)).for_each(|_| self.tick());
    }

    /// One decoded row picked this expert.
    pub fn touch(&mut self, id: ExpertId) {
        let (bank, _) = self.catalog.locate(id);
        self.pay_decay(bank);
        self.experts[id.index()].fresh += 1.0 / self.sequences as f32;
        self.banks[bank.0].version += 1;
    }

    /// One token has been decoded.
    pub fn tick(&mut self) {
        for bank in 0..self.banks.len() {
            self.pay_decay(BankId(bank));
            self.banks[bank].owes_decay = true;
        }
        // Whole numbers change seldom, which lets pools keep what they know of most banks.
        let weight = self.fit.recency_weight().round();
        if weight != self.recency_weight {
            self.recency_weight = weight;
            self.change_every_version();
        }
        self.fit.fade();
    }

    /// Starts from a census: a count of picks for every expert.
    pub fn seed(&mut self, counts: &[u64]) {
        let picks: f32 = counts.iter().map(|&count| count as f32).sum();
        let tokens = picks / self.catalog.picks_per_token().max(1) as f32;
        let scale = (PRIOR_TOKENS / tokens).min(1.0);
        // Time passes too, or the chunks of a long prompt would pile up without bound.
        let kept = kept_after(tokens * scale);
        for (expert, &count) in self.experts.iter_mut().zip(counts) {
            expert.decay(kept);
            expert.frequency += count as f32 * scale;
        }
        self.change_every_version();
    }

    /// Rows of a prefill picked this expert. It warms only at
    /// [`credit_prefill`](Self::credit_prefill), so a prompt does not evict what its later layers need.
    /// A cold cache, though, is left holding the prompt's favourites.
    pub fn count_prefill(&mut self, id: ExpertId, rows: usize) {
        self.prefill[id.index()] += rows as u64;
        self.experts[id.index()].frequency += rows as f32 * TIE_BREAK;
        self.banks[self.catalog.locate(id).0.0].version += 1;
    }

    /// How many of a bank's experts the prefill under way has not picked.
    pub fn unpicked_in_prefill(&self, bank: BankId) -> usize {
        self.prefill[self.catalog.span(bank)].iter().filter(|&&picks| picks == 0).count()
    }

    /// A prefill has ended.
    pub fn credit_prefill(&mut self) {
        let mut counts = std::mem::take(&mut self.prefill);
        self.seed(&counts);
        counts.fill(0);
        self.prefill = counts;
    }

    fn pay_decay(&mut self, bank: BankId) {
        let state = &mut self.banks[bank.0];
        if std::mem::take(&mut state.owes_decay) {
            state.version += 1;
            let kept = kept_after(1.0);
            for expert in &mut self.experts[self.catalog.span(bank)] {
                self.fit.observe(*expert);
                expert.decay(kept);
            }
        }
    }

    fn change_every_version(&mut self) {
        self.banks.iter_mut().for_each(|bank| bank.version += 1);
    }
}

/// The shares of frequency and of recency that outlast this many tokens.
fn kept_after(tokens: f32) -> [f32; 2] {
    [FREQUENCY_HALF_LIFE_TOKENS, RECENCY_HALF_LIFE_TOKENS].map(|life| (-tokens / life).exp2())
}

fn scaled(value: f32, factor: f32) -> f32 {
    if value * factor < NEGLIGIBLE { 0.0 } else { value * factor }
}

impl Counts {
    fn decay(&mut self, kept: [f32; 2]) {
        self.frequency = scaled(self.frequency + self.fresh, kept[0]);
        self.recency = scaled(self.recency + self.fresh, kept[1]);
        self.fresh = 0.0;
    }
}

/// Least squares for `picks = a * frequency + b * recency`: the sums of ff, fr, rr, fp and rp.
#[derive(Default)]
struct Fit([f32; 5]);

impl Fit {
    fn observe(&mut self, Counts { frequency: f, recency: r, fresh: p }: Counts) {
        for (sum, product) in self.0.iter_mut().zip([f * f, f * r, r * r, f * p, r * p]) {
            *sum += product;
        }
    }

    fn fade(&mut self) {
        self.0 = self.0.map(|sum| scaled(sum, (-1.0 / FIT_HALF_LIFE_TOKENS).exp2()));
    }

    /// `b / a`, within bounds.
    fn recency_weight(&self) -> f32 {
        let [ff, fr, rr, fp, rp] = self.0.map(f64::from);
        let (a, b) = (fp * rr - rp * fr, rp * ff - fp * fr);
        if b <= 0.0 { 0.0 } else { ((b / a.max(f64::MIN_POSITIVE)) as f32).min(MAX_RECENCY_WEIGHT) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::Rng;

    fn weight_learned(mut pick: impl FnMut(usize) -> usize) -> f32 {
        let mut heat = Heat::new(&Catalog::uniform(32, 16, 1));
        for _ in 0..200 {
            for bank in 0..32 {
                heat.touch(ExpertId((16 * bank + pick(bank)) as u32));
            }
            heat.tick();
        }
        heat.recency_weight
    }

    #[test]
    fn recency_counts_only_where_it_predicts() {
        let mut rng = Rng::new(1);
        let independent = weight_learned(|_| rng.below(16).min(rng.below(16)));
        let mut last = [0; 32];
        let sticky = weight_learned(|bank| {
            last[bank] = if rng.below(3) == 0 { rng.below(16) } else { last[bank] };
            last[bank]
        });
        assert!(independent <= 2.0, "independent picks gave a weight of {independent}");
        assert_eq!(sticky, MAX_RECENCY_WEIGHT);
    }

    #[test]
    fn an_expert_cools_only_once_its_bank_has_passed_it_over() {
        let mut heat = Heat::new(&Catalog::uniform(2, 2, 1));
        let [early, other, late] = [0, 1, 2].map(ExpertId);
        heat.touch(early);
        heat.touch(late);
        heat.tick();
        heat.touch(other);
        assert!(heat.score(early) < heat.score(late));
        assert_eq!(heat.score(late), heat.score(other));
    }

    #[test]
    fn a_crowd_that_agrees_warms_an_expert_as_one_sequence_does() {
        let [alone, crowd] = [1, 64].map(|sequences| {
            let mut heat = Heat::new(&Catalog::uniform(1, 2, 1));
            heat.set_sequences(sequences);
            for _ in 0..10 {
                (0..sequences).for_each(|_| heat.touch(ExpertId(0)));
                heat.end_decode(sequences);
            }
            heat.score(ExpertId(0))
        });
        assert!(alone > 9.0 && alone == crowd, "{alone} alone, {crowd} in a crowd");
    }

    #[test]
    fn a_census_orders_experts_and_equals_alternate_between_layers() {
        let mut heat = Heat::new(&Catalog::uniform(2, 3, 1));
        heat.seed(&[0, 0, 700, 0, 0, 9]);
        assert_eq!(heat.hottest(), [2, 5, 0, 3, 1, 4].map(ExpertId));
    }

    #[test]
    fn a_prompt_of_any_length_adds_bounded_heat_and_only_at_its_end() {
        let mut heat = Heat::new(&Catalog::uniform(1, 2, 1));
        heat.count_prefill(ExpertId(0), 1_000_000);
        assert!(heat.score(ExpertId(0)) < 0.01);
        heat.credit_prefill();
        assert_eq!(heat.score(ExpertId(0)).round(), PRIOR_TOKENS);
        for _ in 0..100 {
            heat.count_prefill(ExpertId(0), 4096);
            heat.credit_prefill();
        }
        assert!(heat.score(ExpertId(0)) < 2.0 * FREQUENCY_HALF_LIFE_TOKENS);
    }
}
