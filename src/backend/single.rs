//! A back end that holds one sequence, for an engine that runs one.

use std::ops::Range;

pub use super::Wanted;
use super::{Block, PageId, Phase, Profile, SlotId, Span};
use crate::error::Result;
use crate::plan::{DECODE_ROWS, Home, Plan, State, StateId, StateShape};

/// All that varies between runs of a plan.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    /// Valid ids, at least one and at most the batch size.
    pub tokens: &'a [u32],
    /// The position of the first token. The last one must be inside the context.
    pub position: usize,
    pub wanted: Wanted,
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

/// Gives the sequence slot 0 and every page, in reverse order.
pub struct Single<B> {
    pub backend: B,
    states: Vec<State>,
    imports: Vec<StateId>,
    shape: StateShape,
    pages: Vec<PageId>,
    /// By state: a port's rows, by position.
    rings: Vec<Vec<u8>>,
}

impl<B: super::Backend> Single<B> {
    pub fn new(mut backend: B, plan: &Plan, shape: StateShape) -> Result<Self> {
        let pages: Vec<_> = (0..shape.context_pages() as u32).rev().map(PageId).collect();
        backend.set_in_use(Block::Slot(SlotId(0)), true)?;
        pages.iter().try_for_each(|&page| backend.set_in_use(Block::Page(page), true))?;
        backend.set_pages(SlotId(0), &pages);
        let ring = |state: &State| match state.home(&shape) {
            Home::Step => vec![0; state.bytes(&shape)],
            _ => Vec::new(),
        };
        let (states, rings) = (plan.states.clone(), plan.states.iter().map(ring).collect());
        Ok(Self { backend, states, imports: plan.imports(), shape, pages, rings })
    }

    /// Each block that these bytes touch, the offset there, and its part of the bytes.
    fn pieces(&self, id: StateId, offset: usize, len: usize) -> Vec<(Block, usize, Range<usize>)> {
        let state = self.states[id.0];
        if state.home(&self.shape) == Home::Slot {
            return vec![(Block::Slot(SlotId(0)), offset, 0..len)];
        }
        let (row_bytes, mut pieces, mut done) = (state.row_bytes(&self.shape), Vec::new(), 0);
        while done < len {
            let (page, row) = state.locate((offset + done) / row_bytes);
            let start = row * row_bytes + (offset + done) % row_bytes;
            let bytes = (state.rows_in_page(page).len() * row_bytes - start).min(len - done);
            pieces.push((Block::Page(self.pages[page]), start, done..done + bytes));
            done += bytes;
        }
        pieces
    }

    fn move_ports(&mut self, step: &Step, imports: bool) -> Result<()> {
        for (index, ring) in self.rings.iter_mut().enumerate().filter(|ring| !ring.1.is_empty()) {
            let (id, bytes) = (StateId(index), self.states[index].row_bytes(&self.shape));
            for row in (0..step.tokens.len()).filter(|_| self.imports.contains(&id) == imports) {
                let start = (step.position + row) * bytes % ring.len();
                let own = &mut ring[start..start + bytes];
                match imports {
                    true => self.backend.write_state(Block::Step, id, row * bytes, own)?,
                    false => self.backend.read_state(Block::Step, id, row * bytes, own)?,
                }
            }
        }
        Ok(())
    }
}

impl<B: super::Backend + 'static> Backend for Single<B> {
    fn run(&mut self, step: Step) -> Result<()> {
        let Step { tokens, position, wanted } = step;
        let phase = if tokens.len() > DECODE_ROWS { Phase::Prefill } else { Phase::Decode };
        let spans = &[Span { slot: SlotId(0), position, rows: tokens.len(), wanted }];
        self.move_ports(&step, true)?;
        self.backend.run(super::Step { phase, tokens, spans })?;
        self.move_ports(&step, false)
    }

    fn keep(&mut self, rows: usize) -> Result<()> {
        self.backend.keep(&[rows])
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        self.backend.logits(row)
    }

    fn best(&mut self, row: usize, limit: usize, best: &mut [(u32, f32)]) -> Result<()> {
        self.backend.best(row, limit, best)
    }

    fn read_state(&mut self, state: StateId, offset: usize, bytes: &mut [u8]) -> Result<()> {
        if let ring @ [_, ..] = &self.rings[state.0][..] {
            bytes.copy_from_slice(&ring[offset..][..bytes.len()]);
            return Ok(());
        }
        let mut pieces = self.pieces(state, offset, bytes.len()).into_iter();
        pieces.try_for_each(|(block, at, part)| {
            self.backend.read_state(block, state, at, &mut bytes[part])
        })
    }

    fn write_state(&mut self, state: StateId, offset: usize, bytes: &[u8]) -> Result<()> {
        if let ring @ [_, ..] = &mut self.rings[state.0][..] {
            ring[offset..][..bytes.len()].copy_from_slice(bytes);
            return Ok(());
        }
        let mut pieces = self.pieces(state, offset, bytes.len()).into_iter();
        pieces.try_for_each(|(block, at, part)| {
            self.backend.write_state(block, state, at, &bytes[part])
        })
    }

    fn settle(&mut self) -> Result<()> {
        self.backend.await_preload()
    }

    fn profile(&self) -> Option<&Profile> {
        self.backend.profile()
    }
}
