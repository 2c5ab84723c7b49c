//! The model's back end and its drafter's, in which a page or a slot has the same id.

use super::layout::{Extent, Layout};
use super::speculation::DraftModel;
use crate::backend::{Backend, Block, Carry, PageId, SlotId, Step};
use crate::error::Result;
use crate::plan::{Layers, StateId};

pub struct Backends {
    pub target: Box<dyn Backend>,
    pub drafter: Option<DraftModel>,
    pub layout: Layout,
    /// The target's.
    pub layers: Layers,
}

impl Backends {
    fn each(&mut self) -> impl Iterator<Item = &mut Box<dyn Backend>> {
        let drafter = self.drafter.iter_mut().flat_map(|drafter| &mut drafter.backends);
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

    /// See [`Backend::warm_up`]. The target comes first.
    pub fn warm_up(&mut self) -> Result<bool> {
        self.each().try_fold(false, |is_busy, backend| Ok(is_busy || backend.warm_up()?))
    }

    /// Runs the target.
    pub fn run(&mut self, step: Step) -> Result<()> {
        self.drafter.iter_mut().for_each(DraftModel::forget_exports);
        self.target.run(step)
    }

    /// Runs one layer of the target. After the last, its ports hold what all of them exported.
    pub fn run_layer(&mut self, step: Step, layer: usize, carry: &mut Carry) -> Result<()> {
        self.drafter.iter_mut().for_each(DraftModel::forget_exports);
        let (Self { target, layers: Layers { all, .. }, .. }, rows) = (self, step.tokens.len());
        target.run_layer(step, &all[layer], carry)?;
        for port in &all[layer].exports {
            target.read_state(Block::Step, port.what, 0, &mut carry[port.bytes_for(rows)])?;
        }
        let waiting = all.iter().flat_map(|layer| &layer.exports);
        for port in waiting.filter(|_| layer + 1 == all.len()) {
            target.write_state(Block::Step, port.what, 0, &carry[port.bytes_for(rows)])?;
        }
        Ok(())
    }

    /// The layer that has a ring or a recurrent state. The drafter's are with the last.
    pub fn layer_of(&self, state: usize) -> usize {
        let all = &self.layers.all;
        all.iter().position(|layer| layer.states.contains(&StateId(state))).unwrap_or(all.len() - 1)
    }

    fn owner(&mut self, state: usize) -> (&mut dyn Backend, StateId) {
        let drafters = self.drafter.as_ref().map_or(0, |drafter| drafter.states.len());
        match self.drafter.as_mut().zip((state + drafters).checked_sub(self.layout.states.len())) {
            Some((drafter, own)) => drafter.owner(own),
            None => (self.target.as_mut(), StateId(state)),
        }
    }

    /// Fills `out` with these extents of a block.
    pub fn read(&mut self, block: Block, extents: &[Extent], mut out: &mut [u8]) -> Result<()> {
        for &Extent { state, offset, bytes } in extents.iter().filter(|extent| extent.bytes > 0) {
            let (backend, state) = self.owner(state);
            backend.read_state(block, state, offset, &mut out[..bytes])?;
            out = &mut out[bytes..];
        }
        Ok(())
    }

    pub fn append(&mut self, block: Block, extent: Extent, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        out.resize(start + extent.bytes, 0);
        self.read(block, &[extent], &mut out[start..])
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
