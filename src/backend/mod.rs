//! What runs a plan.

mod best;
pub mod cpu;
pub mod cuda;
mod profile;
mod read_ahead;
pub mod weights;

pub use profile::Profile;
pub use read_ahead::ReadAhead;

use crate::error::Result;
use crate::plan::StateId;

/// All that varies between runs of a plan.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    /// Valid ids, at least one and at most the batch size.
    pub tokens: &'a [u32],
    /// The position of the first token. The last one must be inside the context.
    pub position: usize,
    pub wanted: Wanted,
}

/// The rows whose logits will be asked for, so that a back end can queue them with the step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    None,
    Last,
    All,
    /// All, of a decode step whose last rows may be taken back. [`Backend::keep`] must follow.
    Tentative,
}

/// A plan with its weights, its state and its expert caches.
pub trait Backend: std::any::Any {
    /// Runs the trunk and advances the state. After an error, cache rows before the step's
    /// position are intact, and recurrent state is not.
    fn run(&mut self, step: Step) -> Result<()>;

    /// Ends a tentative step: the state becomes what its first `rows` alone would have left.
    fn keep(&mut self, rows: usize) -> Result<()>;

    /// The logits of one row of the last step.
    fn logits(&mut self, row: usize) -> Result<&[f32]>;

    /// Fills `best` with the `(id, logit)` of that row's likeliest ids below `limit`: best first,
    /// the lower id on a tie. A GPU finds them without sending the whole vocabulary back.
    fn best(&mut self, row: usize, limit: usize, best: &mut [(u32, f32)]) -> Result<()>;

    /// Copies a state's bytes out, from `offset` on. Layouts are the same on every back end.
    fn read_state(&mut self, state: StateId, offset: usize, bytes: &mut [u8]) -> Result<()>;

    fn write_state(&mut self, state: StateId, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Waits until the background loading of experts has finished.
    fn settle(&mut self) -> Result<()>;

    /// Time by op so far, if it was asked for at load.
    fn profile(&self) -> Option<&Profile>;
}
