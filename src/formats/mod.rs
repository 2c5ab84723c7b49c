//! Weight formats: their sizes, reference decoders and CPU products.

mod activations;
mod blocks;
pub mod codebooks;
mod encode;
mod format;
mod product;
mod scalar;

pub use activations::Activations;
pub use blocks::decode;
pub use encode::{ENCODABLE, encode};
pub use format::Format;
pub use product::{Input, Output, Rows, WeightRows, product};
