//! Importance matrices: the mean square of each input channel of each weight matrix.

mod collect;
mod read;

pub use collect::Collected;
pub use read::Imatrix;

/// The two tensors of an entry in the GGUF form.
const SUMS_SUFFIX: &str = ".in_sum2";
const COUNTS_SUFFIX: &str = ".counts";
