//! Loads a model within the machine's memory, and runs prompts on it.
//!
//! [`Model::open`] checks the file, [`Engine::load`] places it, [`Engine::add`] takes requests,
//! and each [`Engine::step`] advances them, computing only what earlier prompts have not.

mod drafter;
mod generation;
mod layout;
mod load;
mod memory;
mod model;
mod options;
mod request;
mod reuse;
mod sampler;
mod scheduler;
mod sequence;
mod speculation;
mod stop;
#[cfg(test)]
mod toy;

use std::ops::ControlFlow;
use std::sync::Arc;

pub use memory::{
    Arrangement, Budget, Cards, Channel, Forecast, Limits, Placement, Traffic, open_gpu,
    share_of_hottest, speed_limit,
};
pub use model::Model;
pub use options::{ContextSize, Device, Gpu, MAX_CONTEXT, Options, Parallel};
pub use request::{Event, Events, Finish, LoadReport, Outcome, Request, RequestId, Token};
pub use reuse::Prefill;
pub use sampler::{Constraint, Sampling};
pub use speculation::{Acceptance, MAX_DRAFTS, Network, Speculation};
pub use stop::StopFilter;

use crate::backend::Wanted;
use crate::backend::single::Backend;
use crate::error::Result;
use crate::experts::{Usage, WarmStart};
use reuse::Archive;
use scheduler::Scheduler;
use sequence::Sequence;
use speculation::{Drafts, Speculator};

/// One model and one live sequence. It stays on the thread that loaded it; other threads can
/// share its [`Model`] and [`Usage`]. Dropping it saves what [`Engine::save`] does.
pub struct Engine {
    pub model: Arc<Model>,
    pub usage: Arc<Usage>,
    pub placement: Placement,
    scheduler: Scheduler,
    sequence: Sequence,
    speculator: Speculator,
    archive: Archive,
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

    /// Makes the sequence hold `prompt`, with [`Self::logits`] for the next token. `report` hears
    /// of each chunk, and may break off: what is done then stays for the next call.
    pub fn feed(
        &mut self,
        prompt: &[u32],
        report: &mut dyn FnMut(Prefill) -> Result<ControlFlow<()>>,
    ) -> Result<Prefill> {
        self.model.check_prompt(prompt, self.context())?;
        self.archive.feed(&mut self.sequence, prompt, prompt.len(), report)
    }

    /// Forgets the live sequence.
    pub fn clear(&mut self) -> Result<()> {
        self.sequence.rewind(0)
    }

    /// Appends from one token to a batch of them, with no attempt at reuse.
    pub fn forward(&mut self, tokens: &[u32], wanted: Wanted) -> Result<()> {
        self.model.check_tokens(tokens)?;
        self.sequence.step(tokens, wanted)
    }

    /// Appends any number of tokens in the same way, with logits for the last.
    pub fn append(&mut self, tokens: &[u32]) -> Result<()> {
        let mut chunks = tokens.chunks(self.batch());
        while let Some(chunk) = chunks.next() {
            self.forward(chunk, if chunks.len() == 0 { Wanted::Last } else { Wanted::None })?;
        }
        Ok(())
    }

    /// Appends the first token as a round of speculation does: the others are its drafts, and are
    /// all looked at and taken back.
    pub fn verify(&mut self, tokens: &[u32]) -> Result<()> {
        self.model.check_tokens(tokens)?;
        self.sequence.verify(tokens[0], Drafts::of(&tokens[1..]))?;
        let (backend, limit) = (self.sequence.backend.as_mut(), self.model.token_limit());
        let looked =
            (0..tokens.len()).try_for_each(|row| backend.best(row, limit, &mut [(0, 0.0)]));
        self.sequence.settle().and(looked)
    }

    /// The logits behind each of the network's guesses at what follows the likeliest next token.
    pub fn draft_logits(&mut self) -> Result<Vec<Vec<f32>>> {
        let (token, mut rows) = (self.best()?, Vec::new());
        let most = (self.context() - self.sequence.tokens().len()).saturating_sub(1);
        self.speculator.ask_network(&mut self.sequence, token, most, &mut |backend, row| {
            backend.logits(row).map(|logits| rows.push(logits.to_vec()))
        })?;
        Ok(rows)
    }

    /// Those of the next token.
    pub fn logits(&mut self) -> Result<&[f32]> {
        let row = self.sequence.last_row();
        self.sequence.backend.logits(row)
    }

    /// The likeliest next token.
    pub fn best(&mut self) -> Result<u32> {
        let (row, mut best) = (self.sequence.last_row(), [(0, 0.0)]);
        self.sequence.backend.best(row, self.model.token_limit(), &mut best)?;
        Ok(best[0].0)
    }

    /// For other rows' logits, the profile, and waiting for background loads.
    pub fn backend(&mut self) -> &mut dyn Backend {
        self.sequence.backend.as_mut()
    }

    /// Keeps this run's picks out of the census: random tokens say nothing of real use.
    pub fn leave_census_alone(&mut self) {
        self.warm_start.stop_saving();
    }

    /// Writes the census and, with a state directory, the live sequence. Failures are only noted.
    pub fn save(&mut self) {
        self.warm_start.save();
        if self.speculator.end_round(&mut self.sequence).is_ok() {
            self.archive.persist(&mut self.sequence);
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.save();
    }
}
