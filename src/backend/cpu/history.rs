//! Rings of rows by position: the inputs that an op reads at earlier positions too, and ports.

use super::Context;
use super::rows::row;
use crate::plan::{Port, Slice, StateId};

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

pub fn export(cx: &mut Context, port: &Port) {
    let x = cx.values.read(port.value);
    extend(cx, port.ring, port.value.into(), x);
}

pub fn import(cx: &mut Context, port: &Port) {
    let (ring, width) = (cx.states.floats(port.ring), port.value.width);
    for (position, out) in (cx.position..).zip(cx.values.write(port.value).chunks_exact_mut(width))
    {
        out.copy_from_slice(row(ring, position % (ring.len() / width), width));
    }
}
