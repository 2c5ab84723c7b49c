//! A back end for tests, whose logits are a hash of everything that its states remember.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::backend::Profile;
use crate::backend::single::{Backend, Step};
use crate::error::{Result, ensure};
use crate::plan::{State, StateId, StateShape};

#[derive(Default)]
pub struct Toy {
    /// Each state with the size of its rows, and its bytes.
    states: Vec<(State, usize, Vec<u8>)>,
    logits: Vec<f32>,
    pub full_reads: usize,
}

impl Toy {
    /// A step fails when it meets this token, having run those before it.
    pub const POISON: u32 = u32::MAX;

    pub fn with_logits(logits: &[f32]) -> Self {
        Self { logits: logits.to_vec(), ..Self::default() }
    }

    pub fn with_states(states: &[State], shape: &StateShape) -> Self {
        let zeroed = |state: &State| (*state, state.row_bytes(shape), vec![0; state.bytes(shape)]);
        Self { states: states.iter().map(zeroed).collect(), ..Self::default() }
    }

    fn advance(&mut self, token: u32, position: usize) {
        let mut hasher = DefaultHasher::new();
        token.hash(&mut hasher);
        for (state, row_bytes, bytes) in &mut self.states {
            let rows = bytes.len() / *row_bytes;
            let at = |position: usize| position % rows * *row_bytes;
            let seen = match *state {
                State::Cache { window, .. } => {
                    window.map_or(0, |window| (position + 1).saturating_sub(window))..position
                }
                _ => 0..1,
            };
            seen.for_each(|earlier| bytes[at(earlier)..][..8].hash(&mut hasher));
            bytes[at(position)..][..8].copy_from_slice(&hasher.finish().to_le_bytes());
        }
        self.logits = hasher.finish().to_le_bytes().map(f32::from).to_vec();
    }
}

impl Backend for Toy {
    fn run(&mut self, step: Step) -> Result<()> {
        for (position, &token) in (step.position..).zip(step.tokens) {
            ensure!(token != Self::POISON, "the step failed");
            self.advance(token, position);
        }
        Ok(())
    }

    fn keep(&mut self, _rows: usize) -> Result<()> {
        unreachable!("the toy is given no drafts")
    }

    fn logits(&mut self, _row: usize) -> Result<&[f32]> {
        self.full_reads += 1;
        Ok(&self.logits)
    }

    fn best(&mut self, _row: usize, limit: usize, best: &mut [(u32, f32)]) -> Result<()> {
        let mut all: Vec<(u32, f32)> = (0..).zip(self.logits[..limit].iter().copied()).collect();
        all.sort_by(|a, b| b.1.total_cmp(&a.1));
        best.copy_from_slice(&all[..best.len()]);
        Ok(())
    }

    fn read_state(&mut self, state: StateId, offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.states[state.0].2[offset..][..bytes.len()]);
        Ok(())
    }

    fn write_state(&mut self, state: StateId, offset: usize, bytes: &[u8]) -> Result<()> {
        self.states[state.0].2[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn profile(&self) -> Option<&Profile> {
        None
    }

    fn settle(&mut self) -> Result<()> {
        Ok(())
    }
}
