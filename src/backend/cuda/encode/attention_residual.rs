//! Mixes of earlier residuals.

use super::Encoder;
use super::rows::by_rows;
use crate::backend::cuda::args::AttentionResidualArgs;
use crate::backend::cuda::gpu::Kernel;
use crate::error::Result;
use crate::plan::AttentionResidual;

impl Encoder<'_> {
    pub(super) fn attention_residual(&mut self, op: &AttentionResidual) -> Result<()> {
        let argument = AttentionResidualArgs {
            control: self.control(),
            inputs: std::array::from_fn(|index| self.floats(op.inputs.get(index).copied())),
            count: op.inputs.len() as i32,
            query: self.resident.weight(op.query),
            eps: op.eps,
            out: self.output(op.out),
        };
        self.launch(
            Kernel("attention_residual", "attention_residual", None),
            by_rows(self.rows, op.out.width),
            &argument,
        )
    }
}
