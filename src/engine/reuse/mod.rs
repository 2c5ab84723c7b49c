//! Feeds prompts, computing only what no earlier conversation already has.

mod owner;
mod state_dir;
#[cfg(test)]
mod tests;

use std::ops::ControlFlow;

pub use owner::Owner;
pub use state_dir::StateDir;

use super::sequence::{Outline, Sequence, common_len};
use crate::backend::Wanted;
use crate::error::{Result, note};

/// A template opens the reply with a few tokens that it may write differently in the next turn's
/// history. So a prompt's checkpoint sits this far from its end, and so much may differ in what
/// still counts as the same conversation.
const PROMPT_TAIL: usize = 8;
const MAX_PARKED: usize = 16;

/// How far a prompt has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Prefill {
    /// Tokens that did not have to be computed.
    pub reused: usize,
    /// Those included.
    pub done: usize,
    pub total: usize,
}

/// Conversations other than the one in the back end.
pub struct Archive {
    /// Least recently used first.
    parked: Vec<(Outline, Vec<u8>)>,
    capacity_bytes: usize,
    directory: Option<StateDir>,
}

/// Whether a conversation with this prompt goes on in `next`, so that it need not be kept apart.
fn continues(prompt: &[u32], next: &[u32]) -> bool {
    let common = common_len(prompt, next);
    common + PROMPT_TAIL.min(prompt.len() / 2) >= prompt.len()
}

impl Outline {
    fn is_continued_by(&self, next: &[u32]) -> bool {
        continues(&self.tokens[..self.prompt_len], next)
    }
}

impl Archive {
    pub fn new(capacity_bytes: usize, directory: Option<StateDir>) -> Self {
        Self { parked: Vec::new(), capacity_bytes, directory }
    }

    /// Makes `sequence` hold `prompt`, with logits for its last token. If `report` breaks off, the
    /// chunks that are done stay, and the next call goes on from them. At most `reusable` tokens
    /// are taken from earlier work.
    pub fn feed(
        &mut self,
        sequence: &mut Sequence,
        prompt: &[u32],
        reusable: usize,
        report: &mut dyn FnMut(Prefill) -> Result<ControlFlow<()>>,
    ) -> Result<Prefill> {
        // The last token always runs, for its logits.
        let (wanted, total) = (&prompt[..reusable.min(prompt.len() - 1)], prompt.len());
        self.switch(sequence, prompt, wanted)?;
        let reused = sequence.reusable(wanted);
        sequence.rewind(reused)?;

        let tail_start = total.saturating_sub(PROMPT_TAIL);
        let short_reach = sequence.layout.reach().is_some_and(|reach| reach < PROMPT_TAIL);
        let pause = if short_reach && sequence.takes_checkpoints() { tail_start } else { 0 };
        let mut prefill = Prefill { reused, done: reused, total };
        while report(prefill)?.is_continue() && prefill.done < total {
            let start = prefill.done;
            sequence.checkpoint(start)?;
            let limit = if start < pause { pause } else { total };
            let end = limit.min(start + sequence.layout.shape.batch);
            let logits = if end == total { Wanted::Last } else { Wanted::None };
            sequence.step(&prompt[start..end], logits)?;
            (sequence.prompt_len, prefill.done) = (end, end);
        }
        sequence.checkpoint(tail_start)?;
        Ok(prefill)
    }

    /// Sets the live conversation aside unless `prompt` continues it, and brings back another if
    /// that spares more of `wanted`.
    fn switch(&mut self, sequence: &mut Sequence, prompt: &[u32], wanted: &[u32]) -> Result<()> {
        let live = sequence.reusable(wanted);
        let spared = |index: &usize| self.parked[*index].0.reusable(wanted);
        let nearest = (0..self.parked.len()).max_by_key(spared).filter(|at| spared(at) > live);
        let recalled = nearest.map(|index| self.parked.remove(index));
        if !continues(&sequence.tokens()[..sequence.prompt_len], prompt) {
            self.persist(sequence);
            self.park(sequence, recalled.as_ref().map_or(0, |(_, state)| state.len()))?;
        }
        if let Some((outline, state)) = recalled {
            sequence.restore(&outline, wanted, &mut state.as_slice())?;
            if !outline.is_continued_by(prompt) {
                self.parked.push((outline, state));
            }
        }
        match &self.directory {
            Some(directory) => directory.recall(sequence, wanted),
            None => Ok(()),
        }
    }

    /// `held_bytes` of the capacity are taken by a conversation that is on its way back.
    fn park(&mut self, sequence: &mut Sequence, held_bytes: usize) -> Result<()> {
        let outline = sequence.outline();
        let bytes = outline.state_bytes(&sequence.layout);
        let Some(room) = self.capacity_bytes.checked_sub(held_bytes + bytes) else { return Ok(()) };
        self.parked.retain(|(older, _)| !older.is_continued_by(&outline.tokens));
        while self.parked.len() >= MAX_PARKED
            || self.parked.iter().map(|(_, state)| state.len()).sum::<usize>() > room
        {
            self.parked.remove(0);
        }
        let mut state = Vec::with_capacity(bytes);
        sequence.save(&mut state)?;
        self.parked.push((outline, state));
        Ok(())
    }

    /// Writes the live conversation to the state directory, if there is one. Failing to costs only
    /// time, so it is noted and no more.
    pub fn persist(&self, sequence: &mut Sequence) {
        if let Some(Err(error)) = self.directory.as_ref().map(|found| found.save(sequence)) {
            note!("note: the prompt's state was not saved: {error}");
        }
    }
}
