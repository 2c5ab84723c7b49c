//! Narrows dense weights at load, for cards that they would not fit.

use super::{Op, Plan};
use crate::formats::Format;

/// A matrix with fewer rows makes gates or an indexer's keys, where errors cost much and its size
/// nothing.
const LEAST_ROWS: usize = 256;

impl Plan {
    /// Has the loader turn each dense matrix into `format`, if its rows allow that and it gets
    /// smaller. Embedding tables stay, as does whatever is in f32, such as routers.
    pub fn requantize(&mut self, format: Format) {
        let mut chosen = vec![false; self.tensors.len()];
        // From the end, so that a table has the last word on a head that is tied to it.
        for op in self.ops.iter().rev() {
            match op {
                Op::Matmul(op) => op.products.iter().for_each(|p| chosen[p.linear.weight.0] = true),
                Op::Embed(op) => chosen[op.table.0] = false,
                _ => {}
            }
        }
        for (tensor, chosen) in self.tensors.iter_mut().zip(chosen) {
            let fits =
                tensor.rows >= LEAST_ROWS && tensor.cols.is_multiple_of(format.block_weights());
            if chosen
                && fits
                && tensor.format != Format::F32
                && format.bytes(tensor.cols) < tensor.row_bytes()
            {
                tensor.format = format;
            }
        }
    }
}
