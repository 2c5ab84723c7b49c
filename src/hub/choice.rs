//! What each quantization would do on a machine, and which to take.

use super::quant::Quant;
use crate::engine::{Forecast, Forecaster, Hardware, Model, Options, Placement};
use crate::error::{Error, Result};

/// Faster than people read.
const GOOD_TOKENS_PER_S: f64 = 10.0;
/// Where none is that fast, this share of the fastest's speed will do.
const GOOD_SHARE: f64 = 0.8;

pub struct Row {
    pub quant: Quant,
    /// Or why it would not run.
    pub outlook: Result<(Placement, Forecast)>,
    pub fits_disk: bool,
}

pub struct Choice {
    pub row: usize,
    pub reason: String,
}

impl Row {
    pub fn new(quant: Quant, model: Result<Model>, hardware: &Hardware, options: &Options) -> Self {
        let outlook = model.and_then(|model| {
            Forecaster::new(&model, model.plan(options)?, options)?.alone(hardware)
        });
        Self { quant, outlook, fits_disk: true }
    }

    fn speed(&self) -> Option<f64> {
        self.outlook.as_ref().ok().map(|(_, forecast)| forecast.tokens_per_s)
    }
}

/// Fails with the smallest's obstacle if none would run.
pub fn choose(rows: &[Row]) -> Result<Choice> {
    let runs = rows.iter().enumerate().filter_map(|(at, row)| Some((at, row, row.speed()?)));
    let mut runs = Vec::from_iter(runs);
    let mut among = "";
    if runs.iter().any(|run| run.1.fits_disk) && runs.iter().any(|run| !run.1.fits_disk) {
        runs.retain(|run| run.1.fits_disk);
        among = " that fits the disk and";
    }
    let fastest = runs.iter().map(|run| run.2).fold(0.0, f64::max);
    let is_good = fastest >= GOOD_TOKENS_PER_S;
    runs.retain(|run| run.2 >= if is_good { GOOD_TOKENS_PER_S } else { GOOD_SHARE * fastest });
    // More than 8 bits cost speed and space, and gain nothing that can be measured.
    let count = runs.len();
    if runs.iter().any(|run| run.1.quant.format().contains("Q8")) {
        runs.retain(|run| !["16", "32"].iter().any(|bits| run.1.quant.format().ends_with(bits)));
    }
    let bits = if runs.len() < count { " of up to 8 bits" } else { "" };
    let Some(&(row, _, speed)) = runs.iter().max_by_key(|run| run.1.quant.bytes()) else {
        let obstacle = rows.iter().find_map(|row| row.outlook.as_ref().err());
        return Err(obstacle.cloned().unwrap_or_else(|| Error::new("there is no model to choose")));
    };
    let among = if among.is_empty() { " that" } else { among };
    let reason = match is_good {
        true => format!("the largest{bits}{among} should decode {GOOD_TOKENS_PER_S} tok/s or more"),
        false => format!(
            "none reaches {GOOD_TOKENS_PER_S} tok/s, and it is the largest{among} is near the fastest"
        ),
    };
    Ok(Choice { row, reason: format!("{reason} (about {speed:.1})") })
}
