//! Mixes of earlier residuals.

use super::Encoder;
use super::rows::by_rows;
use crate::backend::cuda::args::BlendArgs;
use crate::backend::cuda::gpu::Kernel;
use crate::error::Result;
use crate::plan::Blend;

impl Encoder<'_> {
    pub(super) fn blend(&mut self, op: &Blend) -> Result<()> {
        let argument = BlendArgs {
            control: self.control(),
            inputs: std::array::from_fn(|index| self.floats(op.inputs.get(index).copied())),
            count: op.inputs.len() as i32,
            query: self.resident.weight(op.query),
            eps: op.eps,
            out: self.output(op.out),
        };
        self.launch(Kernel("blend", "blend", None), by_rows(self.rows, op.out.width), &argument)
    }
}
