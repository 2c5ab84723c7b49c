//! Bounds the time and memory that compiling a schema takes.

use crate::error::{Result, ensure};

/// Steps that are left, each worth some tens of nanoseconds or bytes.
pub struct Work(usize);

impl Work {
    pub fn for_a_schema() -> Self {
        Self(10_000_000)
    }

    pub fn spend(&mut self, steps: usize) -> Result<()> {
        self.0 = self.0.saturating_sub(steps);
        ensure!(self.0 > 0, "it is too large, or has too many combinations");
        Ok(())
    }
}
