//! Inputs that an op reads at earlier positions too, through a [`State::Recent`].
//!
//! [`State::Recent`]: crate::plan::State::Recent

use super::Context;
use super::rows::row;
use crate::plan::{Slice, StateId};

/// The step's own rows, and the ring of those before it.
pub struct Past<'a> {
    slice: Slice,
    x: &'a [f32],
    /// The position of the step's first row.
    first: usize,
    ring: &'a [f32],
}

impl<'a> Past<'a> {
    pub fn new(slice: Slice, x: &'a [f32], first: usize, ring: &'a [f32]) -> Self {
        Self { slice, x, first, ring }
    }

    pub fn at(&self, position: usize) -> &'a [f32] {
        let width = self.slice.width;
        match position.checked_sub(self.first) {
            Some(index) => &self.x[self.slice.floats(index, 0)],
            None => row(self.ring, position % (self.ring.len() / width), width),
        }
    }
}

/// Adds the step's rows to the ring, once the op has read it.
pub fn extend(cx: &mut Context, history: StateId, slice: Slice, x: &[f32]) {
    let (ring, width) = (cx.states.floats_mut(history), slice.width);
    let kept = ring.len() / width;
    for index in cx.rows.saturating_sub(kept)..cx.rows {
        let start = (cx.position + index) % kept * width;
        ring[start..start + width].copy_from_slice(&x[slice.floats(index, 0)]);
    }
}
