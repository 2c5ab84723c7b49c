//! A tensor's entry in a header.

use crate::error::{Result, ensure};
use crate::formats::Format;

pub(super) const MAX_RANK: usize = 4;
/// Keeps every size computed from the dimensions far from overflow.
const MAX_WEIGHTS: usize = 1 << 42;

#[derive(Clone, Debug, PartialEq)]
pub struct TensorInfo {
    pub name: String,
    pub format: Format,
    /// Fastest first, and never 0. Those past `rank` are 1.
    pub dims: [usize; MAX_RANK],
    pub rank: usize,
    pub shard: usize,
    /// From the start of the shard's file.
    pub offset: u64,
}

impl TensorInfo {
    /// A tensor that has no place in a file yet.
    pub fn new(name: &str, format: Format, shape: &[usize]) -> Result<Self> {
        let rank = shape.len();
        ensure!(rank <= MAX_RANK, "tensor {name} has {rank} dimensions; the limit is {MAX_RANK}");
        let weights = shape.iter().try_fold(1usize, |product, &dim| product.checked_mul(dim));
        ensure!(
            weights.is_some_and(|weights| (1..=MAX_WEIGHTS).contains(&weights)),
            "tensor {name} has the impossible shape {shape:?}"
        );
        let dims: [usize; MAX_RANK] = std::array::from_fn(|i| shape.get(i).copied().unwrap_or(1));
        let (cols, block) = (dims[0], format.block_weights());
        ensure!(
            cols.is_multiple_of(block),
            "tensor {name} has rows of {cols} weights, but {format} needs a multiple of {block}"
        );
        Ok(Self { name: name.into(), format, dims, rank, shard: 0, offset: 0 })
    }

    pub fn shape(&self) -> &[usize] {
        &self.dims[..self.rank]
    }

    pub fn weights(&self) -> usize {
        self.dims.iter().product()
    }

    /// Counted over all dimensions but the first.
    pub fn rows(&self) -> usize {
        self.dims[1..].iter().product()
    }

    pub fn row_bytes(&self) -> usize {
        self.format.bytes(self.dims[0])
    }

    pub fn bytes(&self) -> usize {
        self.rows() * self.row_bytes()
    }

    /// The file offset just past the last weight.
    pub fn end(&self) -> u64 {
        self.offset + self.bytes() as u64
    }
}
