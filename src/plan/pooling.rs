//! Summaries of blocks of tokens, from which pooled caches are made.

use super::{Op, Plan, State, StateId, Value, Weight};

/// The most poolings that share one op.
pub const MAX_POOLINGS: usize = 2;

/// At the last position of each block of `stride`, each channel becomes an average of the latest
/// blocks' `values`, under a softmax of that channel's `scores`. Other rows are zero.
///
/// Inputs are `blocks` times as wide as `out`. The oldest block that counts gives its first part,
/// and the newest its last.
#[derive(Clone, Copy, Debug)]
pub struct Pooling {
    pub values: Value,
    pub scores: Value,
    /// The latest values, and the latest scores.
    pub histories: [StateId; 2],
    /// Added to the scores: an f32 row for each place in a block.
    pub biases: Weight,
    pub stride: usize,
    pub blocks: usize,
    pub out: Value,
}

impl Plan {
    /// Consecutive poolings become one op.
    pub fn pool(&mut self, [values, scores]: [Value; 2], biases: Weight, blocks: usize) -> Value {
        let (width, stride) = (self.tensor(biases).cols, self.tensor(biases).rows);
        assert!(values.width == width && scores.width == width && width.is_multiple_of(blocks));
        let history = State::Recent { width, depth: blocks * stride - 1 };
        let histories = [history; 2].map(|history| self.add_state(history));
        let out = self.value(width / blocks);
        let item = Pooling { values, scores, histories, biases, stride, blocks, out };
        let independent = |other: &Pooling| ![values, scores].contains(&other.out);
        match self.open_op() {
            Some(Op::Pool(items))
                if items.len() < MAX_POOLINGS && items.iter().all(independent) =>
            {
                items.push(item);
            }
            _ => self.ops.push(Op::Pool(vec![item])),
        }
        out
    }
}
