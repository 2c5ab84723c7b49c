//! Predicts the speed of decoding and of prefill from a plan, the placement and a few quick measurements.

use std::sync::Arc;

use super::hardware::DiskRate;
use super::routing::Routing;
use super::stretch::USUAL_ROWS;
use super::timing::Timing;
use super::{Budget, Hardware, Placement, Traffic};
use crate::backend::ngrams;
use crate::engine::{ContextSize, Model, Options};
use crate::error::{Error, Result};
use crate::experts::{Catalog, Usage, WarmStart};
use crate::plan::{Capacity, DECODE_ROWS, PAGE_POSITIONS, Plan};

pub struct Forecast {
    pub traffic: Traffic,
    /// Whether the hit rates come from this model's census or hotlist.
    pub from_census: bool,
    /// If experts come from the drive.
    pub disk: Option<DiskRate>,
    pub tokens_per_s: f64,
    /// Of all sequences together with every slot in use, if there are several.
    pub total_tokens_per_s: Option<f64>,
    /// A prompt of one full chunk, and a long one.
    pub prompts: [PromptForecast; 2],
}

#[derive(Clone, Copy)]
pub struct PromptForecast {
    pub tokens: usize,
    pub tokens_per_s: f64,
}

/// A model, to be tried on any machine.
pub struct Forecaster<'a> {
    model: &'a Model,
    plan: Plan,
    routing: Routing,
    from_census: bool,
    options: &'a Options,
}

impl<'a> Forecaster<'a> {
    pub fn new(model: &'a Model, plan: Plan, options: &'a Options) -> Result<Self> {
        let catalog = Catalog::new(&plan.banks);
        let usage = Arc::new(Usage::new(&catalog));
        let warm_start = WarmStart::load(&model.gguf, usage, options.census, &options.hotlist)?;
        let counted = Routing::counted(&catalog, &plan.visits, warm_start.counts());
        let from_census = counted.is_some();
        let routing = counted.unwrap_or_else(|| Routing::usual(&catalog));
        Ok(Self { model, plan, routing, from_census, options })
    }

    /// Places the model without a drafter.
    pub fn alone(&self, hardware: &Hardware) -> Result<(Placement, Forecast)> {
        let placement = Placement::on(self.model, &self.plan, &hardware.machine, self.options)?;
        self.forecast(&placement, hardware).map(|forecast| (placement, forecast))
    }

    /// At the options' depth, once the caches are warm.
    pub fn forecast(&self, placement: &Placement, hardware: &Hardware) -> Result<Forecast> {
        let (timing, shape) = (self.timing(placement, hardware)?, &placement.budget.shape);
        let decode = |rows: usize| -> Result<f64> {
            let step_s = timing.decode_s(&self.traffic(placement, rows, rows), rows)?;
            Ok(rows as f64 / (step_s + rows as f64 * timing.depth_s(1)?))
        };
        let slots = shape.capacity.slots;
        let mut traffic = self.traffic(placement, 1, 1);
        if self.options.depth > 0 {
            traffic.dense_bytes +=
                Traffic::state_bytes(&self.plan, shape, self.options.depth) as f64;
        }
        Ok(Forecast {
            traffic,
            from_census: self.from_census,
            disk: timing.disk,
            tokens_per_s: decode(1)?,
            total_tokens_per_s: (slots > 1).then(|| decode(slots)).transpose()?,
            prompts: self.prompts(placement, hardware)?,
        })
    }

    /// A context that is left open grows with the prompt, and the chunk with it.
    fn prompts(&self, placement: &Placement, hardware: &Hardware) -> Result<[PromptForecast; 2]> {
        let long = USUAL_ROWS.min(self.model.sound_context());
        let grows = matches!(self.options.context, ContextSize::AtMost(most) if most < long)
            && self.options.depth == 0;
        let options = Options { context: ContextSize::Exactly(long), ..self.options.clone() };
        let place = || Placement::on(self.model, &self.plan, &hardware.machine, &options);
        let grown = grows.then(place).and_then(Result::ok);
        let placement = grown.as_ref().unwrap_or(placement);
        let timing = self.timing(placement, hardware)?;
        let Budget { shape, stretch, .. } = placement.budget;
        let traffic = |rows| self.traffic(placement, 1, rows);
        let token_rows_s = ngrams::reads_per_token(&self.plan, shape.step_rows())
            .map_or(0.0, |(table, reads)| {
                reads as f64 / hardware.row_rate(self.model, table, options.io)
            });
        let forecast = |tokens: usize| {
            let sweeps = tokens.div_ceil(stretch.rows.max(shape.batch));
            let disk_s = sweeps as f64 * timing.disk_s(&traffic(tokens / sweeps))
                + tokens as f64 * token_rows_s;
            let time_s = timing.prefill_s(&traffic(shape.batch), tokens, disk_s)?
                + timing.depth_s(tokens)?;
            Ok::<_, Error>(PromptForecast { tokens, tokens_per_s: tokens as f64 / time_s })
        };
        Ok([forecast(shape.batch)?, forecast(long.min(shape.context).max(shape.batch))?])
    }

    /// The time of one sequence's decode step with so many rows, in a short context.
    pub(super) fn step_s(
        &self,
        placement: &Placement,
        hardware: &Hardware,
        rows: usize,
    ) -> Result<f64> {
        self.timing(placement, hardware)?.decode_s(&self.traffic(placement, 1, rows), rows)
    }

    fn timing<'t>(
        &'t self,
        placement: &'t Placement,
        hardware: &'t Hardware,
    ) -> Result<Timing<'t>> {
        let disk = placement.streams().then(|| hardware.disk());
        let gpu = hardware.gpu_rates(placement)?;
        Ok(Timing { plan: &self.plan, placement, hardware, options: self.options, disk, gpu })
    }

    fn traffic(&self, placement: &Placement, slots: usize, rows: usize) -> Traffic {
        let pages = slots * self.options.depth.div_ceil(PAGE_POSITIONS).max(1);
        let pages = pages.min(placement.budget.shape.capacity.pages);
        let lent_bytes = placement.borrowed_by(Capacity { slots, pages });
        let is_decode = rows <= slots.max(DECODE_ROWS);
        let idle_bytes = if is_decode { placement.idle_cache_bytes(pages) } else { 0 };
        self.routing.traffic(&self.plan, placement, rows, [lent_bytes, idle_bytes])
    }
}
