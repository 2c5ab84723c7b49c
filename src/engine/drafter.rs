//! Finds room for a drafter beside its model, and starts it as a back end of its own.

use std::sync::Arc;

use super::budget::Budget;
use super::load::open_store;
use super::roles::Offer;
use super::speculation::{Member, Pair};
use super::{ContextSize, Gpu, Model, Options, Placement};
use crate::backend::cuda;
use crate::error::{Context, Result, note};
use crate::experts::{Catalog, Usage};
use crate::gguf::Gguf;
use crate::models::Drafter;
use crate::plan::{Plan, StateShape};
use crate::util::Size;

/// A drafter takes a prompt in smaller chunks than its model, to save scratch.
const BATCH: usize = 512;
/// Every draft uses the drafter's experts, so they may take one part in so many of the memory that
/// the model would cache experts in, or leave unused.
const CACHE_PARTS: usize = 8;
/// Where the model streams from disk, they get no more than this many of its layers do.
const USES_IN_A_ROUND: usize = 2;

/// A drafter that has its place.
pub struct Placed {
    drafter: Drafter,
    pub placement: Placement,
    options: Options,
}

impl Placed {
    /// `placement` is the model's alone, and becomes what the drafter leaves it. The drafter
    /// goes to the device that was the main one.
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
        let (Budget { shape, available_bytes, cache_bytes, .. }, vram) =
            (placement.budget, placement.vram().copied());
        let spare_ram = available_bytes + cache_bytes - placement.budget.total_bytes();
        let spare_vram = vram.map(|vram| vram.free_bytes - (vram.total_bytes() - vram.cache_bytes));
        let streams = placement.streams();
        let layers = if streams { plan.banks.len() / USES_IN_A_ROUND } else { 0 };
        let part = |bytes: usize| Size::from(bytes / CACHE_PARTS.max(layers));
        let own = Options {
            host_cache: Some(part(spare_ram)),
            device_cache: spare_vram.map(part),
            attention_gpu: Gpu::Off,
            cpu_lane: Some(false),
            reuse: Some(Size(0)),
            profile: false,
            ..options.clone()
        };
        let main = placement.roles.as_ref().map_or(0..0, |roles| roles.main..roles.main + 1);
        let place = |offer: &[Offer], StateShape { context, batch, .. }| {
            let (context, batch) = (ContextSize::Exactly(context), Some(batch.min(BATCH)));
            Placement::new(model, &drafter.plan, offer, &Options { context, batch, ..own.clone() })
                .context(|| "placing the drafter")
        };
        let beside = |drafter: &Placement| {
            let (mut left, set_aside_bytes) = (offers.to_vec(), drafter.budget.total_bytes());
            if let Some(vram) = drafter.vram() {
                left[main.start].free_bytes -= vram.total_bytes();
            }
            let context = match options.context {
                ContextSize::AtMost(_) => ContextSize::AtMost(shape.context),
                exactly => exactly,
            };
            // The chunk decides the order of sums, so the drafter must not change it.
            let batch = Some(shape.batch);
            let rest = Options { context, batch, set_aside_bytes, ..options.clone() };
            Placement::new(model, plan, &left, &rest).context(|| "beside the drafter")
        };

        let mut offer = offers[main.clone()].to_vec();
        let at_most = place(&offer, shape)?;
        let mut rest = beside(&at_most)?;
        // Weights that only drafts read should cross PCIe, rather than those that every token does.
        if let Some((taken, spare)) = at_most.vram().zip(spare_vram)
            && rest.overflow_bytes() > placement.overflow_bytes()
        {
            let least = taken.total_bytes() - taken.dense_bytes;
            offer[0].free_bytes = spare.clamp(least, taken.total_bytes());
            rest = beside(&place(&offer, shape)?)?;
        }
        *placement = rest;
        let placement = place(&offer, placement.budget.shape)?;
        if streams {
            let vram = placement.vram().filter(|_| !placement.is_unified());
            let bytes = placement.budget.total_bytes() + vram.map_or(0, |vram| vram.total_bytes());
            note!(
                "note: the drafter takes {} from a model that streams, even while it drafts nothing",
                Size::from(bytes)
            );
        }
        Ok(Self { drafter, placement, options: own })
    }

    pub fn plan(&self) -> &Plan {
        &self.drafter.plan
    }

    /// Its own file, unless it is in the model's.
    pub fn gguf(&self) -> Option<&Gguf> {
        self.drafter.gguf.as_ref()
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
