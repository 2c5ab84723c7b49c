//! The model's back end and its drafter's, in which a page or a slot has the same id.

use super::layout::{Extent, Layout};
use super::speculation::DraftModel;
use crate::backend::{Backend, Block, PageId, SlotId, Step};
use crate::error::Result;
use crate::plan::StateId;

pub struct Backends {
    pub target: Box<dyn Backend>,
    pub drafter: Option<DraftModel>,
    pub layout: Layout,
}

impl Backends {
    fn each(&mut self) -> impl Iterator<Item = &mut Box<dyn Backend>> {
        let drafter = self.drafter.as_mut().map(|drafter| &mut drafter.backend);
        [&mut self.target].into_iter().chain(drafter)
    }

    pub fn set_pages(&mut self, slot: SlotId, pages: &[PageId]) {
        self.each().for_each(|backend| backend.set_pages(slot, pages));
    }

    pub fn set_in_use(&mut self, block: Block, in_use: bool) -> Result<()> {
        self.each().try_for_each(|backend| backend.set_in_use(block, in_use))
    }

    pub fn copy(&mut self, from: Block, to: Block) -> Result<()> {
        self.each().try_for_each(|backend| backend.copy(from, to))
    }

    /// Runs the target.
    pub fn run(&mut self, step: Step) -> Result<()> {
        self.drafter.iter_mut().for_each(DraftModel::forget_exports);
        self.target.run(step)
    }

    fn owner(&mut self, state: usize) -> (&mut dyn Backend, StateId) {
        let drafters = self.drafter.as_ref().map_or(0, |drafter| drafter.states.len());
        match self.drafter.as_mut().zip((state + drafters).checked_sub(self.layout.states.len())) {
            Some((drafter, own)) => (drafter.backend.as_mut(), StateId(own)),
            None => (self.target.as_mut(), StateId(state)),
        }
    }

    /// Appends these extents of a block to `out`.
    pub fn read(&mut self, block: Block, extents: &[Extent], out: &mut Vec<u8>) -> Result<()> {
        for &Extent { state, offset, bytes } in extents.iter().filter(|extent| extent.bytes > 0) {
            let ((backend, state), start) = (self.owner(state), out.len());
            out.resize(start + bytes, 0);
            backend.read_state(block, state, offset, &mut out[start..])?;
        }
        Ok(())
    }

    /// The reverse of [`Self::read`].
    pub fn write(&mut self, block: Block, extents: &[Extent], mut from: &[u8]) -> Result<()> {
        for &Extent { state, offset, bytes } in extents.iter().filter(|extent| extent.bytes > 0) {
            let (backend, state) = self.owner(state);
            backend.write_state(block, state, offset, &from[..bytes])?;
            from = &from[bytes..];
        }
        Ok(())
    }
}
