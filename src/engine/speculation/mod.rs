//! Speculative decoding: guess some tokens, run them in one step, and keep those that were right.
//!
//! Every token is still picked by the usual sampler from the model's own logits, and a row of a
//! decode step has the same bits however many there are. So drafts change the speed, and never the
//! text, at any temperature.

mod governor;
mod ngram;

use std::ops::Deref;
use std::time::{Duration, Instant};

use super::Model;
use super::sequence::Sequence;
use crate::backend::Wanted;
use crate::error::Result;
use crate::plan::DECODE_ROWS;
use governor::Governor;

/// A step runs a known token before its drafts.
pub const MAX_DRAFTS: usize = DECODE_ROWS - 1;

/// Where drafts come from. The default has none.
#[derive(Clone, Debug, Default)]
pub struct Speculation {
    /// How far a draft is extended with what followed its last tokens earlier in the text.
    pub ngram: usize,
    /// A guess at the whole reply, which is drafted whatever that costs.
    pub script: Vec<u32>,
}

impl Speculation {
    /// The longest draft.
    pub fn depth(&self) -> usize {
        if self.script.is_empty() { self.ngram } else { MAX_DRAFTS }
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
        let drafts = self.draft(sequence, token, self.settings.depth().min(rows - 1));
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
    fn draft(&mut self, sequence: &Sequence, token: u32, most: usize) -> Drafts {
        let Speculation { ngram, script } = &self.settings;
        if !script.is_empty() {
            let rest = script.get(sequence.tokens().len() + 1 - self.prompt_len..).unwrap_or(&[]);
            return Drafts::of(&rest[..most.min(rest.len())]);
        }
        let (length, mut drafts) = (self.governor.length(most), Drafts::default());
        ngram::extend(sequence.tokens(), token, &mut drafts, length.min(*ngram));
        drafts
    }
}
