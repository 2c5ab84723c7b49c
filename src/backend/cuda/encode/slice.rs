//! Parts of values.

use super::Encoder;
use super::rows::by_runs;
use crate::backend::cuda::args::{ConcatArgs, Strided};
use crate::backend::cuda::gpu::Kernel;
use crate::error::Result;
use crate::plan::{Concat, Slice};

impl Encoder<'_> {
    pub(super) fn strided(&self, slice: Slice) -> Strided {
        Strided {
            start: self.floats(slice.x) + (slice.first * size_of::<f32>()) as u64,
            row_stride: slice.x.width as i32,
            head_stride: slice.stride as i32,
            width: slice.width as i32,
        }
    }

    pub(super) fn concat(&mut self, op: &Concat) -> Result<()> {
        let mut argument = ConcatArgs {
            control: self.control(),
            head_width: (op.out.width / op.parts[0].heads) as i32,
            out: self.output(op.out),
            ..ConcatArgs::default()
        };
        for (slot, &part) in argument.parts.iter_mut().zip(&op.parts) {
            *slot = self.strided(part);
        }
        self.launch(Kernel("slice", "concat", None), by_runs(self.rows, op.out.width), &argument)
    }
}
