//! The inputs that an op reads at earlier positions too, and ports.

use super::Encoder;
use super::rows::by_runs;
use crate::backend::cuda::args::{CopyArgs, History, RememberArgs};
use crate::backend::cuda::gpu::Kernel;
use crate::error::Result;
use crate::plan::{Home, Port, Slice, StateId};
use crate::sys::cuda::Address;

impl Encoder<'_> {
    pub(super) fn history(&self, x: Slice, ring: StateId) -> History {
        History {
            x: self.strided(x),
            rings: self.states.blocks(ring, Home::Slot),
            kept: self.plan.state(ring).rows(&self.states.shape) as i32,
        }
    }

    /// Extends the history after a prefill step, whose last rows may replace those that its first read.
    pub(super) fn remember(&mut self, x: Slice, ring: StateId) -> Result<()> {
        self.within(self.rows_to_keep(self.history(x, ring).kept as usize), |encoder| {
            let argument =
                RememberArgs { control: encoder.control(), history: encoder.history(x, ring) };
            let size = by_runs(encoder.rows, x.width);
            encoder.launch(Kernel("history", "remember", None), size, &argument)
        })
    }

    pub(super) fn export(&mut self, port: &Port) -> Result<()> {
        self.pass(port, self.floats(port.value), self.states.blocks(port.ring, Home::Step).first)
    }

    pub(super) fn import(&mut self, port: &Port) -> Result<()> {
        self.pass(port, self.states.blocks(port.ring, Home::Step).first, self.floats(port.value))
    }

    fn pass(&mut self, port: &Port, from: Address, to: Address) -> Result<()> {
        let bytes = (self.rows * port.value.width * size_of::<f32>()) as u64;
        self.launch_copy(CopyArgs { control: self.control(), from, to, bytes })
    }
}
