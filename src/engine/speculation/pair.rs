//! A model and its drafter behind one back end, so that a sequence rewinds and saves them as one.
//!
//! The drafter follows the model at a distance: it takes in the tokens that the model has kept when
//! it is asked for a draft, or when enough are waiting to fill a decode step. So it costs next to
//! nothing while drafting is paused.

use std::any::Any;
use std::ops::Range;

use super::Drafts;
use crate::backend::single::{Backend, Step};
use crate::backend::{Profile, Wanted};
use crate::error::Result;
use crate::models::Method;
use crate::plan::{DECODE_ROWS, State, StateId, StateShape};

/// One of the two.
pub struct Member {
    pub backend: Box<dyn Backend>,
    pub states: Vec<State>,
    pub shape: StateShape,
}

/// The drafter's states are numbered after the model's.
pub struct Pair {
    model: Member,
    drafter: Member,
    links: Vec<[StateId; 2]>,
    method: Method,
    /// The drafter's caches hold the positions before this.
    followed: usize,
    /// The tokens from there on.
    waiting: Vec<u32>,
    /// The positions whose rows are in the model's ports.
    exported: Range<usize>,
    /// Where the model's last step began.
    step_start: usize,
    /// Rows on their way between ports.
    buffer: Vec<u8>,
}

/// Picks a draft from a row of the drafter's last step.
pub type Picker<'a> = &'a mut dyn FnMut(&mut dyn Backend, usize) -> Result<u32>;

impl Member {
    fn row_bytes(&self, port: StateId) -> usize {
        self.states[port.0].row_bytes(&self.shape)
    }

    /// The rows from `position` on, as runs of the port's ring, each with its offset.
    fn runs<'a>(
        &self,
        port: StateId,
        position: usize,
        rows: &'a mut [u8],
    ) -> impl Iterator<Item = (usize, &'a mut [u8])> + use<'a> {
        let ring_bytes = self.states[port.0].bytes(&self.shape);
        let offset = position * self.row_bytes(port) % ring_bytes;
        let (first, wrapped) = rows.split_at_mut(rows.len().min(ring_bytes - offset));
        [(offset, first), (0, wrapped)].into_iter().filter(|run| !run.1.is_empty())
    }

    fn read(&mut self, port: StateId, position: usize, rows: &mut [u8]) -> Result<()> {
        self.runs(port, position, rows)
            .try_for_each(|(at, run)| self.backend.read_state(port, at, run))
    }

    fn write(&mut self, port: StateId, position: usize, rows: &mut [u8]) -> Result<()> {
        self.runs(port, position, rows)
            .try_for_each(|(at, run)| self.backend.write_state(port, at, run))
    }

    fn assign(
        &mut self,
        roles: StateId,
        role: [f32; 4],
        positions: Range<usize>,
        buffer: &mut [u8],
    ) -> Result<()> {
        let rows = &mut buffer[..positions.len() * size_of_val(&role)];
        for (bytes, number) in rows.chunks_exact_mut(4).zip(role.iter().cycle()) {
            bytes.copy_from_slice(&number.to_le_bytes());
        }
        self.write(roles, positions.start, rows)
    }
}

impl Pair {
    pub fn new(model: Member, drafter: Member, links: Vec<[StateId; 2]>, method: Method) -> Self {
        Self {
            followed: 0,
            waiting: Vec::with_capacity(model.shape.batch + DECODE_ROWS),
            exported: 0..0,
            step_start: 0,
            buffer: vec![0; drafter.shape.batch * drafter.row_bytes(links[0][1])],
            model,
            drafter,
            links,
            method,
        }
    }

    pub fn of(backend: &mut dyn Backend) -> Option<&mut Self> {
        (backend as &mut dyn Any).downcast_mut()
    }

    /// Up to `length` guesses at what follows `token`, which follows the model's last step.
    pub fn draft(&mut self, token: u32, length: usize, pick: Picker) -> Result<Drafts> {
        let (position, mut drafts) = (self.followed + self.waiting.len(), Drafts::default());
        let StateShape { context, batch, .. } = self.drafter.shape;
        let room = (context - position).min(batch).min(DECODE_ROWS);
        match self.method {
            Method::Chain { hidden } => {
                let input = self.links[0][1];
                self.waiting.push(token);
                let mut row = self.catch_up(Wanted::Last)? - 1;
                self.followed = position;
                for position in (position..).take(length.min(room - 1)) {
                    if let Some(&token) = drafts.last() {
                        let state = &mut self.buffer[..self.drafter.row_bytes(hidden)];
                        self.drafter.read(hidden, position - 1, state)?;
                        self.drafter.write(input, position, state)?;
                        let step = Step { tokens: &[token], position, wanted: Wanted::Last };
                        row = self.drafter.backend.run(step).map(|()| 0)?;
                    }
                    drafts.push(pick(self.drafter.backend.as_mut(), row)?);
                }
            }
            Method::Block { length: block, mask, roles } => {
                self.catch_up(Wanted::None)?;
                // However few drafts are wanted, the drafter was trained on whole blocks.
                let tokens = &mut [mask; DECODE_ROWS][..block.min(room)];
                tokens[0] = token;
                let positions = position..position + tokens.len();
                self.drafter.assign(roles, Method::BLOCK_ROLE, positions, &mut self.buffer)?;
                self.drafter.backend.run(Step { tokens, position, wanted: Wanted::All })?;
                for row in (1..tokens.len()).take(length) {
                    drafts.push(pick(self.drafter.backend.as_mut(), row)?);
                }
            }
        }
        Ok(drafts)
    }

    /// Runs the drafter on the waiting tokens, and returns how many its last step had.
    fn catch_up(&mut self, wanted: Wanted) -> Result<usize> {
        let mut rows = 0;
        while !self.waiting.is_empty() {
            rows = self.waiting.len().min(self.drafter.shape.batch);
            let position = self.followed;
            self.pass_on(position..position + rows)?;
            let wanted = if rows == self.waiting.len() { wanted } else { Wanted::None };
            self.drafter.backend.run(Step { tokens: &self.waiting[..rows], position, wanted })?;
            self.waiting.drain(..rows);
            self.followed += rows;
        }
        Ok(rows)
    }

    /// Gives the drafter its inputs for these positions.
    fn pass_on(&mut self, positions: Range<usize>) -> Result<()> {
        let lag = match self.method {
            Method::Chain { .. } => 1,
            Method::Block { roles, .. } => {
                let (role, buffer) = (Method::CONTEXT_ROLE, &mut self.buffer);
                self.drafter.assign(roles, role, positions.clone(), buffer).map(|()| 0)?
            }
        };
        // The first position has no state before it, nor has one that was gone back to from afar.
        let known = positions.start.checked_sub(lag).is_some_and(|at| self.exported.contains(&at));
        let missing = if known { 0 } else { lag };
        for &[from, to] in &self.links {
            let row_bytes = self.model.row_bytes(from);
            let rows = &mut self.buffer[..positions.len() * row_bytes];
            let (zeros, rest) = rows.split_at_mut(missing * row_bytes);
            zeros.fill(0);
            self.model.read(from, positions.start + missing - lag, rest)?;
            self.drafter.write(to, positions.start, rows)?;
        }
        Ok(())
    }

    /// Forgets the tokens from `position` on.
    fn cut(&mut self, position: usize) {
        self.waiting.truncate(position.saturating_sub(self.followed));
        if self.waiting.is_empty() {
            self.followed = position;
        }
    }

    /// The model's ports have room for just so many rows besides those of a step.
    fn keep_close(&mut self) -> Result<()> {
        if self.waiting.len() >= DECODE_ROWS {
            self.catch_up(Wanted::None)?;
        }
        Ok(())
    }

    fn drafters(&self, state: StateId) -> Option<StateId> {
        state.0.checked_sub(self.model.states.len()).map(StateId)
    }
}

impl Backend for Pair {
    fn run(&mut self, step: Step) -> Result<()> {
        let (position, end) = (step.position, step.position + step.tokens.len());
        self.cut(position);
        self.keep_close()?;
        let ring_rows = self.model.states[self.links[0][0].0].rows(&self.model.shape);
        let start = if position <= self.exported.end { self.exported.start } else { position };
        self.exported = start.max(end.saturating_sub(ring_rows)).min(position)..position;
        self.model.backend.run(step)?;
        (self.exported.end, self.step_start) = (end, position);
        self.waiting.extend(step.tokens);
        // A prompt's chunks are followed at once, so that the first draft does not pay for them.
        if step.tokens.len() > DECODE_ROWS { self.keep_close() } else { Ok(()) }
    }

    fn keep(&mut self, rows: usize) -> Result<()> {
        self.cut(self.step_start + rows);
        self.model.backend.keep(rows)
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        self.model.backend.logits(row)
    }

    fn best(&mut self, row: usize, limit: usize, best: &mut [(u32, f32)]) -> Result<()> {
        self.model.backend.best(row, limit, best)
    }

    fn read_state(&mut self, state: StateId, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let Some(state) = self.drafters(state) else {
            return self.model.backend.read_state(state, offset, bytes);
        };
        self.catch_up(Wanted::None)?;
        self.drafter.backend.read_state(state, offset, bytes)
    }

    fn write_state(&mut self, state: StateId, offset: usize, bytes: &[u8]) -> Result<()> {
        let Some(state) = self.drafters(state) else {
            return self.model.backend.write_state(state, offset, bytes);
        };
        // Another conversation is being brought back.
        self.waiting.clear();
        self.exported = 0..0;
        self.drafter.backend.write_state(state, offset, bytes)
    }

    fn settle(&mut self) -> Result<()> {
        self.model.backend.settle()
    }

    fn profile(&self) -> Option<&Profile> {
        self.model.backend.profile()
    }
}
