//! Rings of rows by position: the inputs that an op reads at earlier positions too, and ports.

use super::Encoder;
use super::rows::by_runs;
use crate::backend::cuda::args::{History, ImportArgs, RememberArgs};
use crate::backend::cuda::gpu::Kernel;
use crate::error::Result;
use crate::plan::{Port, Slice, StateId};

impl Encoder<'_> {
    pub(super) fn history(&self, x: Slice, ring: StateId) -> History {
        History {
            x: self.strided(x),
            ring: self.resident.state(ring),
            kept: self.plan.state(ring).rows(&self.resident.shape) as i32,
        }
    }

    pub(super) fn export(&mut self, port: &Port) -> Result<()> {
        self.remember(self.history(port.value.into(), port.ring))
    }

    pub(super) fn import(&mut self, port: &Port) -> Result<()> {
        let History { ring, kept, .. } = self.history(port.value.into(), port.ring);
        let out = self.scratch.output(port.value);
        let argument = ImportArgs { control: self.control(), ring, kept, out };
        let size = by_runs(self.rows, port.value.width);
        self.launch(Kernel("port", "import_rows", None), size, &argument)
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
