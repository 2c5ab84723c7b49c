//! Short causal convolutions.

use super::Encoder;
use super::rows::by_runs;
use crate::backend::cuda::args::{ConvolveArgs, Filter};
use crate::backend::cuda::gpu::Kernel;
use crate::error::Result;
use crate::plan::{Convolution, Convolve};

impl Encoder<'_> {
    pub(super) fn filter(&self, convolution: &Convolution) -> Filter {
        Filter {
            input: self.history(convolution.x, convolution.history),
            taps: self.resident.weight(convolution.taps),
            length: convolution.length as i32,
        }
    }

    pub(super) fn convolve(&mut self, op: &Convolve) -> Result<()> {
        let (filter, prefill) = (self.filter(&op.convolution), self.path().is_prefill());
        let argument = ConvolveArgs {
            control: self.control(),
            filter,
            add: self.floats(op.add),
            remembers: (!prefill).into(),
            out: self.output(op.out),
        };
        let size = by_runs(self.rows, op.out.width);
        self.launch(Kernel("convolution", "convolve", None), size, &argument)?;
        if prefill { self.remember(op.convolution.x, op.convolution.history) } else { Ok(()) }
    }
}
