//! Attention over depth: a token's earlier residuals, mixed by a softmax.

use super::{Op, Plan, Value, Weight};

/// The most inputs of a [`AttentionResidual`].
pub const MAX_RESIDUALS: usize = 24;

/// The sum of the inputs, weighted by a softmax over `query · rms(input)`.
#[derive(Clone, Debug)]
pub struct AttentionResidual {
    pub inputs: Vec<Value>,
    pub query: Weight,
    pub eps: f32,
    pub out: Value,
}

impl Plan {
    pub fn attention_residual(&mut self, inputs: Vec<Value>, query: Weight, eps: f32) -> Value {
        let width = self.tensor(query).cols;
        assert!(inputs.len() <= MAX_RESIDUALS && inputs.iter().all(|input| input.width == width));
        match inputs[..] {
            [only] => only,
            _ => self.push(width, |out| {
                Op::AttentionResidual(AttentionResidual { inputs, query, eps, out })
            }),
        }
    }
}
