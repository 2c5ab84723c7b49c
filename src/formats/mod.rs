//! Weight formats: their sizes, reference decoders and CPU products.

mod encode;
mod format;

pub use encode::{ENCODABLE, encode};
pub use format::Format;
