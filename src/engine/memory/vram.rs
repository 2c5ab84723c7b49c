//! Divides the main GPU's memory: weights, KV, the worst scratch, and then the cache.

use std::fmt;

use super::solver::{Settings, Solver};
use super::{DeviceInfo, flag_gib, halvings, write_sum};
use crate::backend::cuda::Footprint;
use crate::engine::{ContextSize, Options};
use crate::error::{Error, Result};
use crate::plan::StateShape;
use crate::util::Size;

/// For kernels, graphs and whatever else the driver and the desktop ask for later.
pub const MARGIN_BYTES: usize = 384 << 20;
const USUAL_BATCH: usize = 4096;
/// Enough rows to hide the copies of dense matrices from RAM. A larger chunk's scratch would put
/// more of them there.
const OVERFLOW_BATCH: usize = 2048;
const LEAST_BATCH: usize = 256;

/// What stays on the main GPU.
pub type MainFootprint<'a> = &'a dyn Fn(StateShape) -> Footprint;

#[derive(Clone, Copy, Debug)]
pub struct VramBudget {
    pub shape: StateShape,
    pub footprint: Footprint,
    pub free_bytes: usize,
    margin_bytes: usize,
    /// The dense weights that fit, and the room through which the others pass.
    pub dense_bytes: usize,
    pub cache_bytes: usize,
    /// Whether the cache holds every expert.
    pub resident: bool,
}

impl Solver<'_> {
    /// For one sequence. Chooses the context and the chunk too, where they are open.
    pub fn fit_vram(
        &self,
        device: &DeviceInfo,
        footprint: MainFootprint,
        context: ContextSize,
        batch: Option<usize>,
    ) -> Result<VramBudget> {
        let divide = |context| self.divide_single(device, footprint, context, batch);
        let budget = match context {
            ContextSize::Exactly(context) => divide(context),
            ContextSize::AtMost(most) => {
                let most = most.min(self.size.sound_context);
                halvings(most)
                    .map(divide)
                    .find(VramBudget::is_comfortable)
                    .unwrap_or_else(|| divide(most.min(Options::USUAL_CONTEXT)))
            }
        };
        match budget.fits() {
            true => Ok(budget),
            false => Err(self.refuse_vram(&budget, device, footprint, batch.is_some())),
        }
    }

    fn divide_single(
        &self,
        device: &DeviceInfo,
        footprint: MainFootprint,
        context: usize,
        batch: Option<usize>,
    ) -> VramBudget {
        // The chunk decides the order of sums, so it follows the card and never the cache's size.
        let modest = |&batch: &usize| {
            footprint(self.single(context, batch)).scratch_bytes <= device.room_bytes() / 4
        };
        let divide = |batch| {
            let shape = self.single(context, batch);
            self.divide_vram(device, footprint(shape), shape)
        };
        if let Some(batch) = batch {
            return divide(batch);
        }
        let batch = halvings(USUAL_BATCH).find(modest).unwrap_or(LEAST_BATCH);
        let usual = divide(batch);
        // Experts that stream are read once for each chunk, which outweighs that.
        let is_short = usual.overflow_bytes() > 0 && self.size.full_cache_bytes == 0;
        if !is_short {
            return usual;
        }
        let wanted = divide(batch.min(OVERFLOW_BATCH));
        if wanted.fits() { wanted } else { divide(batch.min(OVERFLOW_BATCH / 2)) }
    }

    pub fn divide_vram(
        &self,
        device: &DeviceInfo,
        footprint: Footprint,
        shape: StateShape,
    ) -> VramBudget {
        let full = self.size.full_cache_bytes;
        let room =
            device.room_bytes().saturating_sub(footprint.state_bytes + footprint.scratch_bytes);
        let asked = self.settings.device_cache_bytes.map(|bytes| bytes.min(full));
        let resident =
            asked.map_or(footprint.dense_bytes + full <= room || full == 0, |asked| asked == full);
        let room = room.saturating_sub(if resident { 0 } else { footprint.transit_bytes });
        let left = if resident { full } else { room.saturating_sub(footprint.dense_bytes) };
        let cache_bytes = asked.unwrap_or(left);
        let dense_room = room.saturating_sub(cache_bytes).min(self.settings.dense_vram_bytes);
        let dense_bytes = footprint
            .dense_bytes
            .min(dense_room.max(footprint.fixed_bytes + footprint.staging_bytes));
        let DeviceInfo { free_bytes, margin_bytes, .. } = *device;
        VramBudget {
            shape,
            footprint,
            free_bytes,
            margin_bytes,
            dense_bytes,
            cache_bytes,
            resident,
        }
    }

    fn refuse_vram(
        &self,
        budget: &VramBudget,
        device: &DeviceInfo,
        footprint: MainFootprint,
        batch_was_set: bool,
    ) -> Error {
        let free = Size::from(budget.free_bytes);
        let error = Error::new(format!("not enough VRAM: {budget}, but {free} is free"));
        let relaxed = self.with(Settings { device_cache_bytes: None, ..self.settings });
        let mut smaller = halvings(budget.shape.context)
            .map(|context| relaxed.divide_single(device, footprint, context, None));
        let Some(fitting) = smaller.find(VramBudget::fits) else {
            return error.cure("close other programs that use the GPU, or try --gpu off");
        };
        let (shape, asked) = (fitting.shape, self.settings.device_cache_bytes.is_some());
        let changes = [
            (shape.context < budget.shape.context).then(|| format!("--ctx {}", shape.context)),
            (batch_was_set && shape.batch < budget.shape.batch)
                .then(|| format!("--batch {}", shape.batch)),
            (asked && fitting.cache_bytes < budget.cache_bytes)
                .then(|| format!("--dev-cache-gb {}", flag_gib(fitting.cache_bytes))),
        ];
        error.cure(format!("try {}", changes.into_iter().flatten().collect::<Vec<_>>().join(" ")))
    }
}

impl VramBudget {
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
        match self.footprint.dense_bytes - self.dense_bytes {
            0 => 0,
            short_bytes => short_bytes + self.footprint.staging_bytes,
        }
    }

    pub(super) fn unused_bytes(&self) -> usize {
        self.free_bytes.saturating_sub(self.total_bytes())
    }

    pub(super) fn cache_and_unused_bytes(&self) -> usize {
        self.cache_bytes + self.unused_bytes()
    }

    pub(super) fn fits(&self) -> bool {
        self.total_bytes() <= self.free_bytes
    }

    /// Whether the state takes at most half of what the weights leave, or a quarter of the card.
    fn is_comfortable(&self) -> bool {
        let left = self.free_bytes.saturating_sub(self.footprint.dense_bytes);
        self.fits() && self.footprint.state_bytes <= (left / 2).max(self.free_bytes / 4)
    }
}

impl fmt::Display for VramBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_sum(f, &self.parts())
    }
}
