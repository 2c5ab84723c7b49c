//! Short causal convolutions over time, each channel with taps of its own.

use super::{Op, Plan, Slice, State, StateId, Value, Weight};

/// A channel at position `p` becomes the sum over `t` of `taps[t] * x[p + 1 - length + t]`, where
/// inputs before position 0 are zero.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    /// A single run of channels.
    pub x: Slice,
    /// A row of `length` f32 for each channel.
    pub taps: Weight,
    pub length: usize,
    /// The latest inputs.
    pub history: StateId,
}

/// `out = add + x + convolution(x)`.
#[derive(Clone, Copy, Debug)]
pub struct Convolve {
    pub convolution: Convolution,
    pub add: Option<Value>,
    pub out: Value,
}

impl Plan {
    /// Gives the convolution its history. Exactly one op must then run it.
    pub fn convolution(&mut self, x: Slice, taps: Weight) -> Convolution {
        let (length, width) = (self.tensor(taps).cols, self.tensor(taps).rows);
        assert!(x.heads == 1 && x.width == width);
        let history = self.add_state(State::Recent { width, depth: length - 1 });
        Convolution { x, taps, length, history }
    }

    /// `add + x + convolution(x)`.
    pub fn convolve(&mut self, x: Value, taps: Weight, add: impl Into<Option<Value>>) -> Value {
        let (convolution, add) = (self.convolution(x.into(), taps), add.into());
        self.push(x.width, |out| Op::Convolve(Convolve { convolution, add, out }))
    }
}
