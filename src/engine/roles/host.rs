//! The host's memory beside the GPUs' roles. Where memory is unified, the two are one budget.

use super::{Load, Offer, Roles};
use crate::engine::budget::{Budget, Demand, Needs};
use crate::engine::{ContextSize, Options};
use crate::error::Result;
use crate::plan::StateShape;
use crate::util::Size;

/// With every expert in VRAM, the host cache only carries them there.
const STAGING_BYTES: usize = 256 << 20;
/// One part in this many of unified memory is never planned, whatever is asked for. It is all
/// pinned, so a machine that runs out of it freezes, where another would swap or kill us.
const UNIFIED_RESERVE: usize = 8;

pub struct Host<'a> {
    pub available_bytes: usize,
    /// Whatever is not on a device, with a cache for all experts.
    pub needs: &'a dyn Fn(&Roles, &StateShape) -> Needs,
}

impl Host<'_> {
    /// A pure function of the descriptions, so that any machine can be planned for or tested.
    pub fn plan(
        &self,
        offers: &[Offer],
        load: &Load,
        options: &Options,
    ) -> Result<(Roles, Budget)> {
        let mut offers = offers.to_vec();
        for offer in offers.iter_mut().filter(|offer| offer.unified) {
            offer.free_bytes = offer.free_bytes.min(self.unified_bytes());
        }
        let attempt = |options: &Options| {
            let roles = Roles::new(&offers, load, options)?;
            self.budget(&roles, load, options).map(|budget| (roles, budget))
        };
        let (usual, asked) = (attempt(options), options.host_cache.or(options.device_cache));
        let stands = match &usual {
            Ok((roles, _)) => {
                !roles.main_offer().unified || (roles.vram.resident && asked.is_none())
            }
            Err(_) => !offers.iter().any(|offer| offer.unified),
        };
        if stands {
            return usual;
        }
        attempt(&Options { device_cache: Some(Size(0)), host_cache: asked, ..options.clone() })
    }

    fn unified_bytes(&self) -> usize {
        self.available_bytes - self.available_bytes / UNIFIED_RESERVE
    }

    fn budget(&self, roles: &Roles, load: &Load, options: &Options) -> Result<Budget> {
        let (vram, unified) = (&roles.vram, roles.main_offer().unified);
        let needs = |shape: &StateShape| {
            let mut needs = (self.needs)(roles, shape);
            needs.weight_bytes += vram.footprint.host_bytes + vram.overflow_bytes();
            if vram.resident {
                let most = STAGING_BYTES.max(needs.least_cache_bytes);
                needs.full_cache_bytes = needs.full_cache_bytes.min(most);
            }
            if unified {
                let [dense, state, scratch, experts] = vram.parts().map(|part| part.1);
                needs.weight_bytes += dense + experts;
                needs.state_bytes += state;
                needs.scratch_bytes += scratch;
            }
            needs
        };
        let demand = Demand {
            available_bytes: if unified { self.unified_bytes() } else { self.available_bytes },
            trained_context: load.trained_context,
            usual_batch: vram.shape.batch,
            needs: &needs,
        };
        let (context, batch) = (ContextSize::Exactly(vram.shape.context), Some(vram.shape.batch));
        Budget::new(&Options { context, batch, ..options.clone() }, &demand)
    }
}
