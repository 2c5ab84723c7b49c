//! Divides the machine's memory once, at load, so that what loads never runs out later.
//!
//! [`plan`] is a pure function of each model's needs and a description of the machine. It first
//! places one sequence, which settles the context, the prefill chunk and each device's role. Then
//! it makes room for a drafter, and last for as many more sequences as cost that one nothing.

mod arrangement;
mod cards;
mod depth;
mod drafter;
mod encoder;
mod forecast;
mod hardware;
mod host;
mod idle;
mod limits;
mod needs;
mod nextn;
mod parallel;
mod placement;
mod roles;
mod routing;
mod solver;
mod stretch;
#[cfg(test)]
mod tests;
mod timing;
mod upgrade;
mod vram;

use std::fmt;

pub use arrangement::Arrangement;
pub use cards::{Cards, open_gpu};
pub use encoder::EncoderSite;
pub use forecast::{Forecast, Forecaster};
pub use hardware::{Description, Hardware, Part};
pub use host::Budget;
pub use limits::{Channel, Limits, Traffic, speed_limit};
pub use placement::Placement;
pub use roles::Roles;
pub use routing::share_of_hottest;
pub use upgrade::Upgrade;

use super::Options;
use crate::backend::cuda::Traits;
use crate::error::Result;
use crate::util::{GIB, Size};
use drafter::DrafterSite;
use needs::ModelNeeds;
use solver::{Settings, Solver};

/// A context that may shrink does so down to this.
const LEAST_CONTEXT: usize = 256;

#[derive(Clone, Debug)]
pub struct Machine {
    /// The RAM that is available.
    pub ram_bytes: usize,
    pub threads: usize,
    /// With none, the CPU runs everything.
    pub devices: Vec<DeviceInfo>,
}

/// A GPU or a share of one, as measured.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub index: usize,
    pub name: String,
    pub traits: Traits,
    pub free_bytes: usize,
    /// The part of that which is left to the driver.
    pub margin_bytes: usize,
    /// From the host to the device. A lone device's is not measured.
    pub link_bytes_per_s: Option<f64>,
    /// Whether its memory is the host's.
    pub unified: bool,
}

struct MemoryPlan {
    /// In what the other models leave.
    target: Placement,
    drafter: Option<Placement>,
}

fn plan(
    machine: &Machine,
    target: &dyn ModelNeeds,
    drafter: Option<&dyn ModelNeeds>,
    options: &Options,
) -> Result<MemoryPlan> {
    let solver = Solver::new(target, machine.clone(), options, Settings::of_target(options));
    let alone = solver.place(options.context, options.batch)?;
    let site = drafter.map(|drafter| DrafterSite::new(drafter, &solver, &alone));
    let single = match &site {
        Some(site) => site.place(&solver, &alone)?,
        None => MemoryPlan { target: alone, drafter: None },
    };
    Ok(parallel::widen(single, &solver, site.as_ref()))
}

impl DeviceInfo {
    fn room_bytes(&self) -> usize {
        self.free_bytes.saturating_sub(self.margin_bytes)
    }
}

/// `context`, then each half of it that is still of use.
fn halvings(context: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(context), |context| {
        Some(context / 2).filter(|&c| c >= LEAST_CONTEXT)
    })
}

/// A size to suggest for a flag, rounded down.
fn flag_gib(bytes: usize) -> f64 {
    (bytes as f64 / GIB as f64 * 100.0).floor() / 100.0
}

fn write_sum(f: &mut fmt::Formatter<'_>, parts: &[(&str, usize)]) -> fmt::Result {
    let used = parts.iter().filter(|part| part.1 > 0);
    let terms: Vec<_> =
        used.map(|&(name, bytes)| format!("{name} {}", Size::from(bytes))).collect();
    let total: usize = parts.iter().map(|part| part.1).sum();
    write!(f, "{} = {}", terms.join(" + "), Size::from(total))
}
