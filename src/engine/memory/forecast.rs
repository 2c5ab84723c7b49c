//! Predicts the speed of decoding and of prefill from a plan, the placement and a few quick measurements.

use std::sync::Arc;

use super::hardware::DiskRate;
use super::stretch::USUAL_ROWS;
use super::timing::Timing;
use super::{Budget, Hardware, Placement, Traffic};
use crate::backend::ngrams;
use crate::engine::{ContextSize, Model, Options};
use crate::error::{Error, Result};
use crate::experts::{Catalog, Usage, WarmStart};
use crate::plan::{Capacity, DECODE_ROWS, PAGE_POSITIONS, Plan};

/// A cache that learns as it goes never holds just the hottest experts, and loses hits for its misses.
const LEARNING_LOSS: f64 = 0.2;
/// With fewer picks than this for each expert, a census mistakes chance for habit.
const TRUSTED_PICKS: u64 = 8;

pub struct Forecast {
    pub traffic: Traffic,
    /// Whether the hit rates come from this model's census or hotlist.
    pub from_census: bool,
    /// If experts come from the drive.
    pub disk: Option<DiskRate>,
    pub tokens_per_s: f64,
    /// Of all sequences together with every slot in use, if there are several.
    pub total_tokens_per_s: Option<f64>,
    /// A prompt of one full chunk, and a long one.
    pub prompts: [PromptForecast; 2],
}

#[derive(Clone, Copy)]
pub struct PromptForecast {
    pub tokens: usize,
    pub tokens_per_s: f64,
}

/// A model, to be tried on any machine.
pub struct Forecaster<'a> {
    model: &'a Model,
    plan: Plan,
    routing: Routing,
    from_census: bool,
    options: &'a Options,
}

impl<'a> Forecaster<'a> {
    pub fn new(model: &'a Model, plan: Plan, options: &'a Options) -> Result<Self> {
        let catalog = Catalog::new(&plan.banks);
        let usage = Arc::new(Usage::new(&catalog));
        let warm_start = WarmStart::load(&model.gguf, usage, options.census, &options.hotlist)?;
        let counts = warm_start.counts();
        let from_census = counts.iter().sum::<u64>() > TRUSTED_PICKS * counts.len() as u64;
        let top_k = plan.banks.iter().map(|bank| bank.top_k).sum();
        let routing = match from_census {
            true => Routing::new(&catalog, counts.iter().map(|&count| count as f64).collect()),
            false => Routing::new(&catalog, usual_chances(catalog.len(), top_k)),
        };
        Ok(Self { model, plan, routing, from_census, options })
    }

    /// Places the model without a drafter.
    pub fn alone(&self, hardware: &Hardware) -> Result<(Placement, Forecast)> {
        let placement = Placement::on(self.model, &self.plan, &hardware.machine, self.options)?;
        self.forecast(&placement, hardware).map(|forecast| (placement, forecast))
    }

    /// At the options' depth, once the caches are warm.
    pub fn forecast(&self, placement: &Placement, hardware: &Hardware) -> Result<Forecast> {
        let (timing, shape) = (self.timing(placement, hardware)?, &placement.budget.shape);
        let decode = |rows: usize| -> Result<f64> {
            let step_s = timing.decode_s(&self.traffic(placement, rows, rows), rows)?;
            Ok(rows as f64 / (step_s + rows as f64 * timing.depth_s(1)?))
        };
        let slots = shape.capacity.slots;
        let mut traffic = self.traffic(placement, 1, 1);
        if self.options.depth > 0 {
            traffic.dense_bytes +=
                Traffic::state_bytes(&self.plan, shape, self.options.depth) as f64;
        }
        Ok(Forecast {
            traffic,
            from_census: self.from_census,
            disk: timing.disk,
            tokens_per_s: decode(1)?,
            total_tokens_per_s: (slots > 1).then(|| decode(slots)).transpose()?,
            prompts: self.prompts(placement, hardware)?,
        })
    }

    /// A context that is left open grows with the prompt, and the chunk with it.
    fn prompts(&self, placement: &Placement, hardware: &Hardware) -> Result<[PromptForecast; 2]> {
        let long = USUAL_ROWS.min(self.model.sound_context());
        let grows = matches!(self.options.context, ContextSize::AtMost(most) if most < long)
            && self.options.depth == 0;
        let options = Options { context: ContextSize::Exactly(long), ..self.options.clone() };
        let place = || Placement::on(self.model, &self.plan, &hardware.machine, &options);
        let grown = grows.then(place).and_then(Result::ok);
        let placement = grown.as_ref().unwrap_or(placement);
        let timing = self.timing(placement, hardware)?;
        let Budget { shape, stretch, .. } = placement.budget;
        let traffic = |rows| self.traffic(placement, 1, rows);
        let token_rows_s = ngrams::reads_per_token(&self.plan, shape.step_rows())
            .map_or(0.0, |(table, reads)| {
                reads as f64 / hardware.row_rate(self.model, table, options.io)
            });
        let forecast = |tokens: usize| {
            let sweeps = tokens.div_ceil(stretch.rows.max(shape.batch));
            let disk_s = sweeps as f64 * timing.disk_s(&traffic(tokens / sweeps))
                + tokens as f64 * token_rows_s;
            let time_s = timing.prefill_s(&traffic(shape.batch), tokens, disk_s)?
                + timing.depth_s(tokens)?;
            Ok::<_, Error>(PromptForecast { tokens, tokens_per_s: tokens as f64 / time_s })
        };
        Ok([forecast(shape.batch)?, forecast(long.min(shape.context).max(shape.batch))?])
    }

    /// The time of one sequence's decode step with so many rows, in a short context.
    pub(super) fn step_s(
        &self,
        placement: &Placement,
        hardware: &Hardware,
        rows: usize,
    ) -> Result<f64> {
        self.timing(placement, hardware)?.decode_s(&self.traffic(placement, 1, rows), rows)
    }

    fn timing<'t>(
        &'t self,
        placement: &'t Placement,
        hardware: &'t Hardware,
    ) -> Result<Timing<'t>> {
        let disk = placement.streams().then(|| hardware.disk());
        let gpu = hardware.gpu_rates(placement)?;
        Ok(Timing { plan: &self.plan, placement, hardware, options: self.options, disk, gpu })
    }

    fn traffic(&self, placement: &Placement, slots: usize, rows: usize) -> Traffic {
        let pages = slots * self.options.depth.div_ceil(PAGE_POSITIONS).max(1);
        let pages = pages.min(placement.budget.shape.capacity.pages);
        let lent_bytes = placement.borrowed_by(Capacity { slots, pages });
        let is_decode = rows <= slots.max(DECODE_ROWS);
        let idle_bytes = if is_decode { placement.idle_cache_bytes(pages) } else { 0 };
        self.routing.traffic(&self.plan, placement, rows, [lent_bytes, idle_bytes])
    }
}

/// How often each expert is picked.
struct Routing {
    /// The chance that a token picks each, hottest first.
    chances: Vec<f64>,
    /// The share of all picks that goes to the hottest so many, from none to all.
    hits: Vec<f64>,
    full_cache_bytes: usize,
}

impl Routing {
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
    fn traffic(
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
    fn many_rows_pick_each_expert_at_most_once() {
        let routing = Routing::new(&Catalog::uniform(2, 8, 2), vec![5.0; 16]);
        let growth = [1, 2, 500].map(|rows| routing.growth([0.0, 1.0], rows));
        assert_eq!(growth, [1.0, 1.75, 4.0]);
    }
}
