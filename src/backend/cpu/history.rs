//! Rows that outlive an op: the inputs that it reads at earlier positions too, and ports.

use super::Context;
use super::rows::row;
use super::spans::RowSpan;
use super::states::States;
use crate::backend::Block;
use crate::plan::{Port, Slice, StateId};

/// A span's own rows, and the ring of those before it.
pub struct Past<'a> {
    slice: Slice,
    x: &'a [f32],
    span: &'a RowSpan,
    ring: &'a [f32],
}

impl<'a> Past<'a> {
    /// `x` has the rows of all spans.
    pub fn new(
        (slice, x): (Slice, &'a [f32]),
        span: &'a RowSpan,
        states: &'a States,
        history: StateId,
    ) -> Self {
        Self { slice, x, span, ring: states.floats(span.block(), history) }
    }

    pub fn at(&self, position: usize) -> &'a [f32] {
        let width = self.slice.width;
        match position.checked_sub(self.span.position) {
            Some(index) => &self.x[self.slice.floats(self.span.first + index, 0)],
            None => row(self.ring, position % (self.ring.len() / width), width),
        }
    }
}

/// Adds each span's rows to its ring, once the op has read them.
pub fn extend(cx: &mut Context, history: StateId, slice: Slice, x: &[f32]) {
    for span in cx.spans.all() {
        let (ring, width) = (cx.states.floats_mut(span.block(), history), slice.width);
        let kept = ring.len() / width;
        for index in span.rows.saturating_sub(kept)..span.rows {
            let start = (span.position + index) % kept * width;
            ring[start..start + width].copy_from_slice(&x[slice.floats(span.first + index, 0)]);
        }
    }
}

pub fn export(cx: &mut Context, port: &Port) {
    let x = cx.values.read(port.value);
    cx.states.floats_mut(Block::Step, port.ring)[..x.len()].copy_from_slice(x);
}

pub fn import(cx: &mut Context, port: &Port) {
    let out = cx.values.write(port.value);
    out.copy_from_slice(&cx.states.floats(Block::Step, port.ring)[..out.len()]);
}
