//! Divides a card's memory once, at load: weights, KV, the worst scratch, and then the cache.

use std::fmt;

use super::budget::halvings;
use super::options::{ContextSize, Options};
use crate::backend::cuda::Footprint;
use crate::error::{Error, Result};
use crate::plan::StateShape;
use crate::util::{GIB, Size};

/// For kernels, graphs and whatever else the driver and the desktop ask for later.
pub const MARGIN_BYTES: usize = 384 << 20;
const USUAL_BATCH: usize = 4096;
const LEAST_BATCH: usize = 256;

pub struct VramDemand<'a> {
    pub free_bytes: usize,
    /// The part of that which is left alone.
    pub margin_bytes: usize,
    pub trained_context: usize,
    /// The size of a cache that holds every expert.
    pub full_cache_bytes: usize,
    pub footprint: &'a dyn Fn(StateShape) -> Footprint,
}

#[derive(Clone, Copy, Debug)]
pub struct VramBudget {
    pub shape: StateShape,
    pub footprint: Footprint,
    pub free_bytes: usize,
    margin_bytes: usize,
    /// The dense weights that fit. The others stay in pinned host memory.
    pub dense_bytes: usize,
    pub cache_bytes: usize,
    /// Whether the cache holds every expert.
    pub resident: bool,
}

impl VramBudget {
    /// A pure function of the description, so that any card can be planned for or tested.
    pub fn new(options: &Options, demand: &VramDemand) -> Result<Self> {
        let divide = |context| Self::divide(context, options, demand);
        let budget = match options.context {
            ContextSize::Exactly(context) => divide(context),
            ContextSize::AtMost(most) => {
                let most = most.min(demand.trained_context);
                halvings(most)
                    .map(divide)
                    .find(Self::is_comfortable)
                    .unwrap_or_else(|| divide(most.min(Options::USUAL_CONTEXT)))
            }
        };
        if budget.fits() { Ok(budget) } else { Err(budget.refusal(options, demand)) }
    }

    fn divide(context: usize, options: &Options, demand: &VramDemand) -> Self {
        let room = demand.free_bytes.saturating_sub(demand.margin_bytes);
        let shape = |batch: usize| StateShape::single(context, batch.min(context), options.kv);
        // The chunk decides the order of sums, so it follows the card and never the cache's size.
        let modest = |&batch: &usize| (demand.footprint)(shape(batch)).scratch_bytes <= room / 4;
        let batch =
            options.batch.or_else(|| halvings(USUAL_BATCH).find(modest)).unwrap_or(LEAST_BATCH);
        let (shape, full) = (shape(batch), demand.full_cache_bytes);
        let footprint = (demand.footprint)(shape);

        let room = room.saturating_sub(footprint.state_bytes + footprint.scratch_bytes);
        let asked = options.device_cache.map(|size| (size.0 as usize).min(full));
        let resident =
            asked.map_or(footprint.dense_bytes + full <= room || full == 0, |asked| asked == full);
        let room = room.saturating_sub(if resident { 0 } else { footprint.transit_bytes });
        let left = if resident { full } else { room.saturating_sub(footprint.dense_bytes) };
        let cache_bytes = asked.unwrap_or(left);
        let dense_bytes = footprint.dense_bytes.min(room.saturating_sub(cache_bytes));
        let VramDemand { free_bytes, margin_bytes, .. } = *demand;
        Self { shape, footprint, free_bytes, margin_bytes, dense_bytes, cache_bytes, resident }
    }

    /// The parts, which add up to [`Self::total_bytes`].
    pub fn parts(&self) -> [(&'static str, usize); 4] {
        let transit_bytes = if self.resident { 0 } else { self.footprint.transit_bytes };
        [
            ("weights", self.dense_bytes),
            ("KV cache", self.footprint.state_bytes),
            ("scratch", self.footprint.scratch_bytes + transit_bytes + self.margin_bytes),
            ("expert cache", self.cache_bytes),
        ]
    }

    pub fn total_bytes(&self) -> usize {
        self.parts().iter().map(|part| part.1).sum()
    }

    pub fn overflow_bytes(&self) -> usize {
        self.footprint.dense_bytes - self.dense_bytes
    }

    fn fits(&self) -> bool {
        self.total_bytes() <= self.free_bytes
    }

    /// Whether the state takes at most half of what the weights leave, or a quarter of the card.
    fn is_comfortable(&self) -> bool {
        let left = self.free_bytes.saturating_sub(self.footprint.dense_bytes);
        self.fits() && self.footprint.state_bytes <= (left / 2).max(self.free_bytes / 4)
    }

    fn refusal(&self, options: &Options, demand: &VramDemand) -> Error {
        let free = Size::from(self.free_bytes);
        let error = Error::new(format!("not enough VRAM: {self}, but {free} is free"));
        let relaxed = Options { device_cache: None, batch: None, ..options.clone() };
        let mut smaller =
            halvings(self.shape.context).map(|context| Self::divide(context, &relaxed, demand));
        let Some(fitting) = smaller.find(Self::fits) else {
            return error.cure("close other programs that use the GPU, or try --gpu off");
        };
        let cache_gib = (fitting.cache_bytes as f64 / GIB as f64 * 100.0).floor() / 100.0;
        let changes = [
            (fitting.shape.context < self.shape.context)
                .then(|| format!("--ctx {}", fitting.shape.context)),
            (options.batch.is_some() && fitting.shape.batch < self.shape.batch)
                .then(|| format!("--batch {}", fitting.shape.batch)),
            (options.device_cache.is_some() && fitting.cache_bytes < self.cache_bytes)
                .then(|| format!("--dev-cache-gb {cache_gib}")),
        ];
        error.cure(format!("try {}", changes.into_iter().flatten().collect::<Vec<_>>().join(" ")))
    }
}

impl fmt::Display for VramBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        super::budget::write_sum(f, &self.parts())
    }
}
