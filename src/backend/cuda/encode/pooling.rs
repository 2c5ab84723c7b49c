//! Pools blocks of tokens.

use super::Encoder;
use super::rows::by_runs;
use crate::backend::cuda::args::{PoolArgs, Pooled};
use crate::backend::cuda::gpu::Kernel;
use crate::error::Result;
use crate::plan::Pooling;

impl Encoder<'_> {
    pub(super) fn pool(&mut self, items: &[Pooling]) -> Result<()> {
        let (control, prefill) = (self.control(), self.path().is_prefill());
        let mut argument =
            PoolArgs { control, remembers: (!prefill).into(), ..PoolArgs::default() };
        for (slot, item) in argument.items.iter_mut().zip(items) {
            *slot = Pooled {
                values: self.history(item.values.into(), item.histories[0]),
                scores: self.history(item.scores.into(), item.histories[1]),
                biases: self.resident.weight(item.biases),
                stride: item.stride as i32,
                blocks: item.blocks as i32,
                width: item.out.width as i32,
                out: self.floats(item.out),
            };
        }
        let widest = items.iter().fold(0, |widest, item| item.values.width.max(widest));
        let mut size = by_runs(self.rows, widest);
        size.grid[2] = items.len();
        self.launch(Kernel("pooling", "pool", None), size, &argument)?;
        for item in items.iter().filter(|_| prefill) {
            self.remember(item.values.into(), item.histories[0])?;
            self.remember(item.scores.into(), item.histories[1])?;
        }
        Ok(())
    }
}
