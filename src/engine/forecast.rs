//! Predicts the speed of decoding from a plan, the placement and a few quick measurements.

use std::sync::Arc;

use super::limits::{self, Probe, Traffic};
use super::{Model, Options, Placement};
use crate::backend::cuda::Gpu;
use crate::error::Result;
use crate::experts::{Catalog, Usage, WarmStart};
use crate::plan::Plan;

/// That of a common NVMe drive, for when the model's own cannot be measured.
const USUAL_DISK_BYTES_PER_S: f64 = 3e9;
/// What an op takes on a GPU beyond the time to read its weights.
const OP_LATENCY_S: f64 = 3.8e-6;
/// The same on the CPU, where threads join after each op and prefetching starts afresh.
const CPU_OP_S: f64 = 12e-6;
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
        let hit_rate = |cache_bytes: usize| {
            let share = cache_bytes as f64 / catalog.total_slot_bytes().max(1) as f64;
            // A cached expert answers at most one lookup for each token.
            let most = share * catalog.len() as f64 / catalog.picks_per_token().max(1) as f64;
            let best = match from_census {
                true => share_of_hottest(counts, share),
                false => usual_hit_rate(share).min(most),
            };
            best * (1.0 - LEARNING_LOSS * (1.0 - best))
        };

        let vram = placement.vram();
        let in_vram = hit_rate(placement.vram_expert_bytes());
        let in_memory = hit_rate(placement.budget.cache_bytes + placement.vram_expert_bytes());
        let shares = [in_vram, in_memory - in_vram, 1.0 - in_memory];
        let expert_bytes = shares.map(|share| share * plan.expert_bytes_per_token() as f64);
        let disk = placement.streams().then(|| {
            limits::disk_rate(model).map_or((USUAL_DISK_BYTES_PER_S, false), |rate| (rate, true))
        });
        // A layer's reads cannot start before its router has run, so the two times add up.
        let disk_s = disk.map_or(0.0, |(rate, _)| expert_bytes[2] / rate);
        let traffic = Traffic { dense_bytes: plan.dense_bytes() as f64, expert_bytes };
        let compute_s = match gpu.zip(vram) {
            Some((gpu, vram)) => {
                gpu_time_s(gpu, plan, placement, &traffic, vram.overflow_bytes() as f64, options)?
            }
            None => {
                Probe::small(placement)?.product_time_s(plan) + plan.ops.len() as f64 * CPU_OP_S
            }
        };
        Ok(Self { traffic, from_census, disk, tokens_per_s: 1.0 / (compute_s + disk_s) })
    }
}

/// A token's time on a GPU, disk reads aside.
fn gpu_time_s(
    gpu: &mut Gpu,
    plan: &Plan,
    placement: &Placement,
    traffic: &Traffic,
    overflow_bytes: f64,
    options: &Options,
) -> Result<f64> {
    let (rates, [_, in_ram, on_disk]) = (gpu.rates()?, traffic.expert_bytes);
    let format = plan.banks.first().map(|bank| bank.matrices[0].format);
    let lane = match format.filter(|format| format.is_quantized() && in_ram > 0.0) {
        Some(format) if options.cpu_lane != Some(false) => {
            Probe::small(placement)?.product_rate(format)
        }
        _ => 0.0,
    };
    let kernels_s =
        traffic.total_bytes() / rates.vram_bytes_per_s + plan.ops.len() as f64 * OP_LATENCY_S;
    if placement.is_unified() {
        return Ok(kernels_s);
    }
    let bus_s = (overflow_bytes + on_disk) / rates.bus_bytes_per_s;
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
}
