//! Predicts the speed of decoding from a plan, the placement and a few quick measurements.

use std::sync::Arc;

use super::Placement;
use super::limits::{self, Probe, Traffic};
use crate::backend::cuda::{Gpu, Rates};
use crate::engine::{Model, Options};
use crate::error::Result;
use crate::experts::{Catalog, Usage, WarmStart};
use crate::plan::{Capacity, Plan};

/// That of a common NVMe drive, for when the model's own cannot be measured.
const USUAL_DISK_BYTES_PER_S: f64 = 3e9;
/// What an op takes on a GPU beyond the time to read its weights.
const OP_LATENCY_S: f64 = 3.2e-6;
/// The same on the CPU, where threads join after each op and prefetching starts afresh.
const CPU_OP_S: f64 = 12e-6;
/// What each further row adds to a product on a GPU, against reading its weights.
const GPU_ROW_COST: f64 = 0.3;
/// A layer's few misses seldom split evenly between the bus and the CPU lane.
const LANE_EFFICIENCY: f64 = 0.6;
/// A cache that learns as it goes never holds just the hottest experts, and loses hits for its misses.
const LEARNING_LOSS: f64 = 0.2;
/// With fewer picks than this for each expert, a census mistakes chance for habit.
const TRUSTED_PICKS: u64 = 8;

pub struct Forecast {
    pub traffic: Traffic,
    /// Whether the hit rates come from this model's census or hotlist.
    pub from_census: bool,
    /// The drive's bytes a second and whether they were measured, if experts come from it.
    pub disk: Option<(f64, bool)>,
    pub tokens_per_s: f64,
    /// Of all sequences together with every slot in use, if there are several.
    pub total_tokens_per_s: Option<f64>,
}

impl Forecast {
    /// For a short context, once the caches are warm.
    pub fn new(
        model: &Model,
        plan: &Plan,
        placement: &Placement,
        gpu: Option<&mut Gpu>,
        options: &Options,
    ) -> Result<Self> {
        let catalog = Catalog::new(&plan.banks);
        let usage = Arc::new(Usage::new(&catalog));
        let warm_start = WarmStart::load(&model.gguf, usage, options.census, &options.hotlist)?;
        let counts = warm_start.counts();
        let from_census = counts.iter().sum::<u64>() > TRUSTED_PICKS * counts.len() as u64;
        let routing = Routing::new(&catalog, from_census.then_some(counts));
        let disk = placement.streams().then(|| {
            limits::disk_rate(model).map_or((USUAL_DISK_BYTES_PER_S, false), |rate| (rate, true))
        });
        let rates = gpu.filter(|_| placement.roles.is_some()).map(Gpu::rates).transpose()?;
        let estimate = |rows: usize| -> Result<(Traffic, f64)> {
            let traffic = routing.traffic(plan, placement, rows);
            // A layer's reads cannot start before its router has run, so the two times add up.
            let disk_s = disk.map_or(0.0, |(rate, _)| traffic.expert_bytes[2] / rate);
            let (picked_bytes, read_bytes) =
                (rows * plan.expert_bytes_per_token(), traffic.expert_bytes.iter().sum::<f64>());
            let expert_rows = (picked_bytes as f64 / read_bytes.max(1.0)).max(1.0);
            let compute_s = match rates {
                Some(rates) => {
                    gpu_time_s(rates, plan, placement, &traffic, (rows, expert_rows), options)?
                }
                None => {
                    let products_s =
                        Probe::small(placement)?.product_time_s(plan, rows, expert_rows);
                    products_s + plan.ops.len() as f64 * CPU_OP_S
                }
            };
            Ok((traffic, rows as f64 / (compute_s + disk_s)))
        };
        let ((traffic, tokens_per_s), slots) =
            (estimate(1)?, placement.budget.shape.capacity.slots);
        let total_tokens_per_s = (slots > 1).then(|| estimate(slots)).transpose()?.map(|all| all.1);
        Ok(Self { traffic, from_census, disk, tokens_per_s, total_tokens_per_s })
    }
}

/// How often each expert is picked.
struct Routing {
    /// The chance that a token picks each, hottest first.
    chances: Vec<f64>,
    census: Option<Vec<u64>>,
    picks_per_token: usize,
    full_cache_bytes: usize,
}

impl Routing {
    fn new(catalog: &Catalog, census: Option<&[u64]>) -> Self {
        let (experts, picks_per_token) = (catalog.len(), catalog.picks_per_token());
        let up_to = |rank: usize| usual_hit_rate(rank as f64 / experts as f64);
        let mut shares: Vec<f64> = match census {
            Some(counts) => counts.iter().map(|&count| count as f64).collect(),
            None => (0..experts).map(|rank| up_to(rank + 1) - up_to(rank)).collect(),
        };
        shares.sort_unstable_by(|a, b| b.total_cmp(a));
        let scale = picks_per_token as f64 / shares.iter().sum::<f64>();
        let chances = shares.iter().map(|share| (share * scale).min(1.0)).collect();
        let (census, full_cache_bytes) = (census.map(<[u64]>::to_vec), catalog.total_slot_bytes());
        Self { chances, census, picks_per_token, full_cache_bytes }
    }

    /// That of one token, in a cache with this share of the experts.
    fn hit_rate(&self, share: f64) -> f64 {
        // A cached expert answers at most one lookup for each token.
        let most = share * self.chances.len() as f64 / self.picks_per_token.max(1) as f64;
        let best = match &self.census {
            Some(counts) => share_of_hottest(counts, share),
            None => usual_hit_rate(share).min(most),
        };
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

    /// What a step reads for `rows` short sequences, each expert once.
    fn traffic(&self, plan: &Plan, placement: &Placement, rows: usize) -> Traffic {
        let lent_bytes = placement.borrowed_by(Capacity { slots: rows, pages: rows });
        let share = |bytes: usize| {
            (bytes.saturating_sub(lent_bytes) as f64 / self.full_cache_bytes.max(1) as f64).min(1.0)
        };
        let edges = [
            0.0,
            share(placement.vram_expert_bytes()),
            share(placement.cached_expert_bytes()),
            1.0,
        ];
        let hits = [0.0, self.hit_rate(edges[1]), self.hit_rate(edges[2]), 1.0];
        let expert_bytes = std::array::from_fn(|tier| {
            let growth = self.growth([edges[tier], edges[tier + 1]], rows);
            let bytes = (hits[tier + 1] - hits[tier]) * plan.expert_bytes_per_token() as f64;
            let held_bytes = (edges[tier + 1] - edges[tier]) * self.full_cache_bytes as f64;
            (bytes * growth).min(held_bytes).max(bytes)
        });
        Traffic { dense_bytes: plan.dense_bytes() as f64, expert_bytes }
    }
}

/// A step's time on a GPU, disk reads aside. Each expert that is read serves `expert_rows` rows.
fn gpu_time_s(
    rates: Rates,
    plan: &Plan,
    placement: &Placement,
    traffic: &Traffic,
    (rows, expert_rows): (usize, f64),
    options: &Options,
) -> Result<f64> {
    let [_, in_ram, on_disk] = traffic.expert_bytes;
    let format = plan.banks.first().map(|bank| bank.matrices[0].format);
    let lane = match format.filter(|format| format.is_quantized() && in_ram > 0.0) {
        Some(format) if options.cpu_lane != Some(false) => {
            Probe::small(placement)?.product_rate(format, expert_rows.round() as usize)
        }
        _ => 0.0,
    };
    let row_bytes = rows * (plan.dense_bytes() + plan.expert_bytes_per_token());
    let further_bytes = GPU_ROW_COST * (row_bytes as f64 - traffic.total_bytes());
    let kernels_s = (traffic.total_bytes() + further_bytes) / rates.vram_bytes_per_s
        + plan.ops.len() as f64 * OP_LATENCY_S;
    if placement.is_unified() {
        return Ok(kernels_s);
    }
    let bus_s = (placement.overflow_bytes() as f64 + on_disk) / rates.bus_bytes_per_s;
    Ok(kernels_s + bus_s + in_ram / (rates.bus_bytes_per_s + LANE_EFFICIENCY * lane))
}

/// The share of all picks that went to the hottest `share` of the experts.
pub fn share_of_hottest(counts: &[u64], share: f64) -> f64 {
    let mut counts = counts.to_vec();
    counts.sort_unstable_by(|a, b| b.cmp(a));
    let hottest = counts.iter().take((share * counts.len() as f64).round() as usize);
    hottest.sum::<u64>() as f64 / counts.iter().sum::<u64>().max(1) as f64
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
    fn many_rows_pick_each_expert_at_most_once() {
        let routing = Routing::new(&Catalog::uniform(2, 8, 2), Some(&[5; 16]));
        let growth = [1, 2, 500].map(|rows| routing.growth([0.0, 1.0], rows));
        assert_eq!(growth, [1.0, 1.75, 4.0]);
    }
}
