//! How often each expert is picked, and so what a step reads from each tier.

use super::{Placement, Traffic};
use crate::experts::Catalog;
use crate::plan::{BankId, Plan};

/// A cache that learns as it goes never holds just the hottest experts, and loses hits for its misses.
const LEARNING_LOSS: f64 = 0.2;
/// With fewer picks than this for each expert, a census mistakes chance for habit.
const TRUSTED_PICKS: u64 = 8;

pub(super) struct Routing {
    /// The chance that a token picks each, hottest first.
    chances: Vec<f64>,
    /// The share of all picks that goes to the hottest so many, from none to all.
    hits: Vec<f64>,
    full_cache_bytes: usize,
}

impl Routing {
    pub fn usual(catalog: &Catalog) -> Self {
        Self::new(catalog, usual_chances(catalog.len(), catalog.picks_per_token()))
    }

    /// `None` if the census is too short. Each bank is weighed by its visits, and not by its counts,
    /// as only a prompt's last token reaches the last layer's experts.
    pub fn counted(catalog: &Catalog, visits: &[BankId], counts: &[u64]) -> Option<Self> {
        let trusted_total = |counts: &[u64]| {
            let total: u64 = counts.iter().sum();
            (total > TRUSTED_PICKS * counts.len() as u64).then_some(total as f64)
        };
        trusted_total(counts)?;
        let picks = catalog.banks().flat_map(|(id, bank)| {
            let counts = &counts[catalog.span(id)];
            let chances = match trusted_total(counts) {
                Some(total) => {
                    counts.iter().map(|&count| count as f64 / total * bank.top_k as f64).collect()
                }
                None => usual_chances(bank.experts, bank.top_k),
            };
            let passes = visits.iter().filter(|&&visit| visit == id).count();
            chances.into_iter().map(move |chance| chance * passes as f64)
        });
        Some(Self::new(catalog, picks.collect()))
    }

    /// `picks` has a number for each expert, in proportion to which it is picked.
    fn new(catalog: &Catalog, mut picks: Vec<f64>) -> Self {
        picks.sort_unstable_by(|a, b| b.total_cmp(a));
        let (total, per_token) = (picks.iter().sum::<f64>(), catalog.picks_per_token() as f64);
        let chances = picks.iter().map(|picks| (picks / total * per_token).min(1.0)).collect();
        let mut hits = vec![0.0];
        picks.iter().for_each(|picks| hits.push(hits[hits.len() - 1] + picks / total));
        Self { chances, hits, full_cache_bytes: catalog.total_slot_bytes() }
    }

    /// That of one token, in a cache with this share of the experts.
    fn hit_rate(&self, share: f64) -> f64 {
        let held = (share * self.chances.len() as f64).round() as usize;
        let best = if held > 0 && held == self.chances.len() { 1.0 } else { self.hits[held] };
        best * (1.0 - LEARNING_LOSS * (1.0 - best))
    }

    /// How many times as many of the experts between these shares `rows` tokens pick as one does.
    fn growth(&self, [from, to]: [f64; 2], rows: usize) -> f64 {
        let [from, to] = [from, to].map(|share| (share * self.chances.len() as f64) as usize);
        let picked = |rows: usize| -> f64 {
            self.chances[from..to].iter().map(|chance| 1.0 - (1.0 - chance).powi(rows as i32)).sum()
        };
        if picked(1) > 0.0 { picked(rows) / picked(1) } else { 1.0 }
    }

    /// What a step of `rows` rows reads, each expert once, while the caches have lent and borrowed so much.
    pub fn traffic(
        &self,
        plan: &Plan,
        placement: &Placement,
        rows: usize,
        [lent_bytes, idle_bytes]: [usize; 2],
    ) -> Traffic {
        let share = |bytes: usize| {
            let bytes = if bytes > 0 { bytes + idle_bytes } else { 0 };
            (bytes.saturating_sub(lent_bytes) as f64 / self.full_cache_bytes.max(1) as f64).min(1.0)
        };
        let edges = [
            0.0,
            share(placement.vram_expert_bytes()),
            share(placement.cached_expert_bytes()),
            1.0,
        ];
        let hits = [0.0, self.hit_rate(edges[1]), self.hit_rate(edges[2]), 1.0];
        // A layer that runs again reads its experts again.
        let passes = plan.visits.len() as f64 / plan.banks.len().max(1) as f64;
        let expert_bytes = std::array::from_fn(|tier| {
            let growth = self.growth([edges[tier], edges[tier + 1]], rows);
            let bytes = (hits[tier + 1] - hits[tier]) * plan.expert_bytes_per_token() as f64;
            let held_bytes = (edges[tier + 1] - edges[tier]) * self.full_cache_bytes as f64;
            (bytes * growth).min(passes * held_bytes).max(bytes)
        });
        Traffic { dense_bytes: plan.dense_bytes() as f64, expert_bytes }
    }
}

/// The share of all picks that went to the hottest `share` of the experts.
pub fn share_of_hottest(counts: &[u64], share: f64) -> f64 {
    let mut counts = counts.to_vec();
    counts.sort_unstable_by(|a, b| b.cmp(a));
    let hottest = counts.iter().take((share * counts.len() as f64).round() as usize);
    hottest.sum::<u64>() as f64 / counts.iter().sum::<u64>().max(1) as f64
}

/// The chance of each of the experts to be among `top_k`. None can be picked twice, which flattens
/// the usual curve where a layer has few.
fn usual_chances(experts: usize, top_k: usize) -> Vec<f64> {
    let up_to = |rank: usize| usual_hit_rate(rank as f64 / experts as f64);
    let shares: Vec<f64> = (0..experts).map(|rank| up_to(rank + 1) - up_to(rank)).collect();
    let after = |draws: f64| shares.iter().map(move |share| 1.0 - (-draws * share).exp());
    // As many draws as it takes to get so many different experts.
    let draws =
        (0..8).fold(top_k as f64, |draws, _| draws * top_k as f64 / after(draws).sum::<f64>());
    after(draws).collect()
}

/// In trained models, the expert of rank `r` in [0, 1] is picked in proportion to about
/// `(r + 0.02)^-1.15`. This is that curve's integral up to `share`.
fn usual_hit_rate(share: f64) -> f64 {
    let up_to = |rank: f64| 0.02f64.powf(-0.15) - (rank + 0.02).powf(-0.15);
    up_to(share.min(1.0)) / up_to(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_hot_experts_take_most_picks() {
        assert_eq!(share_of_hottest(&[1, 70, 9, 20], 0.5), 0.9);
        assert_eq!([0.0, 1.0].map(usual_hit_rate), [0.0, 1.0]);
        assert!((usual_hit_rate(0.22) - 0.68).abs() < 0.03);
    }

    #[test]
    fn a_layer_of_few_experts_is_picked_more_evenly() {
        let tenth = |experts: usize| usual_chances(experts, 8)[..experts / 10].iter().sum::<f64>();
        assert!((usual_chances(130, 8).iter().sum::<f64>() - 8.0).abs() < 1e-3);
        assert!(tenth(20) < 2.0 && tenth(130) < 0.95 * tenth(1000));
    }

    #[test]
    fn a_layer_that_prompts_seldom_reach_is_read_as_often_as_the_others() {
        let (catalog, visits) = (Catalog::uniform(2, 4, 1), [BankId(0), BankId(1)]);
        let counted = |counts: [u64; 8]| Routing::counted(&catalog, &visits, &counts);
        let hits_of_half = |counts| counted(counts).unwrap().hits[4];
        assert_eq!(hits_of_half([900, 900, 900, 900, 9, 9, 9, 9]), 0.5);
        assert!((0.5..0.8).contains(&hits_of_half([900, 900, 900, 900, 0, 1, 0, 0])));
        assert!(counted([8; 8]).is_none());
    }

    #[test]
    fn many_rows_pick_each_expert_at_most_once() {
        let routing = Routing::new(&Catalog::uniform(2, 8, 2), vec![5.0; 16]);
        let growth = [1, 2, 500].map(|rows| routing.growth([0.0, 1.0], rows));
        assert_eq!(growth, [1.0, 1.75, 4.0]);
    }
}
