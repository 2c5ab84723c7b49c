//! Short causal convolutions.

use super::Encoder;
use super::rows::by_runs;
use crate::backend::cuda::args::{ConvolveArgs, Filter, RememberArgs};
use crate::backend::cuda::gpu::Kernel;
use crate::error::Result;
use crate::plan::{Convolution, Convolve};

impl Encoder<'_> {
    pub(super) fn filter(&self, convolution: &Convolution) -> Filter {
        Filter {
            x: self.strided(convolution.x),
            taps: self.resident.weight(convolution.taps),
            history: self.resident.state(convolution.history),
            length: convolution.length as i32,
            kept: self.plan.state(convolution.history).rows(&self.resident.shape) as i32,
        }
    }

    pub(super) fn convolve(&mut self, op: &Convolve) -> Result<()> {
        let (filter, bulk) = (self.filter(&op.convolution), self.path().bulk);
        let argument = ConvolveArgs {
            control: self.control(),
            filter,
            add: self.floats(op.add),
            remembers: (!bulk).into(),
            out: self.scratch.output(op.out),
        };
        let size = by_runs(self.rows, op.out.width);
        self.launch(Kernel("convolution", "convolve", None), size, &argument)?;
        if bulk { self.remember(filter) } else { Ok(()) }
    }

    /// Extends the history after a bulk step, whose last rows may replace those that its first read.
    pub(super) fn remember(&mut self, filter: Filter) -> Result<()> {
        let rows = self.rows.min(filter.kept as usize);
        let first_row = (self.rows - rows) as i32;
        let argument = RememberArgs { control: self.control(), filter, first_row };
        let size = by_runs(rows, filter.x.width as usize);
        self.launch(Kernel("convolution", "remember", None), size, &argument)
    }
}
