//! The caches and recurrent state of the sequence.

use std::ops::Range;

use super::lay_out;
use crate::error::Result;
use crate::plan::{KvFormat, Plan, State, StateId, StateShape};
use crate::sys::buffer::Buffer;

pub struct States {
    buffer: Buffer,
    places: Vec<Range<usize>>,
    kinds: Vec<State>,
    format: KvFormat,
}

/// Rows of `width` channels, a ring if there are fewer than positions.
#[derive(Clone, Copy)]
pub struct Cache<'a> {
    pub format: KvFormat,
    pub width: usize,
    pub bytes: &'a [u8],
}

impl States {
    pub fn new(plan: &Plan, shape: &StateShape) -> Result<Self> {
        let (places, bytes) = places(plan, shape);
        let kinds = plan.states.clone();
        Ok(Self { buffer: Buffer::new(bytes)?, places, kinds, format: shape.kv })
    }

    pub fn footprint(plan: &Plan, shape: &StateShape) -> usize {
        places(plan, shape).1
    }

    pub fn bytes_mut(&mut self, state: StateId) -> &mut [u8] {
        &mut self.buffer[self.places[state.0].clone()]
    }

    pub fn floats(&self, state: StateId) -> &[f32] {
        let Range { start, end } = self.places[state.0];
        &self.buffer.floats()[start / size_of::<f32>()..end / size_of::<f32>()]
    }

    pub fn floats_mut(&mut self, state: StateId) -> &mut [f32] {
        let Range { start, end } = self.places[state.0];
        &mut self.buffer.floats_mut()[start / size_of::<f32>()..end / size_of::<f32>()]
    }

    pub fn cache(&self, state: StateId) -> Cache<'_> {
        let (kind, bytes) = (self.kinds[state.0], &self.buffer[self.places[state.0].clone()]);
        Cache { format: kind.format(self.format), width: kind.width(), bytes }
    }

    /// Makes ready for position 0. Cache rows are written before they are read, so they can stay.
    pub fn restart(&mut self) {
        for (kind, place) in self.kinds.iter().zip(&self.places) {
            if let State::Recurrent { .. } = kind {
                self.buffer[place.clone()].fill(0);
            }
        }
    }
}

fn places(plan: &Plan, shape: &StateShape) -> (Vec<Range<usize>>, usize) {
    lay_out(plan.states.iter().map(|state| state.bytes(shape)))
}

impl<'a> Cache<'a> {
    #[inline(always)]
    pub fn rows_from(self, position: usize) -> Cursor<'a> {
        let row_bytes = self.format.row_bytes(self.width);
        Cursor { bytes: self.bytes, row_bytes, offset: position * row_bytes % self.bytes.len() }
    }
}

/// Walks a cache's rows, round and round.
pub struct Cursor<'a> {
    bytes: &'a [u8],
    row_bytes: usize,
    offset: usize,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn next_row(&mut self) -> &'a [u8] {
        let (start, end) = (self.offset, self.offset + self.row_bytes);
        self.offset = if end == self.bytes.len() { 0 } else { end };
        &self.bytes[start..end]
    }
}
