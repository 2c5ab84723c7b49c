//! Speculative decoding: guess some tokens, run them in one step, and keep those that were right.
//!
//! Every token is still picked by the usual sampler from the model's own logits, and a row of a
//! decode step has the same bits however many there are. So drafts change the speed, and never the
//! text, at any temperature.

mod governor;
mod ngram;
mod pair;

use std::ops::Deref;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::Model;
use super::sequence::Sequence;
use crate::backend::Wanted;
use crate::backend::single::Backend;
use crate::error::{Result, note};
use crate::models::Drafter;
use crate::plan::{DECODE_ROWS, Plan};
use governor::Governor;
pub use pair::{Member, Pair};

/// A step runs a known token before its drafts.
pub const MAX_DRAFTS: usize = DECODE_ROWS - 1;

/// Where drafts come from. The default has none.
#[derive(Clone, Debug, Default)]
pub struct Speculation {
    pub network: Option<Network>,
    /// How far a draft is extended with what followed its last tokens earlier in the text.
    pub ngram: usize,
    /// A guess at the whole reply, which is drafted whatever that costs.
    pub script: Vec<u32>,
}

/// A network that starts each draft.
#[derive(Clone, Debug)]
pub enum Network {
    /// The model's own nextn block, run up to so many times.
    Nextn(usize),
    DFlash(PathBuf),
}

impl Speculation {
    /// The longest draft.
    pub fn depth(&self) -> usize {
        if self.script.is_empty() { self.ngram.max(self.network_depth()) } else { MAX_DRAFTS }
    }

    fn network_depth(&self) -> usize {
        match self.network {
            None => 0,
            Some(Network::Nextn(depth)) => depth,
            Some(Network::DFlash(_)) => MAX_DRAFTS,
        }
    }

    /// Records the network, and makes the model's `plan` export what it reads.
    pub(super) fn drafter(&self, model: &Model, plan: &mut Plan) -> Result<Option<Drafter>> {
        match &self.network {
            None => Ok(None),
            Some(Network::DFlash(path)) => Drafter::dflash(path, &model.gguf, plan).map(Some),
            Some(Network::Nextn(_)) => {
                let drafter = Drafter::nextn(&model.gguf, model.contents, plan)?;
                if drafter.is_none() {
                    note!("note: --mtp is ignored: this file has no nextn layer that can draft");
                }
                Ok(drafter)
            }
        }
    }
}

/// How the drafts for one reply fared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Acceptance {
    /// The steps that had drafts.
    pub rounds: usize,
    pub drafted: usize,
    pub accepted: usize,
}

/// The guesses of one round.
#[derive(Clone, Copy, Default)]
pub struct Drafts {
    tokens: [u32; MAX_DRAFTS],
    len: usize,
}

impl Drafts {
    pub fn of(tokens: &[u32]) -> Self {
        let mut drafts = Self::default();
        tokens.iter().for_each(|&token| drafts.push(token));
        drafts
    }

    fn push(&mut self, token: u32) {
        self.tokens[self.len] = token;
        self.len += 1;
    }
}

impl Deref for Drafts {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.tokens[..self.len]
    }
}

/// One step, with its drafting and its rolling back.
struct Round {
    drafted: usize,
    started: Instant,
    /// Until its first token was picked, since a back end may leave the head until then.
    time: Option<Duration>,
}

pub struct Speculator {
    settings: Speculation,
    governor: Governor,
    token_limit: usize,
    prompt_len: usize,
    round: Option<Round>,
    acceptance: Acceptance,
}

impl Speculator {
    /// `streams` says that some experts come from disk.
    pub fn new(settings: &Speculation, model: &Model, streams: bool) -> Result<Self> {
        model.check_tokens(&settings.script)?;
        Ok(Self {
            settings: settings.clone(),
            governor: Governor::new(streams),
            token_limit: model.token_limit(),
            prompt_len: 0,
            round: None,
            acceptance: Acceptance::default(),
        })
    }

    /// Starts on a reply.
    pub fn begin(&mut self, prompt_len: usize) {
        (self.prompt_len, self.acceptance) = (prompt_len, Acceptance::default());
        self.governor.begin();
    }

    pub fn acceptance(&self) -> Option<Acceptance> {
        (self.settings.depth() > 0).then_some(self.acceptance)
    }

    /// Appends `token`, with logits for the next. The reply may have `more` tokens after it.
    pub fn append(&mut self, sequence: &mut Sequence, token: u32, more: usize) -> Result<()> {
        if sequence.accept(token) {
            return Ok(());
        }
        self.end_round(sequence)?;
        let (started, shape) = (Instant::now(), sequence.layout.shape);
        let rows = more.min(shape.batch).min(shape.context - sequence.tokens().len());
        let drafts = self.draft(sequence, token, self.settings.depth().min(rows - 1))?;
        if drafts.is_empty() {
            sequence.step(&[token], Wanted::Last)?;
        } else {
            sequence.verify(token, drafts)?;
        }
        self.round = Some(Round { drafted: drafts.len(), started, time: None });
        Ok(())
    }

    /// Told whenever a token has been picked.
    pub fn picked(&mut self) {
        if let Some(round) = &mut self.round {
            round.time.get_or_insert_with(|| round.started.elapsed());
        }
    }

    /// Rolls back whatever has not been appended. A reply must end with this, however it ends.
    pub fn end_round(&mut self, sequence: &mut Sequence) -> Result<()> {
        let Some(Round { drafted, time, .. }) = self.round.take() else { return Ok(()) };
        let (accepted, started) = (sequence.last_row(), Instant::now());
        sequence.settle()?;
        if let Some(time) = time {
            self.governor.record(drafted, accepted, time + started.elapsed());
        }
        self.acceptance.rounds += usize::from(drafted > 0);
        self.acceptance.drafted += drafted;
        self.acceptance.accepted += accepted;
        Ok(())
    }

    /// At most `most` guesses at what follows `token`.
    fn draft(&self, sequence: &mut Sequence, token: u32, most: usize) -> Result<Drafts> {
        let Speculation { ngram, script, .. } = &self.settings;
        if !script.is_empty() {
            let rest = script.get(sequence.tokens().len() + 1 - self.prompt_len..).unwrap_or(&[]);
            return Ok(Drafts::of(&rest[..most.min(rest.len())]));
        }
        let length = self.governor.length(most);
        let mut drafts = self.ask_network(sequence, token, length, &mut |_, _| Ok(()))?;
        ngram::extend(sequence.tokens(), token, &mut drafts, length.min(*ngram));
        Ok(drafts)
    }

    /// At most `most` of the network's guesses. `watch` is shown the row that each comes from.
    pub fn ask_network(
        &self,
        sequence: &mut Sequence,
        token: u32,
        most: usize,
        watch: &mut dyn FnMut(&mut dyn Backend, usize) -> Result<()>,
    ) -> Result<Drafts> {
        let Some(pair) = Pair::of(sequence.backend.as_mut()).filter(|_| most > 0) else {
            return Ok(Drafts::default());
        };
        pair.draft(token, most.min(self.settings.network_depth()), &mut |backend, row| {
            let mut best = [(0, 0.0)];
            watch(backend, row)?;
            backend.best(row, self.token_limit, &mut best)?;
            // A damaged drafter's logits may not be numbers, and then name no token.
            Ok(best[0].0.min(self.token_limit as u32 - 1))
        })
    }
}
