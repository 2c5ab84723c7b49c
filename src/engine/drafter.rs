//! Finds room for a drafter beside its model, and starts it as a back end of its own.

use std::sync::Arc;

use super::load::open_store;
use super::roles::Offer;
use super::speculation::{Member, Pair};
use super::{ContextSize, Gpu, Model, Options, Placement};
use crate::backend::cuda;
use crate::error::{Context, Result};
use crate::experts::{Catalog, Usage};
use crate::models::Drafter;
use crate::plan::{Plan, StateShape};
use crate::util::Size;

/// A drafter takes a prompt in smaller chunks than its model, to save scratch.
const BATCH: usize = 512;
/// Every draft uses the drafter's experts, so they may take one part in so many of each memory.
const CACHE_PARTS: usize = 8;

/// A drafter that has its place.
pub struct Placed {
    drafter: Drafter,
    pub placement: Placement,
    options: Options,
}

impl Placed {
    /// `placement` is the model's alone, and becomes what the drafter leaves it. The drafter
    /// goes to the model's main device.
    pub fn new(
        mut drafter: Drafter,
        (model, plan): (&Model, &Plan),
        placement: &mut Placement,
        offers: &[Offer],
        options: &Options,
    ) -> Result<Self> {
        if let Some(format) = options.dense_format {
            drafter.plan.requantize(format);
        }
        let part = |bytes: usize| Size::from(bytes / CACHE_PARTS);
        let mut own = Options {
            host_cache: Some(part(placement.budget.available_bytes)),
            device_cache: placement.vram().map(|vram| part(vram.free_bytes)),
            attention_gpu: Gpu::Off,
            cpu_lane: Some(false),
            reuse: Some(Size(0)),
            profile: false,
            ..options.clone()
        };
        let main = placement.roles.as_ref().map_or(0..0, |roles| roles.main..roles.main + 1);
        let mut place = |StateShape { context, batch, .. }| {
            (own.context, own.batch) = (ContextSize::Exactly(context), Some(batch.min(BATCH)));
            Placement::new(model, &drafter.plan, &offers[main.clone()], &own)
                .context(|| "placing the drafter")
        };
        let at_most = place(placement.budget.shape)?;
        let (mut left, set_aside_bytes) = (offers.to_vec(), at_most.budget.total_bytes());
        if let Some(vram) = at_most.vram() {
            left[main.start].free_bytes -= vram.total_bytes();
        }
        // The chunk decides the order of sums, so the drafter must not change it.
        let batch = Some(placement.budget.shape.batch);
        let context = match options.context {
            ContextSize::AtMost(_) => ContextSize::AtMost(placement.budget.shape.context),
            exactly => exactly,
        };
        let rest = Options { context, batch, set_aside_bytes, ..options.clone() };
        *placement = Placement::new(model, plan, &left, &rest).context(|| "beside the drafter")?;
        let placement = place(placement.budget.shape)?;
        Ok(Self { drafter, placement, options: own })
    }

    pub fn plan(&self) -> &Plan {
        &self.drafter.plan
    }

    /// Loads it.
    pub fn join(self, model: &Model, member: Member) -> Result<Pair> {
        let Self { drafter: Drafter { plan, gguf, links, method }, placement, options } = self;
        let (gguf, budget) = (gguf.as_ref().unwrap_or(&model.gguf), placement.budget);
        let usage = Arc::new(Usage::new(&Catalog::new(&plan.banks)));
        let store = open_store(gguf, &usage, budget.cache_bytes, &options)?;
        let cards = placement.roles.iter().map(|roles| cuda::Gpu::open(roles.main_offer().index));
        let (states, gpus) = (plan.states.clone(), cards.collect::<Result<_>>()?);
        let backend = placement.start(gguf, plan, gpus, store, &options)?;
        Ok(Pair::new(member, Member { backend, states, shape: budget.shape }, links, method))
    }
}
