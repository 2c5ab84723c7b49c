//! The log-probabilities of a prompt that is echoed, by which evaluation harnesses score a text.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::job::Update;
use super::refusal::{Outcome, Refusal};
use super::reply::{Candidate, Scored};
use crate::engine::{PromptScorer, PromptToken};
use crate::error::Result;
use crate::tokenizer::Tokenizer;

/// The most log-probabilities, alternatives included, that one response holds of its prompts.
const MAX_ENTRIES: usize = 1 << 20;

pub fn check_size(tokens: usize, alternatives: usize) -> Outcome<()> {
    match tokens * (1 + alternatives) {
        ..=MAX_ENTRIES => Ok(()),
        entries => Err(Refusal::invalid(format!(
            "'echo' would list {entries} log-probabilities, past the limit of {MAX_ENTRIES}; \
             send fewer prompts at once, or lower 'logprobs'"
        ))),
    }
}

pub struct Echo {
    pub choice: usize,
    pub tokenizer: Arc<Tokenizer>,
    pub updates: Sender<(usize, Update)>,
}

impl Echo {
    pub fn send(&self, id: u32, logprob: f32, alternatives: &[(u32, f32)]) {
        let candidate = |&(id, logprob): &(u32, f32)| Candidate {
            bytes: self.tokenizer.bytes(id).into(),
            logprob,
        };
        let alternatives = alternatives.iter().map(candidate).collect();
        let scored = Scored { token: candidate(&(id, logprob)), alternatives };
        let _ = self.updates.send((self.choice, Update::Scored(scored)));
    }
}

impl PromptScorer for Echo {
    fn score(&mut self, token: PromptToken) -> Result<()> {
        self.send(token.id, token.logprob, token.alternatives);
        Ok(())
    }
}
