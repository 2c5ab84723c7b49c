//! Parts of values, and the op that copies them side by side.

use std::ops::Range;

use super::{Op, Plan, Value};

/// The most parts in one [`Concat`].
pub const MAX_CONCAT_PARTS: usize = 4;

/// In each row of `x`, `heads` runs of `width` channels. Run `i` starts at `first + i * stride`.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    pub x: Value,
    pub heads: usize,
    pub stride: usize,
    pub first: usize,
    pub width: usize,
}

/// Each head of `out` is that head of every part, one after another.
#[derive(Clone, Debug)]
pub struct Concat {
    pub parts: Vec<Slice>,
    pub out: Value,
}

impl From<Value> for Slice {
    fn from(x: Value) -> Self {
        Self { x, heads: 1, stride: x.width, first: 0, width: x.width }
    }
}

impl Value {
    pub fn part(self, channels: Range<usize>) -> Slice {
        Slice::from(self).part(channels)
    }

    pub fn in_heads(self, width: usize) -> Slice {
        Slice::from(self).in_heads(width)
    }
}

impl Slice {
    /// These channels of each head.
    pub fn part(self, channels: Range<usize>) -> Self {
        assert!(channels.end <= self.width);
        Self { first: self.first + channels.start, width: channels.len(), ..self }
    }

    /// Cuts a single run into heads, unless it already has heads of that width.
    pub fn in_heads(self, width: usize) -> Self {
        if width == self.width {
            return self;
        }
        assert!(self.heads == 1 && self.width.is_multiple_of(width));
        Self { heads: self.width / width, stride: width, width, ..self }
    }

    /// Where one head of one row is among the floats of `x`.
    pub fn floats(&self, row: usize, head: usize) -> Range<usize> {
        let start = row * self.x.width + self.first + head * self.stride;
        start..start + self.width
    }
}

impl Plan {
    /// Copies a slice into a value of its own. [`Plan::heads`] reads slices without this copy.
    pub fn take(&mut self, slice: Slice) -> Value {
        self.concat(&[slice])
    }

    /// Joins whole values, or slices head by head.
    pub fn concat(&mut self, parts: &[impl Into<Slice> + Copy]) -> Value {
        let mut parts: Vec<Slice> = parts.iter().map(|&part| part.into()).collect();
        let heads = parts[0].heads;
        assert!(parts.iter().all(|part| part.heads == heads));
        if parts.len() > MAX_CONCAT_PARTS {
            let rest = self.concat(&parts.split_off(MAX_CONCAT_PARTS - 1));
            parts.push(rest.in_heads(rest.width / heads));
        }
        let width = heads * parts.iter().map(|part| part.width).sum::<usize>();
        self.push(width, |out| Op::Concat(Concat { parts, out }))
    }
}
