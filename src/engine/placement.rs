//! Where everything goes, decided before a weight is read.

use std::fmt;

use super::budget::{Budget, Demand, Needs};
use super::layout::Layout;
use super::roles::{Host, Load, Offer, Roles};
use super::vram::VramBudget;
use super::{Cards, Model, Options};
use crate::backend::cpu::{self, Cpu};
use crate::backend::cuda::{self, Cuda};
use crate::error::{Error, Result, note};
use crate::experts::Catalog;
use crate::plan::{Plan, StateShape};
use crate::sys::memory;
use crate::sys::workers::Workers;
use crate::util::Size;

const CPU_BATCH: usize = 512;

pub struct Placement {
    /// `None` where the CPU runs the plan.
    pub roles: Option<Roles>,
    pub threads: usize,
    /// Of the host's memory.
    pub budget: Budget,
}

/// What holds for any back end.
fn common_needs(plan: &Plan, catalog: &Catalog, shape: &StateShape) -> Needs {
    let layout = Layout::new(&plan.states, *shape);
    Needs {
        least_cache_bytes: catalog.bytes_of(&catalog.slots_for(0, true)),
        full_cache_bytes: catalog.total_slot_bytes(),
        checkpoint_bytes: layout.checkpoint_bytes(),
        conversation_bytes: layout.total_bytes(),
        ..Needs::default()
    }
}

impl Placement {
    /// With no offer, the CPU runs the plan.
    pub fn new(model: &Model, plan: &Plan, offers: &[Offer], options: &Options) -> Result<Self> {
        // Look-ahead always has its room, as the chunk must not depend on whether it is used.
        let plan = &plan.with_look_ahead(1);
        let threads = options.threads.unwrap_or_else(Workers::default_count);
        let unknown = || Error::new("cannot tell how much memory is free").cure("mount /proc");
        let available_bytes =
            memory::available_bytes().ok_or_else(unknown)?.saturating_sub(options.set_aside_bytes);
        let (catalog, trained_context) = (Catalog::new(&plan.banks), model.sound_context());
        if offers.is_empty() {
            let needs = |&shape: &StateShape| {
                let cpu::Footprint { weight_bytes, state_bytes, scratch_bytes } =
                    Cpu::footprint(plan, cpu::Options { shape, threads, profile: false });
                let common = common_needs(plan, &catalog, &shape);
                Needs { weight_bytes, state_bytes, scratch_bytes, ..common }
            };
            let demand =
                Demand { available_bytes, trained_context, usual_batch: CPU_BATCH, needs: &needs };
            return Ok(Self { roles: None, threads, budget: Budget::new(options, &demand)? });
        }

        let load = Load {
            trained_context,
            full_cache_bytes: catalog.total_slot_bytes(),
            expert_bytes: catalog.classes().iter().map(|class| class.slot_bytes).max().unwrap_or(0),
            latent: plan.has_latent_attention(),
            footprint: &|device, shape| Cuda::footprint(offers[device].traits, plan, shape),
            sections: &|cut, shape| cuda::section_bytes(plan, cut, &shape),
        };
        let needs = |roles: &Roles, shape: &StateShape| Needs {
            scratch_bytes: cuda::Transfers::host_bytes(plan, &roles.split(), shape),
            ..common_needs(plan, &catalog, shape)
        };
        let host = Host { available_bytes, needs: &needs };
        let (roles, budget) = host.plan(offers, &load, options)?;
        for device in roles.used() {
            Cuda::check(offers[device].traits, plan, budget.shape)?;
        }
        Ok(Self { roles: Some(roles), threads, budget })
    }

    pub fn backend_name(&self) -> &str {
        if self.roles.is_some() { "cuda" } else { "cpu" }
    }

    /// That of the main GPU.
    pub fn vram(&self) -> Option<&VramBudget> {
        self.roles.as_ref().map(|roles| &roles.vram)
    }

    pub fn main_gpu<'a>(&self, cards: &'a mut Cards) -> Option<&'a mut cuda::Gpu> {
        self.roles.as_ref().map(|roles| &mut cards.gpus[roles.main])
    }

    pub fn is_unified(&self) -> bool {
        self.roles.as_ref().is_some_and(|roles| roles.main_offer().unified)
    }

    /// On all GPUs.
    pub fn vram_expert_bytes(&self) -> usize {
        self.roles.as_ref().map_or(0, Roles::expert_bytes)
    }

    /// The dense weights that do not fit on the main GPU.
    pub fn overflow_bytes(&self) -> usize {
        self.vram().map_or(0, VramBudget::overflow_bytes)
    }

    pub fn note_overflow(&self, options: &Options) {
        let bytes = self.overflow_bytes();
        if bytes > 0 {
            let size = Size::from(bytes);
            note!("note: {size} of dense weights stay in RAM, and cross PCIe for every token");
            if options.dense_format.is_none() {
                note!("  --dense-type q4_K can make them smaller, at some cost in accuracy");
            }
        }
    }

    /// Whether some experts have to stay on disk.
    pub fn streams(&self) -> bool {
        let cached_bytes = self.budget.cache_bytes + self.vram_expert_bytes();
        !self.vram().is_some_and(|vram| vram.resident)
            && cached_bytes < self.budget.needs.full_cache_bytes
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let StateShape { context, batch, .. } = self.budget.shape;
        let name = self.roles.as_ref().map_or("cpu".into(), |roles| roles.main_offer().to_string());
        write!(f, "{name}, {} threads, context {context}, prefill chunk {batch}", self.threads)
    }
}
