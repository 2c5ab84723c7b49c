//! Loads a model within the machine's memory, and runs prompts on it.
//!
//! [`Model::open`] checks the file, [`Engine::load`] places it, [`Engine::add`] takes requests,
//! and each [`Engine::step`] advances them, computing only what earlier prompts have not.

mod backends;
mod cache;
mod direct;
mod drafter;
mod generation;
mod layout;
mod load;
mod memory;
mod model;
mod options;
mod phases;
mod request;
mod sampler;
mod scheduler;
mod sequence;
mod speculation;
mod stop;
mod stretch;
#[cfg(test)]
mod toy;
mod vision;

use std::sync::Arc;

pub use memory::{
    Arrangement, Budget, Cards, Channel, Description, Forecast, Forecaster, Hardware, Limits, Part,
    Placement, Traffic, Upgrade, open_gpu, share_of_hottest, speed_limit,
};
pub use model::Model;
pub use options::{ContextSize, Device, Gpu, MAX_CONTEXT, Options, Parallel};
pub use request::{
    Event, Events, Finish, LoadReport, Outcome, Prefill, PromptScorer, PromptToken, Request,
    RequestId, Token,
};
pub use sampler::{Constraint, Sampling};
pub use speculation::{Acceptance, MAX_DRAFTS, Network, Speculation};
pub use stop::StopFilter;
pub use vision::{MAX_PICTURES, Picture, Placed, Projector, Sight};

use crate::error::{Kind, Result};
use crate::experts::{Usage, WarmStart};
use direct::Direct;
use scheduler::Scheduler;

/// One model and its requests. It stays on the thread that loaded it; other threads can
/// share its [`Model`] and [`Usage`]. Dropping it saves all that it has computed.
pub struct Engine {
    pub model: Arc<Model>,
    pub usage: Arc<Usage>,
    pub placement: Placement,
    scheduler: Scheduler,
    direct: Option<Direct>,
    warm_start: WarmStart,
}

impl Engine {
    /// The most tokens that a sequence can hold.
    pub fn context(&self) -> usize {
        self.placement.budget.shape.context
    }

    /// The most tokens in one step.
    pub fn batch(&self) -> usize {
        self.placement.budget.shape.batch
    }

    /// Fails if the prompt is empty, has a bad id or does not fit the context.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        self.model.check_prompt(&request.prompt, self.context())?;
        self.sight().check(&request.tiles)?;
        self.end_direct()?;
        Ok(self.scheduler.add(request))
    }

    pub fn sight(&self) -> Sight {
        Sight { layout: self.scheduler.encoding.as_ref().map(|it| it.layout), batch: self.batch() }
    }

    /// The next step finishes the request, unless it has finished already. What was computed is
    /// kept for the next prompt that starts with it.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancel(id);
    }

    /// Replaces `events` with those of one step. It fails only if no request could run any more.
    pub fn step(&mut self, events: &mut Events) -> Result<()> {
        self.scheduler.step(events)
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// For a pause between requests: spends a few milliseconds on what the next would otherwise wait
    /// for, and returns whether there is more of that.
    pub fn warm_up(&mut self) -> Result<bool> {
        match self.scheduler.backends.warm_up() {
            // The request that needs it tries again, and hears of the failure.
            Err(error) if error.kind != Kind::Fatal => Ok(false),
            result => result,
        }
    }

    pub fn load_report(&self) -> LoadReport {
        self.scheduler.load_report()
    }

    /// Keeps this run's picks out of the census: random tokens say nothing of real use.
    pub fn leave_census_alone(&mut self) {
        self.warm_start.stop_saving();
    }

    /// Writes the census and, with a state directory, starts on the conversations that have ended.
    /// Each step then writes a little, as does [`Self::save_some`]. Failures are only noted.
    pub fn save(&mut self) {
        self.warm_start.save();
        self.scheduler.cache.save();
    }

    pub fn is_saving(&self) -> bool {
        self.scheduler.cache.is_writing()
    }

    pub fn save_some(&mut self) {
        self.scheduler.cache.write_some(&mut self.scheduler.backends);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.warm_start.save();
        if self.end_direct().is_ok() {
            self.scheduler.close();
        }
    }
}
