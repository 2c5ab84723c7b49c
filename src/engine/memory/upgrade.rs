//! Which part of a machine holds decoding back most: each is doubled in turn.

use super::hardware::Part;
use super::{Forecaster, Hardware};
use crate::error::Result;

/// A smaller gain is within the forecast's error.
const LEAST_SPEEDUP: f64 = 1.05;

pub struct Upgrade {
    pub part: Part,
    /// What the part would be, such as `64.0 GiB`.
    pub amount: String,
    pub speedup: f64,
}

impl Upgrade {
    /// `None` if no part would help.
    pub fn best(forecaster: &Forecaster, hardware: &Hardware) -> Result<Option<Self>> {
        let (placement, now) = forecaster.alone(hardware)?;
        let may_help = |part: &Part| match part {
            Part::Ram | Part::Drive => placement.streams(),
            Part::Vram => !placement.is_unified(),
        };
        let tried = |part| {
            let (better, amount) = hardware.upgraded(part, &placement);
            let speedup = forecaster.alone(&better).ok()?.1.tokens_per_s / now.tokens_per_s;
            (speedup >= LEAST_SPEEDUP).then_some(Self { part, amount, speedup })
        };
        let upgrades =
            [Part::Vram, Part::Drive, Part::Ram].into_iter().filter(may_help).filter_map(tried);
        Ok(upgrades.max_by(|a, b| a.speedup.total_cmp(&b.speedup)))
    }
}
