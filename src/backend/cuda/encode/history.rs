//! Inputs that an op reads at earlier positions too.

use super::Encoder;
use super::rows::by_runs;
use crate::backend::cuda::args::{History, RememberArgs};
use crate::backend::cuda::gpu::Kernel;
use crate::error::Result;
use crate::plan::{Slice, StateId};

impl Encoder<'_> {
    pub(super) fn history(&self, x: Slice, ring: StateId) -> History {
        History {
            x: self.strided(x),
            ring: self.resident.state(ring),
            kept: self.plan.state(ring).rows(&self.resident.shape) as i32,
        }
    }

    /// Extends the history after a bulk step, whose last rows may replace those that its first read.
    pub(super) fn remember(&mut self, history: History) -> Result<()> {
        let rows = self.rows.min(history.kept as usize);
        let first_row = (self.rows - rows) as i32;
        let argument = RememberArgs { control: self.control(), history, first_row };
        let size = by_runs(rows, history.x.width as usize);
        self.launch(Kernel("history", "remember", None), size, &argument)
    }
}
