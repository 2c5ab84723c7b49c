//! What is to be run and where, as both `pulsar plan` and the loader see it.

use super::drafter::Placed;
use super::roles::Offer;
use super::{Model, Options, Placement};
use crate::error::Result;
use crate::plan::Plan;

pub struct Arrangement {
    pub plan: Plan,
    /// What the drafter, if there is one, leaves to the model.
    pub placement: Placement,
    pub drafter: Option<Placed>,
}

impl Arrangement {
    /// Reads no weights. With no offer, the CPU runs everything.
    pub fn new(model: &Model, offers: &[Offer], options: &Options) -> Result<Self> {
        let mut plan = model.plan(options)?;
        let drafter = options.speculation.drafter(model, &mut plan)?;
        let mut placement = Placement::new(model, &plan, offers, options)?;
        let place = |drafter| Placed::new(drafter, (model, &plan), &mut placement, offers, options);
        let drafter = drafter.map(place).transpose()?;
        Ok(Self { plan, placement, drafter })
    }
}
