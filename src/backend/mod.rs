//! What runs a plan.

mod best;
mod carry;
pub mod cpu;
pub mod cuda;
pub mod ngrams;
mod profile;
mod step;
mod vision;
pub mod weights;

pub use carry::Carry;
pub use profile::Profile;
pub use step::{Block, Draw, PageId, Phase, PictureRow, SlotId, Span, Step, Wanted, with_rows};
pub use vision::{ReadWeight, VisionBackend};

use std::ops::Range;

use crate::error::{Result, fail};
use crate::plan::{Layer, StateId, Weight};
use weights::Loan;

/// A plan with its weights, its pool of pages and slots, and its expert caches. Which sequence has
/// which block is the engine's business.
pub trait Backend {
    /// Runs the trunk and advances the state. After an error, cache rows before each span's
    /// position are intact, and recurrent state is not.
    fn run(&mut self, step: Step) -> Result<()>;

    /// Says, before a step, that a later one is likely to run `tokens` from `first` on. They are a
    /// sequence's from its start. What they need of the disk can then be read meanwhile.
    fn prefetch(&mut self, _tokens: &[u32], _first: usize) {}

    /// How many of a lone prompt's `pending` positions its next step should have at most, so that it
    /// does not wait long for the disk.
    fn chunk_rows(&self, pending: Range<usize>) -> usize {
        pending.len()
    }

    /// Runs one layer of the trunk for a prefill step of one span, with the same bits. `carry` has
    /// what the earlier layers left of these rows, and takes what this one leaves. The layer's
    /// experts stay in RAM until another layer runs. After the last, all is as after `run`.
    fn run_layer(&mut self, step: Step, layer: &Layer, carry: &mut Carry) -> Result<()>;

    /// No more chunks follow through the layer that ran last.
    fn release_layer(&mut self) {}

    /// Ends a step that had a tentative span. `rows` has a count for each span: a tentative span's
    /// state becomes what its first so many rows, at least one, would have left alone.
    fn keep(&mut self, rows: &[usize]) -> Result<()>;

    /// The logits of a wanted row of the last step. Ask in rising order of rows, since one run of
    /// the head serves several.
    fn logits(&mut self, row: usize) -> Result<&[f32]>;

    /// Fills `best` with the `(id, logit)` of that row's likeliest ids below `limit`: best first,
    /// the lower id on a tie. A GPU finds them without sending the whole vocabulary back.
    fn best(&mut self, row: usize, limit: usize, best: &mut [(u32, f32)]) -> Result<()>;

    /// Samples ids below `limit` where the logits lie, for all of a step's draws at once, in rising
    /// order of rows. A back end whose logits are on the host leaves that to the caller.
    fn draw(&mut self, _limit: usize, _draws: &mut [Draw]) -> Result<()> {
        Ok(())
    }

    /// Sets a slot's page table. It costs next to nothing where the table does not change.
    fn set_pages(&mut self, slot: SlotId, pages: &[PageId]);

    /// Call it before a page or a slot is first written, and when its contents may be lost. Blocks
    /// beyond the shape's `reserved` take their memory from the expert cache meanwhile.
    fn set_in_use(&mut self, block: Block, in_use: bool) -> Result<()>;

    /// Takes so many bytes from the expert cache in VRAM, which must have them to spare, or gives
    /// them back. Returns their address.
    fn lend_vram(&mut self, _bytes: usize, _lent: bool) -> crate::sys::cuda::Address {
        0
    }

    /// Copies a page to a page, or a slot's state to a slot.
    fn copy(&mut self, from: Block, to: Block) -> Result<()>;

    /// Copies out bytes of a state's part of a block. Layouts are the same on every back end.
    fn read_state(
        &mut self,
        block: Block,
        state: StateId,
        offset: usize,
        bytes: &mut [u8],
    ) -> Result<()>;

    fn write_state(
        &mut self,
        block: Block,
        state: StateId,
        offset: usize,
        bytes: &[u8],
    ) -> Result<()>;

    /// Where it keeps a table or a matrix of the head, for a drafter to read too.
    fn lend(&self, _weight: Weight) -> Loan {
        Loan::default()
    }

    /// Gives it one of its plan's borrowed weights, before the first step. The lender must be there
    /// for all steps.
    fn borrow(&mut self, _weight: Weight, _loan: Loan) {}

    /// Spends a few idle milliseconds on what a later step would otherwise wait for. Returns whether
    /// there is more of that.
    fn warm_up(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// Waits until the background loading of experts has finished.
    fn await_preload(&mut self) -> Result<()>;

    /// From now on, shows `observer` the input of every product, a matrix's rows in order. The
    /// head's products run only when logits are asked for.
    fn observe(&mut self, _observer: cpu::Observer) -> Result<()> {
        fail!("only the CPU back end shows its activations")
    }

    /// Time by op so far, if it was asked for at load.
    fn profile(&self) -> Option<&Profile>;
}
